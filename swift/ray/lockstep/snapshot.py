"""The plain data that the guard works on."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Kind = Literal["absent_rank", "mismatch", "deadlock", "stall", "rank_error", "rank_died"]
Wait = Literal["collective", "send", "recv", "handle", "rendezvous"]  # A handle is an asynchronous operation's.
Frozen = Literal["stopped", "holding the GIL", "stuck at exit"]


class GroupId(NamedTuple):
    """A process group, named alike on all ranks. Torch reuses names after each `destroy_process_group`."""

    generation: int
    name: str
    backend: str


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    library: bool = False


class Helper(NamedTuple):
    """A rank's side thread or child process. Reports show it when its stack says more than the main thread's."""

    name: str
    note: str
    stack: tuple[Frame, ...]


@dataclass(frozen=True, slots=True)
class Collective:
    """A collective, or on NCCL a send or a receive."""

    group: GroupId
    seq: int
    op: str  # This is empty while NCCL makes the communicator for it, which comes before it is recorded.
    sizes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    done: bool = False
    peer: int | None = None  # This is the other rank of a send or a receive.
    stack: tuple[Frame, ...] = ()  # It was issued here. Only operations that a report may show have a stack.
    overdue: bool = False  # Torch's timeout for it has run out.


class Awaited(NamedTuple):
    """What a rank's main thread waits for, directly or through other threads."""

    threads: frozenset[int] = frozenset()  # These are native thread ids.
    processes: frozenset[int] = frozenset()
    pipes: frozenset[int] = frozenset()  # These are inodes. The children that hold one are awaited.
    anyone: bool = False  # Some wait could not be traced, so heavy work counts wherever it is done.
    unrelated: frozenset[int] = frozenset()  # These children hold such a pipe only because they were forked.


@dataclass(frozen=True)
class Entries:
    """A digest of the flight recorder."""

    counts: dict[GroupId, int] = field(default_factory=dict)
    recent: tuple[Collective, ...] = ()  # These are each group's oldest unfinished and newest, in order of issue.
    complete: bool = True  # Nothing has fallen out of the ring, so a group without a count has had no collective.
    in_step: Collective | None = None  # This is the current step's first collective.
    # Groups that have fallen out of the ring have only an upper bound, because gloo adds sends and receives.
    ceilings: dict[GroupId, int] = field(default_factory=dict)
    transfers: tuple[Collective, ...] = ()  # Only NCCL records these unfinished sends and receives.
    unfinished: frozenset[str] = frozenset()  # These backends have an operation under way.

    def lacks(self, group: GroupId, seq: int) -> bool:
        """Returns whether it is certain that the rank has not issued that collective."""
        return self.counts.get(group, 0 if self.complete else self.ceilings.get(group, seq)) < seq


@dataclass(frozen=True)
class Raised:
    summary: str
    traceback: str
    at: float
    stack: tuple[Frame, ...] = ()
    secondary: bool = False  # It only says that a peer went away.
    timed_out: bool = False  # Torch gave up waiting for a peer, which is a secondary failure too.
    fatal: bool = False  # It is still being handled, but no handler can stop it.
    exit_code: int | None = None  # Only our own errors have one, and their message is all that the user needs.
    waiting: Wait | None = None  # It came out of this kind of call into torch.distributed.


@dataclass(frozen=True)
class Death:
    cause: str
    at: float
    stack: tuple[Frame, ...] = ()
    oversized: bool = False  # gloo aborted because it was sent more than it expected.
    timed_out: bool = False  # NCCL's watchdog aborted it, at torch's timeout.
    unconfirmed: bool = False  # Ray has told of it, and the node's monitor has not.


