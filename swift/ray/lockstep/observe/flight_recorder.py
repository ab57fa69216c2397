"""Reads torch's flight recorder, which sees every collective, also those issued from C++.

All of torch's private names that the guard needs are here. Where one is missing the readings are empty, and the
guard is left with stacks and its deadlines.
"""

import bisect
import os
import pickle
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from swift.ray.lockstep import stacks
from swift.ray.lockstep.snapshot import Collective, Entries, GroupId

Entry = Mapping[str, Any]

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_KEPT = 16  # Each group keeps this many of its oldest unfinished operations and of its newest.
# NCCL ends a coalesced block with such an entry, as in "nccl:coalesced" or "nccl:ALLGATHER_coalesced".
_END_OF_BLOCK = re.compile(r"nccl:([A-Z_]+_)?coalesced")
_PEER = re.compile(r"(?:->|<-)(\d+)$")
# An uneven all-gather or reduce-scatter is recorded as the operations that it is made of.
_UNEVEN = {"_broadcast_oop": "uneven all_gather", "_reduce_oop": "uneven reduce_scatter"}


@dataclass(frozen=True)
class Counters:
    """The recorder's counters are cheap to read, at about 0.2 ms."""

    issued: dict[GroupId, int]
    moves: int
    unfinished: frozenset[str]  # This is a hint. The entries settle it, since operations can finish out of order.


@dataclass(frozen=True, slots=True)
class Operation:
    """A collective, a send or a receive, with the raw entry that stands for it."""

    group: GroupId
    entry: Entry
    done: bool

    @property
    def is_transfer(self) -> bool:
        return bool(self.entry["is_p2p"])

    @property
    def issued_ns(self) -> int:
        return int(self.entry["time_created_ns"])

    def describe(self, ranks: Sequence[int], with_stack: bool, now_ns: int | None) -> Collective:
        """`ranks` are the group's, in its own order. Only NCCL's operations get overdue, and only with `now_ns`."""
        entry = self.entry
        name = entry["profiling_name"].partition(":")[2]
        peer = None
        if self.is_transfer and (found := _PEER.search(name)):
            peer = ranks[int(found[1])] if int(found[1]) < len(ranks) else int(found[1])
        places = ((frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ()))
        timeout_ns = entry.get("timeout_ms", 0) * 10**6 if self.group.backend == "nccl" else 0
        return Collective(
            group=self.group,
            seq=entry["p2p_seq_id" if self.is_transfer else "collective_seq_id"],
            op=_UNEVEN.get(name) or name.partition(" ")[0],
            sizes=tuple(map(tuple, entry["input_sizes"])),
            dtypes=tuple(entry["input_dtypes"]),
            done=self.done,
            peer=peer,
            stack=stacks.from_places(places) if with_stack else (),
            overdue=now_ns is not None and not self.done and 0 < timeout_ns < now_ns - self.issued_ns,
        )


