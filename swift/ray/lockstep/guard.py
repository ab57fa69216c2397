"""Keeps what is known of a group's ranks, and the clocks. The caller supplies the time, so this does no waiting."""

import time
from collections.abc import Container, Sequence
from dataclasses import replace

from swift.ray.lockstep.judge import compare, verdict
from swift.ray.lockstep.observe.monitor import RankReading
from swift.ray.lockstep.observe.usage import Activity
from swift.ray.lockstep.report import failure_report
from swift.ray.lockstep.snapshot import Death, Diagnosis, GroupId, GroupView, RankState, Snapshot
from swift.ray.timeouts import GuardTimeouts


class Guard:
    def __init__(self, processes: Sequence[tuple[str, int]], deadlines: GuardTimeouts) -> None:
        self._ranks = [RankState(rank, host, pid) for rank, (host, pid) in enumerate(processes)]
        self._deadlines = deadlines
        self._gone: set[int] = set()
        self._transfers: dict[int, int] = {}  # This holds each rank's `transfers` at its last activity.
        self.turn = -1
        self.begin("", 0, False, 0.0)

    def begin(self, step: str, called: int, alone: bool, now: float) -> None:
        """Start a step on the first `called` ranks."""
        self.turn += 1
        self._step, self._alone = step, alone
        self._moved = self._worked = now
        self._failed_at: float | None = None
        self._next_warning = self._deadlines.warn
        self._met, self._next_notice = now, self._deadlines.warn  # `_met` is when a collective was last issued.
        self._worked_at: dict[int, float] = {}  # This holds when each rank last worked.
        # These two are renewed with each verdict, since they take a loop over all ranks.
        self._somebody_waits = False
        self._depended_on: Container[int] = ()
        for rank, state in enumerate(self._ranks):
            snapshot = replace(state.snapshot, issued=dict.fromkeys(state.snapshot.issued, 0))
            if rank < called:
                snapshot = replace(snapshot, turn=self.turn, step=step, note="", entries=None)
            idle = rank >= called
            self._ranks[rank] = replace(state, snapshot=snapshot, finished=idle, working=False, frozen=None, moved=now)

    @property
    def ranks(self) -> tuple[RankState, ...]:
        return tuple(self._ranks)

    @property
    def all_gone(self) -> bool:
        return len(self._gone) == len(self._ranks)

    @property
    def has_failure(self) -> bool:
        """A rank raised or died, so the step can only end in a verdict."""
        return self._failed_at is not None

    def returned(self, rank: int, snapshot: Snapshot, now: float) -> None:
        state = self._ranks[rank]
        if snapshot.serial < state.snapshot.serial:
            # The probe has written a newer one meanwhile, but only this one counts from the step's start.
            snapshot = replace(state.snapshot, issued=snapshot.issued)
        self._ranks[rank] = replace(state, snapshot=snapshot, finished=not snapshot.raised, working=False, moved=now)
        self._move(now)
        if snapshot.raised:
            self._note_failure(now)

    def lost(self, rank: int, reason: str, now: float) -> None:
        """Ray has lost a rank. Its monitor, if it is still there, will tell more."""
        if self._ranks[rank].death is None:
            cause = "Ray stopped it, as its node ran out of memory" if "low on memory" in reason else _summarize(reason)
            death = Death(cause, time.time(), unconfirmed=True)
            self._ranks[rank] = replace(self._ranks[rank], death=death, finished=False)
        self._gone.add(rank)
        self._note_failure(now)

    def observe(self, reading: RankReading, now: float) -> None:
        state = self._ranks[reading.rank]
        snapshot, moved, moves_bytes = state.snapshot, False, False
        # A reading may be older than the rank's last answer, or describe the step before this one.
        if (update := reading.snapshot) and update.serial > snapshot.serial and update.turn == snapshot.turn:
            moved = (update.moves, update.note, update.ended) != (snapshot.moves, snapshot.note, snapshot.ended)
            if update.collectives != snapshot.collectives:
                self._met, self._next_notice = now, self._deadlines.warn
            snapshot = replace(update, issued=snapshot.issued)
        if reading.frozen_stack and not state.finished:
            snapshot = replace(snapshot, stack=reading.frozen_stack)
        if reading.exited:
            snapshot = replace(snapshot, waiting=None)
        death, working = state.death, state.working
        finished = (state.finished or snapshot.ended or reading.exited) and not snapshot.raised

        if reading.death is not None and (death is None or "out of memory" not in death.cause):
            death = reading.death
        if death or snapshot.raised:
            self._note_failure(now)
        if death or reading.exited:
            self._gone.add(reading.rank)
            working = False
        elif reading.activity is not None and snapshot.ended:
            working = reading.activity.computing
        elif reading.activity is not None and not finished:
            activity = reading.activity
            if snapshot.transfers != self._transfers.get(reading.rank, 0):
                self._transfers[reading.rank], activity = snapshot.transfers, replace(activity, moving_bytes=True)
            moves_bytes, computes = _work_of(activity, snapshot, reading, reading.rank in self._depended_on)
            if working := moves_bytes or computes:
                self._worked = self._worked_at[reading.rank] = now
            # A job with no collectives shows progress only by its I/O. A loop that sleeps and prints is not enough.
            moved |= moves_bytes and (computes or activity.streaming) and not self._somebody_waits
        if moved:
            self._move(now)
        self._ranks[reading.rank] = replace(
            state,
            snapshot=snapshot,
            finished=finished and not death,
            death=death,
            frozen=reading.frozen,
            working=working,
            moved=now if moved or moves_bytes else state.moved,
            children=reading.children,
        )

    def discount_pause(self, seconds: float, now: float) -> None:
        """Subtracts from the clocks a time in which nothing was polled, as when the controller was suspended."""
        self._moved, self._worked = min(now, self._moved + seconds), min(now, self._worked + seconds)

    def counts_in_doubt(self) -> bool:
        """Returns whether the cheap counters at a step's end leave room for a missing collective."""
        issued: dict[GroupId, int] = {}
        seen: dict[GroupId, int] = {}
        for state in self._ranks:
            if "gloo" in state.snapshot.unfinished:  # NCCL needs no such check, as its counters are exact.
                return True
            for group, count in state.snapshot.issued.items():
                seen[group] = seen.get(group, 0) + 1
                if issued.setdefault(group, count) != count or (self._alone and count):
                    return True
        view = self.view(self._moved)
        unseen = any(count and seen[group] != len(view.members.get(group, ())) for group, count in issued.items())
        return unseen or bool(compare.disagreements(view))

    def verdict(self, now: float) -> Diagnosis | None:
        view = self.view(now)
        running = [state.snapshot for state in view.ranks if not state.finished]
        self._somebody_waits = any(snapshot.waiting or snapshot.unfinished for snapshot in running)
        overlap = any(snapshot.unfinished and not snapshot.blocked for snapshot in running)
        self._depended_on = compare.depended_on(view) if overlap else ()
        return verdict.judge(view, self._deadlines)

    def warning(self, now: float) -> str | None:
        """Returns a warning for a group that has not moved for a while, at longer and longer intervals."""
        view = self.view(now)
        if self.has_failure:
            return None
        if view.since_move < self._next_warning:
            return self._slow_rank_warning(view, now)
        self._next_warning = max(self._next_warning, view.since_move) * 4
        ranks = tuple(replace(state, working=self._worked_lately(state, now)) for state in view.ranks)
        # Ranks that all work, with nobody waiting for them, are just a long step.
        if all(state.working or state.finished for state in ranks) and view.since_work < self._deadlines.warn:
            return None
        return failure_report.warning(replace(view, ranks=ranks), self._deadlines)

    def view(self, now: float) -> GroupView:
        ranks = self.ranks
        since_failure = 0.0 if self._failed_at is None else now - self._failed_at
        # Python takes long to shut down on a crowded machine. That counts as work only once nobody waits for it.
        if all(state.finished for state in ranks) and any(state.working and state.snapshot.ended for state in ranks):
            self._worked = now
        return GroupView(self._step, ranks, self._alone, now - self._moved, now - self._worked, since_failure)

    def _worked_lately(self, state: RankState, now: float) -> bool:
        # A rank that writes now and then is idle in most windows. One that worked in its last window gets longer,
        # since the next reading may be late on a busy machine.
        span = self._deadlines.warn if state.working else self._deadlines.warn / 2
        return state.rank in self._worked_at and now - self._worked_at[state.rank] < span

    def _slow_rank_warning(self, view: GroupView, now: float) -> str | None:
        """Returns a warning for ranks that report progress, which resets the other clocks, while others wait."""
        waited = now - self._met
        if waited < self._next_notice or not any(state.collective and not state.finished for state in view.ranks):
            return None
        recently = now - self._deadlines.warn / 2
        slow = {rank for rank in compare.awaited(view) if view.ranks[rank].moved > recently}
        if not slow:
            return None
        self._next_notice = waited * 4
        ranks = tuple(replace(state, working=state.rank in slow) for state in view.ranks)
        return failure_report.warning(replace(view, ranks=ranks, since_move=waited), self._deadlines)

    def _move(self, now: float) -> None:
        self._moved = self._worked = now
        self._next_warning = self._deadlines.warn

    def _note_failure(self, now: float) -> None:
        if self._failed_at is None:
            self._failed_at = now


def _work_of(activity: Activity, snapshot: Snapshot, reading: RankReading, is_depended_on: bool) -> tuple[bool, bool]:
    """Returns whether a rank moves bytes, and whether it computes."""
    if reading.frozen:  # One call that keeps the GIL may as well be a runaway regular expression.
        return activity.moving_bytes, activity.children_computing
    # Waiting can burn a core: CUDA spins until NCCL is done, and so does NCCL while it connects. So a rank with an
    # unfinished operation counts as waiting, unless it is seen doing something else while others wait for it.
    if not reading.stale and (snapshot.blocked or (snapshot.unfinished and not is_depended_on)):
        return activity.streaming, False
    return activity.moving_bytes, activity.computing or (activity.computing_natively and not snapshot.unfinished)


def _summarize(reason: str) -> str:
    lines = reason.strip().splitlines()
    return f"Ray says: {lines[-1].strip()[:200]}" if lines else "Ray lost it"
