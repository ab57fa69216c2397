"""Turns the flight recorder's ring of raw entries into one operation for each group and sequence number."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from swift.ray.lockstep import stacks
from swift.ray.lockstep.snapshot import Collective, Frame, GroupId

Entry = Mapping[str, Any]

# NCCL ends a coalesced block with such an entry, as in "nccl:coalesced" or "nccl:ALLGATHER_coalesced".
_END_OF_BLOCK = re.compile(r"nccl:([A-Z_]+_)?coalesced")
_PEER = re.compile(r"(?:->|<-)(\d+)$")
# An uneven all-gather or reduce-scatter is recorded as the operations that it is made of.
_UNEVEN = {"_broadcast_oop": "uneven all_gather", "_reduce_oop": "uneven reduce_scatter"}


@dataclass(frozen=True, slots=True)
class Operation:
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
        """`ranks` are the group's, in its own order. Without `now_ns` the operation is never overdue."""
        entry = self.entry
        name = entry["profiling_name"].partition(":")[2]
        peer = None
        if self.is_transfer and (found := _PEER.search(name)):
            peer = ranks[int(found[1])] if int(found[1]) < len(ranks) else int(found[1])
        timeout_ns = entry.get("timeout_ms", 0) * 10**6
        return Collective(
            group=self.group,
            seq=entry["p2p_seq_id" if self.is_transfer else "collective_seq_id"],
            op=_UNEVEN.get(name) or name.partition(" ")[0],
            sizes=tuple(map(tuple, entry["input_sizes"])),
            dtypes=tuple(entry["input_dtypes"]),
            done=self.done,
            peer=peer,
            stack=_stack(entry) if with_stack else (),
            overdue=now_ns is not None and not self.done and 0 < timeout_ns < now_ns - self.issued_ns,
        )


def operations(group: GroupId, entries: Sequence[Entry], complete: bool) -> list[Operation]:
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


def _stack(entry: Entry) -> tuple[Frame, ...]:
    return stacks.from_places((frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ()))