class Recorder:
    def __init__(self) -> None:
        self.members: dict[GroupId, tuple[int, ...] | range] = {}
        self._generations: list[int] = []  # Each `init_process_group` began at one of these times.
        self._ranks: dict[GroupId, tuple[int, ...] | range] = {}  # They are in the group's own order.
        self._last_unused: dict[GroupId, int] = {}  # At this time the group had issued no collective.
        self._last_look = 0

    def begin_generation(self) -> None:
        self._generations.append(time.time_ns())

    def rendezvous_counts(self) -> tuple[int, int]:
        return len(self._generations), getattr(_world(), "group_count", 0)

    def left(self) -> bool:
        """Returns whether this process had a default group, and has destroyed it."""
        return bool(self._generations) and getattr(_world(), "default_pg", None) is None

    def is_default(self, group: object) -> bool:
        return group is None or group is getattr(_world(), "default_pg", None)

    def counters(self) -> Counters:
        issued = self._sequence_numbers()
        moves, unfinished = sum(issued.values()), set()
        for backend in _DUMPS:
            for status in _dump(backend).get("pg_status", {}).values():
                enqueued, completed = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
                moves += enqueued + completed
                # NCCL numbers sends and receives apart from collectives, so a newer number may be a lower one.
                if enqueued > completed or (backend == "nccl" and enqueued != completed):
                    unfinished.add(backend)
        return Counters(issued, moves, frozenset(unfinished))

    def entries(self, step_began_ns: int, whole_ring: bool = False) -> Entries:
        """Returns a digest of the entries, which takes tens of milliseconds once the ring is full."""
        # The numbers are read first, so that a collective issued in between cannot look unrecorded.
        numbers = self._sequence_numbers()
        by_group: defaultdict[GroupId, list[Entry]] = defaultdict(list)
        covered_since = dict.fromkeys(_DUMPS, 0)
        for backend in _DUMPS:
            entries = _entries(backend)
            if entries and entries[0]["record_id"]:
                covered_since[backend] = entries[0]["time_created_ns"]
            for entry in entries:
                generation = bisect.bisect(self._generations, entry["time_created_ns"])
                by_group[GroupId(generation, entry["process_group"][0], backend)].append(entry)

        counts, unfinished = {}, set()
        kept: list[Operation] = []
        firsts: list[Operation] = []
        for group, entries in by_group.items():
            operations = _operations(group, entries, complete=not covered_since[group.backend])
            if not all(operation.done for operation in operations):
                unfinished.add(group.backend)
            # Groups built by hand, and all under TORCH_DISTRIBUTED_DEBUG=DETAIL, have no name to be matched by.
            if group.name:
                collectives = [operation for operation in operations if not operation.is_transfer]
                oldest = [operation for operation in collectives[:-_KEPT] if not operation.done][:_KEPT]
                kept += collectives if whole_ring else oldest + collectives[-_KEPT:]
                kept += [operation for operation in operations if operation.is_transfer and not operation.done][:_KEPT]
                firsts += [operation for operation in collectives if operation.issued_ns >= step_began_ns][:1]
                if count := entries[-1]["collective_seq_id"]:
                    counts[group] = count

        connecting = tuple(
            Collective(group, 1, "")
            for group, number in numbers.items()
            if group.backend == "nccl" and number == 1 and group not in counts
            if covered_since["nccl"] <= self._last_unused.get(group, 0) and _is_recording()
        )
        counts |= {op.group: op.seq for op in connecting}
        unfinished |= {op.group.backend for op in connecting}
        complete = not any(covered_since.values())
        described = self._describe(kept)
        return Entries(
            counts=counts,
            recent=(*(op for op in described if op.peer is None), *connecting),
            complete=complete,
            in_step=next(iter((*self._describe(firsts), *connecting)), None),
            ceilings={} if complete else {group: number for group, number in numbers.items() if group not in counts},
            transfers=tuple(op for op in described if op.peer is not None),
            unfinished=frozenset(unfinished),
        )

    def _describe(self, operations: list[Operation]) -> tuple[Collective, ...]:
        """Returns the operations in order of issue. Only those that a report may show keep their stacks."""
        operations = sorted(operations, key=attrgetter("issued_ns"))
        oldest = {(op.group, op.is_transfer): op for op in reversed(operations) if not op.done}
        shown = {*map(id, oldest.values()), *map(id, operations[-1:])}
        # gloo raises at its timeout. NCCL's watchdog sleeps for a minute before it ends the process.
        watched = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
        now = time.time_ns() if watched else None
        return tuple(op.describe(self._ranks.get(op.group, ()), id(op) in shown, now) for op in operations)

    def _sequence_numbers(self) -> dict[GroupId, int]:
        world, numbers, now = _world(), {}, time.time_ns()
        # The main thread may be creating or destroying a group right now.
        with suppress(AttributeError, KeyError, RuntimeError, ValueError):
            for group, name in list(world.pg_names.items()):
                for backend in map(group._get_backend, group._device_types):
                    key = GroupId(len(self._generations), name, backend.name().lower())
                    if key.backend not in _DUMPS:
                        continue
                    numbers[key] = backend._get_sequence_number_for_group()
                    if key not in self.members:
                        ranks = list(world.pg_group_ranks[group])
                        self._ranks[key], self.members[key] = _compact(ranks), _compact(sorted(ranks))
                        self._last_unused[key] = self._last_look
                    if not numbers[key]:
                        self._last_unused[key] = now
        self._last_look = now
        return numbers


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _is_recording() -> bool:
    return os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")) != "0"


