"""Turns a view of a group into a diagnosis or None. It is pure, and linear in the number of ranks.

A false alarm is the worst fault. So a rule fires early only on facts that no further waiting can undo; all else is
left to the deadlines.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from swift.ray import timeouts
from swift.ray.lockstep.judge import compare, deadlocks, secondary_failures
from swift.ray.lockstep.judge.advice import stall_advice
from swift.ray.lockstep.snapshot import Diagnosis, GroupId, GroupView, RankState
from swift.ray.lockstep.wording import describe, group_name, name_ranks, place
from swift.ray.timeouts import GuardTimeouts


def judge(view: GroupView, deadlines: GuardTimeouts) -> Diagnosis | None:
    if any(state.death or state.snapshot.raised for state in view.ranks):
        return _failure(view)
    if failing := _unwinding(view, [state.rank for state in view.ranks if _is_stuck_in_cleanup(state)]):
        return failing
    found = _out_of_step(view) or _unmatched_wait(view) or secondary_failures.waiting_for_exited(view)
    found = found or deadlocks.find(view) or secondary_failures.timed_out(view) or _stall(view, deadlines)
    return found and (_unwinding(view, found.suspects) or found)


def _out_of_step(view: GroupView) -> Diagnosis | None:
    return _collective_alone(view) or _mismatch(view) or _absent(view)


def _is_stuck_in_cleanup(state: RankState) -> bool:
    """A clean-up that still does work, such as saving a last checkpoint, is left to finish."""
    return state.snapshot.handling is not None and state.snapshot.handling.fatal and not state.working


def _failure(view: GroupView) -> Diagnosis | None:
    """Some rank raised or died. Finds the first cause among the secondary failures."""
    if view.since_failure < timeouts.SETTLE:
        return None
    raised = [(error, state) for state in view.ranks if (error := state.snapshot.raised)]
    deaths = [(death, state) for state in view.ranks if (death := state.death) and not state.snapshot.raised]
    causes = [(error, state) for error, state in raised if not error.secondary]
    killed = [(death, state) for death, state in deaths if not death.oversized and not death.timed_out]

    if not causes and not killed:
        may_wait = view.since_failure < timeouts.FIND_CAUSE
        if any(death.oversized for death, _ in deaths):
            heard_all = all(state.death or state.snapshot.entries for state in view.ranks)
            return None if may_wait and not heard_all else _aborted(view)
        if found := _out_of_step(view) or secondary_failures.timed_out(view):
            return _unwinding(view, found.suspects) or found
        if may_wait:
            return None
        if found := _unwinding(view, range(len(view.ranks))) or secondary_failures.disconnected_by_exit(view):
            return found
        causes = raised

    if causes:
        error, first = min(causes, key=lambda pair: pair[0].at)
        # A death is stamped when it is noticed, which is later than its effects.
        if not killed or error.at + timeouts.SETTLE < min(death.at for death, _ in killed):
            alike = [state.rank for other, state in causes if other.summary == error.summary and state is not first]
            summary = f"Rank {first.rank} raised in {first.snapshot.step or view.step}: {error.summary}"
            return Diagnosis("rank_error", summary, (first.rank, *alike), view.ranks, cause=error)
    death, first = min(killed, key=lambda pair: pair[0].at)
    others = [state.rank for _, state in killed if state is not first]
    summary = f"Rank {first.rank} died in {first.snapshot.step or view.step} ({death.cause})."
    return Diagnosis("rank_died", summary, (first.rank, *others), view.ranks)


def _unwinding(view: GroupView, among: Iterable[int]) -> Diagnosis | None:
    """A rank that raised and then blocked in `finally` looks out of step, but its exception is the cause."""
    for state in (view.ranks[rank] for rank in among):
        if (error := state.snapshot.handling) and not error.secondary:
            summary = f"Rank {state.rank} raised in {state.snapshot.step}, then blocked in clean-up: {error.summary}"
            ranks = list(view.ranks)
            ranks[state.rank] = replace(state, snapshot=replace(state.snapshot, raised=error))
            evidence = f"It is blocked at {place(state.stack)}."
            return Diagnosis("rank_error", summary, (state.rank,), tuple(ranks), (evidence,), cause=error)
    return None


def _collective_alone(view: GroupView) -> Diagnosis | None:
    entries = view.ranks[0].snapshot.entries
    if not view.alone or entries is None or entries.in_step is None:
        return None
    summary = f"Rank 0 issued a collective, {describe(entries.in_step)}, in {view.step}, "
    summary += "which has execute='first' and so runs on no other rank."
    return Diagnosis("absent_rank", summary, (0,), view.ranks)


def _mismatch(view: GroupView) -> Diagnosis | None:
    """Ranks issued different things at one sequence number."""
    for (group, seq), by_rank in compare.disagreements(view).items():
        sides = compare.take_sides({rank: compare.signature(op) for rank, op in by_rank.items()})
        # Who is in the minority is known only when all have arrived, so stragglers get a moment.
        arrived = len(by_rank) >= len(compare.members_of(view, group))
        is_overdue = max(view.since_move, view.since_failure) >= timeouts.FIND_CAUSE
        if arrived or is_overdue or all(state.finished for state in view.ranks):
            evidence = [f"{name_ranks(side)}: {describe(by_rank[side[0]])}" for side in sides]
            return _mismatch_of(view, f"collective {seq} of {group_name(group)}", sides, evidence)
    return None


def _aborted(view: GroupView) -> Diagnosis:
    """gloo aborts a rank that is sent more than it expected, so that rank is on the side with the smaller size."""
    aborted = [state.rank for state in view.ranks if state.death and state.death.oversized]
    contested = compare.contested(view)
    by_rank = {rank: op for rank, op in next(iter(contested.values()), {}).items() if rank not in aborted}
    sides = compare.take_sides({rank: compare.signature(op) for rank, op in by_rank.items()})
    words = [describe(by_rank[side[0]]) for side in sides]
    if len(sides) > 1:
        smallest = min(sides, key=lambda side: compare.size_in_bytes(by_rank[side[0]]))
        smallest[:] = sorted(smallest + aborted)
    else:
        sides.append(aborted)
        words.append("a smaller size")
    evidence = [f"{name_ranks(side)}: {text}" for side, text in zip(sides, words, strict=True)]
    evidence.append(f"gloo aborted {name_ranks(aborted)} for receiving more than expected.")
    where = next((f"collective {seq} of {group_name(group)}" for group, seq in contested), "one operation")
    return _mismatch_of(view, where, sides, evidence)


def _mismatch_of(view: GroupView, where: str, sides: list[list[int]], evidence: list[str]) -> Diagnosis:
    summary = f"The ranks disagree on the operation, size or dtype of {where}, in {view.step}."
    return Diagnosis("mismatch", summary, compare.blamed(sides), view.ranks, tuple(evidence))


def _absent(view: GroupView) -> Diagnosis | None:
    """A rank has finished the step with fewer collectives than another member of a group has issued."""
    counts: defaultdict[GroupId, dict[int, int]] = defaultdict(dict)
    for state in view.ranks:
        for group, count in state.snapshot.entries.counts.items() if state.snapshot.entries else ():
            counts[group][state.rank] = count
    stuck = {op.group for state in view.ranks if (op := state.collective)}
    for group, known in counts.items():
        members = compare.members_of(view, group) or sorted(known)
        known = {rank: known[rank] for rank in members if rank in known}
        most = max(known.values(), default=0)
        absent, unheard = [], False
        for rank in members:
            state = view.ranks[rank]
            if (entries := state.snapshot.entries) is None:
                unheard = True
            elif rank not in known and group not in state.snapshot.members:
                continue  # The group was made with processes outside the job, and numbers its ranks its own way.
            # A count that has fallen out of the ring proves nothing, unless somebody is waiting on that group.
            elif state.finished and known.get(rank, 0 if entries.complete or group in stuck else most) < most:
                absent.append(rank)
        if not absent or (unheard and view.since_move < timeouts.FIND_CAUSE):
            continue
        fewest = max(known.get(rank, 0) for rank in absent)
        ahead = [rank for rank, count in known.items() if count > fewest]
        extra = next((op for op in view.ranks[ahead[0]].recent if op.group == group and op.seq > fewest), None)
        absentees, issuers, what = name_ranks(absent), name_ranks(ahead), describe(extra) if extra else "a collective"
        summary = f"{absentees.capitalize()} finished {view.step} without joining {what}, which {issuers} issued."
        evidence = f"Collectives in {group_name(group)}: {most} on {issuers}, {fewest} on {absentees}."
        suspects = ahead if len(ahead) < len(absent) else absent
        return Diagnosis("absent_rank", summary, tuple(suspects), view.ranks, (evidence,))
    return None


def _unmatched_wait(view: GroupView) -> Diagnosis | None:
    """All ranks that are still in the step wait in the same one-sided call, so none is left to answer it."""
    finished = [state.rank for state in view.ranks if state.finished]
    waiting = [state for state in view.ranks if not state.finished]
    calls = set(map(_call, waiting))
    if not finished or len(calls) != 1 or view.since_work < timeouts.UNMATCHED_WAIT:
        return None
    (call,) = calls
    if call is None or any(state.frozen or not _waits_alone(view, state) for state in waiting):
        return None
    if call == "collective" and any(state.stack[0].function != "monitored_barrier" for state in waiting):
        return None  # No other collective waits without an entry.
    if call == "rendezvous":
        begun = min(state.snapshot.rendezvous_counts for state in waiting)
        finished = [rank for rank in finished if view.ranks[rank].snapshot.rendezvous_counts < begun]
        if not finished:
            return None
    waiters = [state.rank for state in waiting]
    what = {"send": "a send", "recv": "a receive", "rendezvous": "the creation of a process group"}
    what["handle"] = "an asynchronous send or receive"
    summary = f"{name_ranks(finished).capitalize()} finished {view.step}, leaving {name_ranks(waiters)} "
    summary += f"waiting in {what.get(call, 'a barrier')}."
    suspects = waiters if view.alone or len(waiters) < len(finished) else finished
    return Diagnosis("absent_rank", summary, tuple(suspects), view.ranks)


def _call(state: RankState) -> str | None:
    return state.transfers[0].op if state.transfers and state.snapshot.blocked else state.snapshot.waiting


def _waits_alone(view: GroupView, state: RankState) -> bool:
    """Returns whether no other rank has its part of the wait under way."""
    if state.collective or not state.transfers:
        return not state.snapshot.unfinished
    return all(compare.missing_peer(view, state, op) is not None for op in state.transfers)


def _stall(view: GroupView, deadlines: GuardTimeouts) -> Diagnosis | None:
    if view.since_work >= deadlines.stall:
        summary = f"Nothing has moved in {view.step} for {view.since_work:.0f} s (--stall_timeout)."
    elif view.since_move >= deadlines.busy and view.since_work < view.since_move:
        summary = f"There was work in {view.step}, but no progress, for {view.since_move:.0f} s (--ddp_timeout)."
    else:
        return None
    if suspects := compare.holding_up(view):
        summary += f" It is held up by {name_ranks(suspects)}."
    else:
        summary += " All ranks agree on where they are, so none is to blame."
    return Diagnosis("stall", summary, tuple(suspects), view.ranks, advice=stall_advice(view))
