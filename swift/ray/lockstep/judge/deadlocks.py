"""Finds ranks that wait for each other in a circle."""

from collections import defaultdict
from collections.abc import Mapping

from swift.ray import timeouts
from swift.ray.lockstep.judge import compare
from swift.ray.lockstep.snapshot import Collective, Diagnosis, GroupId, GroupView, RankState
from swift.ray.lockstep.wording import describe, group_name, name_ranks

# A key is a group and a sequence number. A send or a receive belongs to one rank, so it has that rank too.
Key = tuple[GroupId, int, int | None]


def find(view: GroupView) -> Diagnosis | None:
    """Each rank of the circle is blocked in an operation that the next one cannot get to."""
    if view.since_work < timeouts.DEADLOCK:
        return None
    blocked = _blocked_in(view)
    keys = {rank: (op.group, op.seq, None if op.peer is None else rank) for rank, op in blocked.items()}
    # The graph is over operations, not ranks, which keeps it small.
    waiters: defaultdict[Key, list[int]] = defaultdict(list)
    for rank, key in keys.items():
        waiters[key].append(rank)
    awaits: dict[Key, Key] = {}
    for key, (waiter, *_) in waiters.items():
        if (late := _held_up_by(view, waiter, blocked)) is not None:
            awaits[key] = keys[late]
    if not (cycle := _cycle(awaits)):
        return None
    evidence = [
        f"{name_ranks(waiters[key])} in {describe(blocked[waiters[key][0]])} of {group_name(key[0])} "
        f"-> waiting for {name_ranks(waiters[awaits[key]])}"
        for key in cycle
    ]
    suspects = compare.blamed([waiters[key] for key in cycle])
    has_transfer = any(rank is not None for _, _, rank in cycle)
    where = "with a send or a receive" if has_transfer else "in different process groups"
    summary = f"The ranks wait for each other {where}, in {view.step}."
    advice = "Let one rank of each pair send first, or use batch_isend_irecv." if has_transfer else ""
    return Diagnosis("deadlock", summary, suspects, view.ranks, tuple(evidence), advice=advice)


def _blocked_in(view: GroupView) -> dict[int, Collective]:
    in_call = [state for state in view.ranks if state.snapshot.waiting == "collective" and state.recent]
    blocked = {state.rank: state.recent[-1] for state in in_call if not state.recent[-1].done}
    # A handle, DDP's backward pass or a GPU may wait for any operation, so they count only once all ranks are blocked.
    if all(state.finished or state.snapshot.blocked or _in_backward(state) for state in view.ranks):
        for state in view.ranks:
            op = None if state.finished else state.operation
            # A GPU runs its operations in order, so there the oldest holds up the newest.
            if op and not _was_posted_ahead(op) and (state.rank not in blocked or op.group.backend == "nccl"):
                blocked[state.rank] = op
    return blocked


def _held_up_by(view: GroupView, waiter: int, blocked: Mapping[int, Collective]) -> int | None:
    """Returns a blocked rank that has not begun its part of the waiter's operation."""
    op = blocked[waiter]
    if op.peer is not None:
        peer = compare.missing_peer(view, view.ranks[waiter], op)
        return peer if peer in blocked else None
    for rank in compare.members_of(view, op.group):
        entries = view.ranks[rank].snapshot.entries
        if rank not in blocked or entries is None:
            continue
        if entries.lacks(op.group, op.seq):
            return rank
        current = blocked[rank].group
        is_behind_another = op.group.backend == current.backend == "nccl" and current != op.group
        if is_behind_another and (op.group, op.seq) in {(own.group, own.seq) for own in entries.recent if not own.done}:
            return rank
    return None


def _was_posted_ahead(op: Collective) -> bool:
    """A pipeline posts `irecv` early and then computes, which on a GPU looks the same as waiting."""
    return op.peer is not None and bool(op.stack) and all(frame.function != op.op for frame in op.stack)


def _in_backward(state: RankState) -> bool:
    return bool(state.stack) and state.stack[0].function == "_engine_run_backward"


def _cycle(successor: Mapping[Key, Key]) -> list[Key]:
    visited: set[Key] = set()
    for node in successor:
        path = []
        while node in successor and node not in visited:
            visited.add(node)
            path.append(node)
            node = successor[node]
        if node in path:
            return path[path.index(node) :]
    return []