def _entries(backend: str) -> list[Entry]:
    # Naming C++ frames takes seconds.
    if not any(os.environ.get(name, "0") != "0" for name in ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")):
        with _without_importing_inductor():
            if dump := _dump(backend, entries=True, with_stacks=True):
                return list(dump.get("entries", []))
    return list(_dump(backend, entries=True).get("entries", []))


def _dump(backend: str, entries: bool = False, with_stacks: bool = False) -> dict[str, Any]:
    try:
        dump = getattr(sys.modules.get("torch._C._distributed_c10d"), _DUMPS[backend])
        return dict(pickle.loads(dump(entries, with_stacks, False)))
    except (RuntimeError, TypeError, AttributeError):
        return {}


@contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """To name Python frames torch asks for `torch._inductor`, which would import 900 modules from this thread."""
    namespace, thread = getattr(sys.modules.get("torch"), "__dict__", {}), threading.get_ident()
    if "_inductor" in namespace or (lazy_import := namespace.get("__getattr__")) is None:
        yield
        return

    def for_other_threads(name: str) -> object:
        if threading.get_ident() == thread:
            raise AttributeError(name)
        return lazy_import(name)

    namespace["__getattr__"] = for_other_threads
    try:
        yield
    finally:
        namespace["__getattr__"] = lazy_import


def _operations(group: GroupId, entries: Sequence[Entry], complete: bool) -> list[Operation]:
    """Returns one group's operations in order of issue. `complete` says that no entry has fallen out of the ring.

    NCCL records each part of a coalesced block, and retires only the entry that ends it. The first part stands for
    a block of collectives, since it is the one that every rank has as soon as it has any.
    """
    blocks = [list(block) for _, block in groupby(entries, _numbers)]
    if blocks and not complete and len(blocks[0]) > 1:
        del blocks[0]  # Its first part may have fallen out.
    ended = [_numbers(block[-1]) for block in blocks if _ends_block(block[-1]) and _retired(block[-1])]
    last_collective = max((collective for collective, _ in ended), default=0)
    ended_transfers = {transfer for _, transfer in ended}

    found = []
    for block in blocks:
        parts = [entry for entry in block if not _ends_block(entry)]
        collective, transfer = _numbers(block[0])
        # A block that mixes both kinds changes its numbers halfway, so an end is matched by one number alone.
        if parts and parts[0]["is_p2p"]:
            found += [Operation(group, part, _retired(block[-1]) or transfer in ended_transfers) for part in parts]
        elif parts:
            found.append(Operation(group, parts[0], _retired(block[-1]) or collective <= last_collective))
    return found


def _numbers(entry: Entry) -> tuple[int, int]:
    return entry["collective_seq_id"], entry.get("p2p_seq_id", 0)


def _ends_block(entry: Entry) -> bool:
    return not entry["input_sizes"] and bool(_END_OF_BLOCK.fullmatch(entry["profiling_name"]))


def _retired(entry: Entry) -> bool:
    return bool(entry["retired"]) or entry["state"] == "completed"


def _compact(ranks: list[int]) -> tuple[int, ...] | range:
    """Returns a range where possible, or the snapshots of N ranks would hold N * N numbers."""
    even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return even if list(even) == ranks else tuple(ranks)
