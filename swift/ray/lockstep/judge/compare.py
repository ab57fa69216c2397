"""Compares the ranks, to find who issued what, who agrees, and who is waited for."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence

from swift.ray.lockstep.snapshot import Collective, GroupId, GroupView, RankState
from swift.ray.lockstep.wording import place

# In all other operations, such as all_to_all, scatter and NCCL's all_gather, sizes may differ by rank.
_SAME_SIZE = {"all_reduce", "allreduce_coalesced", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base"}
_UNRECORDED = ("send", "recv", "rendezvous")
_WIDTHS = {"Half": 2, "BFloat16": 2, "Short": 2, "Float": 4, "Int": 4, "Double": 8, "Long": 8}
_WIDTHS |= {"ComplexFloat": 8, "ComplexDouble": 16}


def holding_up(view: GroupView) -> list[int]:
    """Returns the ranks that a stalled group is waiting for, or none when all agree."""
    running = [state for state in view.ranks if not state.finished]
    if frozen := [state.rank for state in running or view.ranks if state.frozen]:
        return frozen
    if late := [rank for rank in awaited(view) if not view.ranks[rank].snapshot.blocked]:
        return late
    elsewhere = [state for state in running if not state.snapshot.waiting and not state.snapshot.unfinished]
    if elsewhere and len(elsewhere) < len(view.ranks):
        return [state.rank for state in elsewhere]
    sides = take_sides({state.rank: (state.snapshot.blocked, _position(state)) for state in running})
    return list(blamed(sides)) if len(sides) > 1 else []


def awaited(view: GroupView) -> list[int]:
    """Returns the ranks that have not issued an operation in which another rank is stuck."""
    stuck: dict[GroupId, int] = {}
    for op in (op for state in view.ranks if (op := state.collective)):
        stuck[op.group] = max(op.seq, stuck.get(op.group, 0))
    peers = (missing_peer(view, state, op) for state in view.ranks for op in state.transfers)
    late = {peer for peer in peers if peer is not None}
    for group, seq in stuck.items():
        for rank in members_of(view, group):
            inside = view.ranks[rank].snapshot
            if inside.entries.counts.get(group, 0) < seq if inside.entries else not inside.unfinished:
                late.add(rank)
    return sorted(late)


def missing_peer(view: GroupView, state: RankState, transfer: Collective) -> int | None:
    """Returns the other rank of an unfinished send or receive, unless it has the other half under way."""
    if transfer.peer is None or transfer.peer >= len(view.ranks):
        return None
    halves = view.ranks[transfer.peer].transfers
    answered = any((op.group, op.peer) == (transfer.group, state.rank) and op.op != transfer.op for op in halves)
    return None if answered else transfer.peer


def depended_on(view: GroupView) -> Container[int]:
    """Returns the ranks that some rank waits for. That may be any, if one waits with no recorder entry."""
    waiting = (state.snapshot for state in view.ranks if state.snapshot.waiting)
    if any(snapshot.waiting in _UNRECORDED or not snapshot.unfinished for snapshot in waiting):
        return range(len(view.ranks))
    return set(awaited(view))


def disagreements(view: GroupView) -> dict[tuple[GroupId, int], dict[int, Collective]]:
    """Returns what each rank issued wherever they differ, earliest first. gloo completes some, with wrong values."""
    first: dict[tuple[GroupId, int], Collective] = {}
    differing = set()
    for state in view.ranks:
        for op in state.recent:
            if not op.op:
                continue
            other = first.setdefault((op.group, op.seq), op)
            same = op.op == other.op and op.sizes == other.sizes and op.dtypes == other.dtypes
            if not same and signature(op) != signature(other):
                differing.add((op.group, op.seq))
    issued = _issued_at(view, differing)
    return {key: by_rank for key, by_rank in issued.items() if len(set(map(signature, by_rank.values()))) > 1}


def _position(state: RankState) -> Hashable:
    """One collective may be called from two lines, so the line counts only where there is no collective."""
    if op := state.collective:
        return op.group, op.seq
    return state.snapshot.waiting, place(state.stack)


def contested(view: GroupView) -> dict[tuple[GroupId, int], dict[int, Collective]]:
    """Returns what each rank issued at every sequence number where some rank is stuck, earliest first."""
    stuck = {(op.group, op.seq) for state in view.ranks for op in state.recent if not op.done}
    stuck |= {(op.group, op.seq) for state in view.ranks if (op := state.collective)}
    return _issued_at(view, stuck)


def _issued_at(view: GroupView, keys: set[tuple[GroupId, int]]) -> dict[tuple[GroupId, int], dict[int, Collective]]:
    issued: dict[tuple[GroupId, int], dict[int, Collective]] = {key: {} for key in sorted(keys)}
    for state in view.ranks if keys else ():
        for op in state.recent:
            if op.op and (by_rank := issued.get((op.group, op.seq))) is not None:
                by_rank[state.rank] = op
    return issued


def signature(op: Collective) -> Hashable:
    if op.op in _SAME_SIZE or (op.op, op.group.backend) == ("all_gather", "gloo"):
        return op.op, elements(op), op.dtypes
    return op.op


def elements(op: Collective) -> int:
    return sum(map(math.prod, op.sizes))


def size_in_bytes(op: Collective) -> int:
    return elements(op) * max((_WIDTHS.get(dtype, 1) for dtype in op.dtypes), default=1)


def members_of(view: GroupView, group: GroupId) -> Sequence[int]:
    """Returns a group's ranks, or none if it lived too briefly to be seen or has members that are not watched."""
    members = view.members.get(group, ())
    return members if all(rank < len(view.ranks) for rank in members[-1:]) else ()


def take_sides(values: Mapping[int, Hashable]) -> list[list[int]]:
    """Returns the sets of ranks that agree, the largest first."""
    sides: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, opinion in values.items():
        sides[opinion].append(rank)
    return sorted(sides.values(), key=len, reverse=True)


def blamed(sides: list[list[int]]) -> tuple[int, ...]:
    """Returns all ranks but those of the largest side, or all ranks unless one side outnumbers each other one."""
    ordered = sorted(sides, key=len, reverse=True)
    has_majority = len(ordered) > 1 and len(ordered[0]) > len(ordered[1])
    return tuple(sorted(rank for side in (ordered[1:] if has_majority else ordered) for rank in side))
