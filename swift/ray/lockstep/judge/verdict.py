"""The verdict: a scene in, a diagnosis or None out. It is pure, and linear in the number of ranks.

A false alarm is the worst fault. So a rule fires early only on facts that no further waiting can undo; all else is
left to the deadlines.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from swift.ray import timeouts
from swift.ray.lockstep.judge import compare, deadlocks, secondary_failures
from swift.ray.lockstep.judge.advice import stall_advice
from swift.ray.lockstep.snapshot import Diagnosis, GroupId, RankState, Scene
from swift.ray.lockstep.wording import describe, group_name, name_ranks, place
from swift.ray.timeouts import Deadlines


def judge(scene: Scene, deadlines: Deadlines) -> Diagnosis | None:
    if any(state.death or state.snapshot.raised for state in scene.ranks):
        return _failure(scene)
    if doomed := _unwinding(scene, [state.rank for state in scene.ranks if _blocked_for_good(state)]):
        return doomed
    found = (
        _out_of_step(scene)
        or _unmatched_wait(scene)
        or secondary_failures.vanished(scene)
        or deadlocks.find(scene)
        or secondary_failures.timed_out(scene)
        or _stall(scene, deadlines)
    )
    return found and (_unwinding(scene, found.suspects) or found)


def _out_of_step(scene: Scene) -> Diagnosis | None:
    return _collective_alone(scene) or _mismatch(scene) or _absent(scene)


def _blocked_for_good(state: RankState) -> bool:
    """Clean-up that is at work, such as a last checkpoint, is left to finish."""
    return state.snapshot.handling is not None and state.snapshot.handling.fatal and not state.working


def _failure(scene: Scene) -> Diagnosis | None:
    """Some rank raised or died. Finds the first cause among its echoes."""
    if scene.since_trouble < timeouts.SETTLE:
        return None
    raised = [(error, state) for state in scene.ranks if (error := state.snapshot.raised)]
    deaths = [(death, state) for state in scene.ranks if (death := state.death) and not state.snapshot.raised]
    causes = [(error, state) for error, state in raised if not error.victim]
    killed = [(death, state) for death, state in deaths if not death.oversized and not death.timed_out]

    if not causes and not killed:
        patient = scene.since_trouble < timeouts.FIND_CAUSE
        if any(death.oversized for death, _ in deaths):
            heard_all = all(state.death or state.snapshot.entries for state in scene.ranks)
            return None if patient and not heard_all else _aborted(scene)
        if found := _out_of_step(scene) or secondary_failures.timed_out(scene):
            return _unwinding(scene, found.suspects) or found
        if patient:
            return None
        if found := _unwinding(scene, range(len(scene.ranks))) or secondary_failures.deserted(scene):
            return found
        causes = raised

    if causes:
        error, first = min(causes, key=lambda pair: pair[0].at)
        # A death is stamped when it is noticed, which is later than its effects.
        if not killed or error.at + timeouts.SETTLE < min(death.at for death, _ in killed):
            alike = [state.rank for other, state in causes if other.summary == error.summary and state is not first]
            summary = f"Rank {first.rank} raised in {first.snapshot.step or scene.step}: {error.summary}"
            return Diagnosis("rank_error", summary, (first.rank, *alike), scene.ranks, cause=error)
    death, first = min(killed, key=lambda pair: pair[0].at)
    others = [state.rank for _, state in killed if state is not first]
    summary = f"Rank {first.rank} died in {first.snapshot.step or scene.step} ({death.cause})."
    return Diagnosis("rank_died", summary, (first.rank, *others), scene.ranks)


def _unwinding(scene: Scene, among: Iterable[int]) -> Diagnosis | None:
    """A rank that raised and then blocked in `finally` looks out of step, but its exception is the cause."""
    for state in (scene.ranks[rank] for rank in among):
        if (error := state.snapshot.handling) and not error.victim:
            summary = f"Rank {state.rank} raised in {state.snapshot.step}, then blocked in clean-up: {error.summary}"
            ranks = list(scene.ranks)
            ranks[state.rank] = replace(state, snapshot=replace(state.snapshot, raised=error))
            evidence = f"It is blocked at {place(state.stack)}."
            return Diagnosis("rank_error", summary, (state.rank,), tuple(ranks), (evidence,), cause=error)
    return None


def _collective_alone(scene: Scene) -> Diagnosis | None:
    entries = scene.ranks[0].snapshot.entries
    if not scene.alone or entries is None or entries.in_step is None:
        return None
    summary = (
        f"Rank 0 issued a collective, {describe(entries.in_step)}, in {scene.step}, "
        "which has execute='first' and so runs on no other rank."
    )
    return Diagnosis("absent_rank", summary, (0,), scene.ranks)


def _mismatch(scene: Scene) -> Diagnosis | None:
    """Ranks issued different things at one sequence number."""
    for (group, seq), by_rank in compare.disagreements(scene).items():
        sides = compare.take_sides({rank: compare.signature(op) for rank, op in by_rank.items()})
        # Who is in the minority is known only when all have arrived, so stragglers get a moment.
        arrived = len(by_rank) >= len(compare.members_of(scene, group))
        if (
            arrived
            or all(state.finished for state in scene.ranks)
            or max(scene.since_move, scene.since_trouble) >= timeouts.FIND_CAUSE
        ):
            evidence = [f"{name_ranks(side)}: {describe(by_rank[side[0]])}" for side in sides]
            return _mismatch_of(scene, f"collective {seq} of {group_name(group)}", sides, evidence)
    return None


def _aborted(scene: Scene) -> Diagnosis:
    """gloo aborts a rank that is sent more than it expected, so that rank is on the side with the smaller size."""
    aborted = [state.rank for state in scene.ranks if state.death and state.death.oversized]
    contested = compare.contested(scene)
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
    return _mismatch_of(scene, where, sides, evidence)


def _mismatch_of(scene: Scene, where: str, sides: list[list[int]], evidence: list[str]) -> Diagnosis:
    suspects = compare.minority(sides) or sorted(rank for side in sides for rank in side)
    summary = f"The ranks disagree on the operation, size or dtype of {where}, in {scene.step}."
    return Diagnosis("mismatch", summary, tuple(suspects), scene.ranks, tuple(evidence))


def _absent(scene: Scene) -> Diagnosis | None:
    """A rank has finished the step with fewer collectives than another member of a group has issued."""
    counts: defaultdict[GroupId, dict[int, int]] = defaultdict(dict)
    for state in scene.ranks:
        for group, count in state.snapshot.entries.counts.items() if state.snapshot.entries else ():
            counts[group][state.rank] = count
    stuck = {op.group for state in scene.ranks if (op := state.collective)}
    for group, known in counts.items():
        members = compare.members_of(scene, group) or sorted(known)
        known = {rank: known[rank] for rank in members if rank in known}
        most = max(known.values(), default=0)
        absent, unheard = [], False
        for rank in members:
            state = scene.ranks[rank]
            if (entries := state.snapshot.entries) is None:
                unheard = True
            elif rank not in known and group not in state.snapshot.members:
                continue  # The group was made with processes outside the job, and numbers its ranks its own way.
            # A count that has fallen out of the ring proves nothing, unless somebody is waiting on that group.
            elif state.finished and known.get(rank, 0 if entries.complete or group in stuck else most) < most:
                absent.append(rank)
        if not absent or (unheard and scene.since_move < timeouts.FIND_CAUSE):
            continue
        fewest = max(known.get(rank, 0) for rank in absent)
        ahead = [rank for rank, count in known.items() if count > fewest]
        extra = next((op for op in scene.ranks[ahead[0]].recent if op.group == group and op.seq > fewest), None)
        summary = (
            f"{name_ranks(absent).capitalize()} finished {scene.step} without joining "
            f"{describe(extra) if extra else 'a collective'}, which {name_ranks(ahead)} issued."
        )
        evidence = (
            f"Collectives in {group_name(group)}: {most} on {name_ranks(ahead)}, {fewest} on {name_ranks(absent)}."
        )
        suspects = ahead if len(ahead) < len(absent) else absent
        return Diagnosis("absent_rank", summary, tuple(suspects), scene.ranks, (evidence,))
    return None


def _unmatched_wait(scene: Scene) -> Diagnosis | None:
    """All ranks that are still in the step wait in the same one-sided call, so none is left to answer it."""
    finished = [state.rank for state in scene.ranks if state.finished]
    waiting = [state for state in scene.ranks if not state.finished]
    calls = set(map(_call, waiting))
    if not finished or len(calls) != 1 or scene.since_work < timeouts.UNMATCHED_WAIT:
        return None
    (call,) = calls
    if call is None or any(state.frozen or not _waits_alone(scene, state) for state in waiting):
        return None
    if call == "collective" and any(state.stack[0].function != "monitored_barrier" for state in waiting):
        return None  # The only collective that waits without an entry.
    if call == "rendezvous":
        begun = min(state.snapshot.meetings for state in waiting)
        finished = [rank for rank in finished if scene.ranks[rank].snapshot.meetings < begun]
        if not finished:
            return None
    waiters = [state.rank for state in waiting]
    what = {"send": "a send", "recv": "a receive", "rendezvous": "the creation of a process group"}
    what["handle"] = "an asynchronous send or receive"
    summary = f"{name_ranks(finished).capitalize()} finished {scene.step}, leaving {name_ranks(waiters)} "
    summary += f"waiting in {what.get(call, 'a barrier')}."
    suspects = waiters if scene.alone or len(waiters) < len(finished) else finished
    return Diagnosis("absent_rank", summary, tuple(suspects), scene.ranks)


def _call(state: RankState) -> str | None:
    return state.transfers[0].op if state.transfers and state.snapshot.blocked else state.snapshot.waiting


def _waits_alone(scene: Scene, state: RankState) -> bool:
    """Whether no other rank has its part of the wait under way."""
    if state.collective or not state.transfers:
        return not state.snapshot.unfinished
    return all(compare.missing_peer(scene, state, op) is not None for op in state.transfers)


def _stall(scene: Scene, deadlines: Deadlines) -> Diagnosis | None:
    if scene.since_work >= deadlines.stall:
        summary = f"Nothing has moved in {scene.step} for {scene.since_work:.0f} s (--stall_timeout)."
    elif scene.since_move >= deadlines.busy and scene.since_work < scene.since_move:
        summary = f"There was work in {scene.step}, but no progress, for {scene.since_move:.0f} s (--ddp_timeout)."
    else:
        return None
    suspects = compare.holding_up(scene)
    if suspects:
        summary += f" It is held up by {name_ranks(suspects)}."
    else:
        summary += " All ranks agree on where they are, so none is to blame."
    return Diagnosis("stall", summary, tuple(suspects), scene.ranks, advice=stall_advice(scene))
