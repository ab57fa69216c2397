"""Gives verdicts for a cause that left no trace of its own, and shows only in the ranks that waited for it."""

from swift.ray import timeouts
from swift.ray.lockstep.judge import compare
from swift.ray.lockstep.snapshot import Diagnosis, GroupView, RankState
from swift.ray.lockstep.wording import name_ranks


def timed_out(view: GroupView) -> Diagnosis | None:
    """Torch gave up on a wait. Our default lies beyond the guard's deadlines, so the script chose that timeout."""
    expired = [state for state in view.ranks if _timed_out(state)]
    if not expired:
        return None
    others = [state for state in view.ranks if not _timed_out(state) and not state.finished]
    free = [state.rank for state in others if not state.snapshot.blocked and not state.snapshot.raised]
    late = compare.awaited(view)
    # A late rank may have arrived since, only to find the connection closed.
    suspects = sorted({*late} & {*free}) or free or [state.rank for state in others if state.rank in late or not late]
    summary = f"A timeout that the script set itself ran out on {name_ranks(state.rank for state in expired)}"
    summary += f", waiting for {name_ranks(suspects)}." if suspects else ". No rank stands out."
    error = expired[0].snapshot.raised
    evidence = error.summary.splitlines()[0] if error else "NCCL's watchdog ends the process for that."
    advice = "Raise the `timeout` that the script gives torch.distributed, or leave it out: the guard needs none."
    return Diagnosis("stall", summary, tuple(suspects), view.ranks, (evidence,), advice=advice)


def disconnected_by_exit(view: GroupView) -> Diagnosis | None:
    """Ranks lost their connection to one that ended, or destroyed its process group, without an error."""
    disconnected = [state.rank for state in view.ranks if state.snapshot.raised]
    gone = [s.rank for s in view.ranks if (s.finished or s.snapshot.left) and not s.snapshot.raised]
    if not gone:
        return None
    return _absent_verdict(view, sorted({*gone} & {*compare.awaited(view)}) or gone, disconnected)


def waiting_for_exited(view: GroupView) -> Diagnosis | None:
    """Ranks wait for one that has destroyed its process group, or is doing so. NCCL does not tell them."""
    if view.since_move < timeouts.UNMATCHED_WAIT:
        return None
    stuck = [state for state in view.ranks if state.operation and not state.finished]
    generation = min((state.snapshot.rendezvous_counts[0] for state in stuck), default=0)
    gone = [
        rank
        for rank in (compare.awaited(view) if stuck else ())
        if (inside := view.ranks[rank].snapshot).left and inside.entries and inside.rendezvous_counts[0] >= generation
        if not view.ranks[rank].frozen  # Its snapshot is old, and it may have joined again since.
    ]
    return _absent_verdict(view, gone, [state.rank for state in stuck]) if gone else None


def _absent_verdict(view: GroupView, gone: list[int], waiters: list[int]) -> Diagnosis:
    did = "finished" if all(view.ranks[rank].finished for rank in gone) else "left the process group in"
    summary = f"{name_ranks(gone).capitalize()} {did} {view.step} while {name_ranks(waiters)} still waited."
    return Diagnosis("absent_rank", summary, tuple(waiters if len(waiters) < len(gone) else gone), view.ranks)


def _timed_out(state: RankState) -> bool:
    ending = state.snapshot.raised or state.death
    return ending.timed_out if ending else any(op.overdue for op in (state.collective, *state.transfers[:1]) if op)
