"""Reads torch's flight recorder, which sees every collective, also those issued from C++.

All of torch's private names that the guard needs are here. Where one is missing the readings are empty, and the
guard is left with stacks and its deadlines.
"""

import bisect
import pickle
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from swift.ray.lockstep.snapshot import Collective, Entries, GroupId

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_KEPT = 16  # Of each group, this many of the oldest unfinished operations and of the newest.


@dataclass(frozen=True)
class Counters:
    """The cheap reading: about 0.2 ms."""

    issued: dict[GroupId, int]
    moves: int
    unfinished: frozenset[str]


class Recorder:
    def __init__(self) -> None:
        self.members: dict[GroupId, tuple[int, ...] | range] = {}
        self._generations: list[int] = []  # When each `init_process_group` began.

    def begin_generation(self) -> None:
        self._generations.append(time.time_ns())

    def meetings(self) -> tuple[int, int]:
        return len(self._generations), getattr(_world(), "group_count", 0)

    def left(self) -> bool:
        """Whether this process had a default group, and has destroyed it."""
        return bool(self._generations) and getattr(_world(), "default_pg", None) is None

    def counters(self) -> Counters:
        issued = self._sequence_numbers()
        moves, unfinished = sum(issued.values()), set()
        for backend in _DUMPS:
            for status in _dump(backend, entries=False).get("pg_status", {}).values():
                enqueued, completed = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
                moves += enqueued + completed
                if enqueued > completed:
                    unfinished.add(backend)
        return Counters(issued, moves, frozenset(unfinished))

    def entries(self, step_began_ns: int, whole_ring: bool = False) -> Entries:
        """The slow reading: tens of milliseconds once the ring is full."""
        by_group: defaultdict[GroupId, list[dict[str, Any]]] = defaultdict(list)
        complete = True
        for backend in _DUMPS:
            ring = _dump(backend, entries=True).get("entries", [])
            complete &= not ring or ring[0]["record_id"] == 0
            for entry in ring:
                # Groups built by hand, and all under TORCH_DISTRIBUTED_DEBUG=DETAIL, have no name to be matched by.
                if not entry["is_p2p"] and entry["process_group"][0]:
                    generation = bisect.bisect(self._generations, entry["time_created_ns"])
                    by_group[GroupId(generation, entry["process_group"][0], backend)].append(entry)

        kept, firsts = [], []
        for group, entries in by_group.items():
            unfinished = [entry for entry in entries if not _done(entry)]
            chosen = {
                entry["record_id"]: entry for entry in (*unfinished[:_KEPT], *entries[0 if whole_ring else -_KEPT :])
            }
            kept += [(group, entry) for entry in chosen.values()]
            firsts += [(group, entry) for entry in entries if entry["time_created_ns"] >= step_began_ns][:1]
        counts = {group: entries[-1]["collective_seq_id"] for group, entries in by_group.items()}
        ceilings = {} if complete else {g: n for g, n in self._sequence_numbers().items() if g not in counts}
        return Entries(counts, _in_order(kept), complete, next(iter(_in_order(firsts)), None), ceilings)

    def _sequence_numbers(self) -> dict[GroupId, int]:
        world, numbers = _world(), {}
        # The main thread may be creating or destroying a group right now.
        with suppress(AttributeError, KeyError, RuntimeError, ValueError):
            for group, name in list(world.pg_names.items()):
                for backend in map(group._get_backend, group._device_types):
                    key = GroupId(len(self._generations), name, backend.name().lower())
                    if key.backend in _DUMPS:
                        numbers[key] = backend._get_sequence_number_for_group()
                        if key not in self.members:
                            self.members[key] = _compact(list(world.pg_group_ranks[group]))
        return numbers


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), _DUMPS[backend], None)
    if dump is None:
        return {}
    try:
        # Never with stacks: naming their frames takes seconds.
        return dict(pickle.loads(dump(entries, False, False)))
    except (RuntimeError, TypeError):
        return {}


def _done(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"]) or entry["state"] == "completed"


def _in_order(entries: list[tuple[GroupId, dict[str, Any]]]) -> tuple[Collective, ...]:
    return tuple(
        Collective(
            group=group,
            seq=entry["collective_seq_id"],
            op=entry["profiling_name"].partition(":")[2],
            sizes=tuple(map(tuple, entry["input_sizes"])),
            dtypes=tuple(entry["input_dtypes"]),
            done=_done(entry),
        )
        for group, entry in sorted(entries, key=lambda pair: pair[1]["time_created_ns"])
    )


def _compact(ranks: list[int]) -> tuple[int, ...] | range:
    """A range where it can be one, or the snapshots of N ranks would hold N * N numbers."""
    ranks = sorted(ranks)
    even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return even if list(even) == ranks else tuple(ranks)