@dataclass(frozen=True)
class Snapshot:
    """A rank as seen from inside."""

    serial: int = 0
    turn: int = 0  # It belongs to the step with this number.
    step: str = ""
    note: str = ""
    stack: tuple[Frame, ...] = ()  # The innermost frame comes first.
    waiting: Wait | None = None
    moves: int = 0  # This changes with every operation that is issued or completed, and with reported progress.
    unfinished: frozenset[str] = frozenset()  # These backends have an operation under way.
    issued: dict[GroupId, int] = field(default_factory=dict)  # These count this step's operations.
    members: dict[GroupId, tuple[int, ...] | range] = field(default_factory=dict)
    rendezvous_counts: tuple[int, int] = (0, 0)  # These count `init_process_group`, and `new_group` since.
    entries: Entries | None = None  # They are present only while they are up to date.
    threads: tuple[int, ...] = ()  # These are the native ids of Python's side threads.
    helpers: tuple[Helper, ...] = ()
    collectives: int = 0  # This many were issued since the process began.
    left: bool = False  # It has destroyed its process groups, or is doing so.
    ended: bool = False  # Its script is over, exit handlers included.
    raised: Raised | None = None
    handling: Raised | None = None  # This exception is still on its way out, through `except` or `finally`.
    awaited: Awaited = field(default_factory=Awaited)
    transfers: int = 0  # This grows while a socket that the main thread waits for carries bytes.
    overlapping: bool = False  # It has an operation under way, and is seen doing something else.

    @property
    def blocked(self) -> bool:
        """Returns whether it waits for other ranks. On NCCL the call has returned, and it spins in a later line."""
        return self.waiting is not None or ("nccl" in self.unfinished and not self.overlapping)


@dataclass(frozen=True)
class RankState:
    """All that is known of a rank."""

    rank: int
    host: str = ""
    pid: int = 0
    snapshot: Snapshot = Snapshot()
    finished: bool = False  # It returned from the step, or was not called.
    death: Death | None = None
    frozen: Frozen | None = None
    working: bool = False
    moved: float = 0.0  # It last made progress at this time on the guard's clock.
    children: tuple[Helper, ...] = ()

    @property
    def helpers(self) -> tuple[Helper, ...]:
        return self.snapshot.helpers + self.children

    @property
    def stack(self) -> tuple[Frame, ...]:
        if self.death and self.death.stack:
            return self.death.stack
        return self.snapshot.raised.stack if self.snapshot.raised else self.snapshot.stack

    @property
    def recent(self) -> tuple[Collective, ...]:
        return self.snapshot.entries.recent if self.snapshot.entries else ()

    @property
    def transfers(self) -> tuple[Collective, ...]:
        return self.snapshot.entries.transfers if self.snapshot.entries else ()

    @cached_property
    def collective(self) -> Collective | None:
        """Returns the first unfinished collective, or the one that a lost peer cut short."""
        error = self.snapshot.raised
        in_collective = error and error.secondary and error.waiting in (None, "collective")
        cut_short = self.recent[-1] if self.recent and in_collective else None
        return next((op for op in self.recent if not op.done), cut_short)

    @property
    def operation(self) -> Collective | None:
        """Returns `collective`, or else the first unfinished send or receive."""
        return self.collective or next(iter(self.transfers), None)


@dataclass(frozen=True)
class GroupView:
    """A group at one moment. The clocks are in seconds, and any of its ranks can reset them."""

    step: str
    ranks: tuple[RankState, ...]
    alone: bool = False  # The step has execute='first'.
    since_move: float = 0.0  # A collective, moved bytes or reported progress resets this.
    since_work: float = 0.0  # Computing resets this, as does all that resets `since_move`.
    since_failure: float = 0.0  # This starts at the first error or death.

    @cached_property
    def members(self) -> dict[GroupId, tuple[int, ...] | range]:
        return {group: ranks for state in self.ranks for group, ranks in state.snapshot.members.items()}


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    summary: str
    suspects: tuple[int, ...]
    ranks: tuple[RankState, ...]
    evidence: tuple[str, ...] = ()
    cause: Raised | None = None
    advice: str = ""  # This replaces the usual advice for its kind.
    role: str | None = None
    names_role: bool = False  # The job has several roles, so reports say which one failed.
