from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from swift.ray.lockstep.guard import Guard
from swift.ray.lockstep.judge.verdict import judge
from swift.ray.lockstep.observe.monitor import RankReading
from swift.ray.lockstep.observe.usage import Activity
from swift.ray.lockstep.report import failure_report
from swift.ray.lockstep.snapshot import (
    Collective,
    Death,
    Entries,
    Frame,
    GroupId,
    GroupView,
    Raised,
    RankState,
    Snapshot,
)
from swift.ray.timeouts import GuardTimeouts

WORLD, OTHER = GroupId(1, "0", "gloo"), GroupId(1, "1", "gloo")
DEADLINES = GuardTimeouts()
sizes_and_culprits = st.integers(3, 12).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size - 1)))


def rank_at(rank, size, count, *, stuck=False, finished=False, op="all_reduce", numel=4, group=WORLD, **inside):
    recent = (Collective(group, count, op, ((numel,),), ("Float",), done=not stuck),) if count else ()
    snapshot = Snapshot(
        step="train",
        stack=() if finished else (Frame("train.py", 40 + rank % 50, "main"),),
        waiting="collective" if stuck else None,
        unfinished=frozenset(["gloo"] if stuck else []),
        members={WORLD: range(size), OTHER: range(size)},
        entries=Entries({group: count} if count else {}, recent),
        **inside,
    )
    return RankState(rank, snapshot=snapshot, finished=finished)


def verdict(ranks, seconds=10.0):
    return judge(GroupView("train", tuple(ranks), False, seconds, seconds, seconds), DEADLINES)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8), st.booleans())
def test_ranks_at_any_points_of_one_program_are_left_alone(counts, leave_async):
    size, slowest = len(counts), min(counts)
    ranks = [
        rank_at(rank, size, count, stuck=count > slowest, finished=count == 5 and leave_async, numel=count)
        for rank, count in enumerate(counts)
    ]
    assert verdict(ranks, seconds=DEADLINES.stall - 1) is None


@given(sizes_and_culprits)
def test_the_one_rank_that_left_early_is_named(case):
    size, culprit = case
    found = verdict(
        rank_at(r, size, 7 - (r == culprit), stuck=r != culprit, finished=r == culprit) for r in range(size)
    )
    assert (found.kind, found.suspects) == ("absent_rank", (culprit,))


@given(sizes_and_culprits)
def test_the_one_rank_with_an_extra_collective_is_named(case):
    size, culprit = case
    found = verdict(rank_at(rank, size, 7 + (rank == culprit), finished=True) for rank in range(size))
    assert (found.kind, found.suspects) == ("absent_rank", (culprit,))


@given(sizes_and_culprits, st.sampled_from([{"op": "broadcast"}, {"numel": 5}]))
def test_the_one_rank_that_differs_is_named(case, difference):
    size, culprit = case
    found = verdict(rank_at(r, size, 7, stuck=True, **(difference if r == culprit else {})) for r in range(size))
    assert (found.kind, found.suspects) == ("mismatch", (culprit,))


def test_all_to_all_may_differ_in_size():
    assert verdict(rank_at(rank, 3, 7, stuck=True, op="all_to_all", numel=rank) for rank in range(3)) is None


@given(sizes_and_culprits)
def test_victims_are_never_suspects_even_when_they_report_first(case):
    size, culprit = case
    ranks = [rank_at(rank, size, 7, raised=Raised("reset", "", at=1.0, secondary=True)) for rank in range(size)]
    ranks[culprit] = replace(rank_at(culprit, size, 6), death=Death("SIGKILL", at=2.0))
    found = verdict(ranks)
    assert (found.kind, found.suspects) == ("rank_died", (culprit,))


def test_a_rank_aborted_by_gloo_counts_with_the_smaller_size():
    aborted = replace(rank_at(0, 3, 6), death=Death("SIGABRT", at=1.0, oversized=True))
    assert verdict([aborted, rank_at(1, 3, 7, stuck=True), rank_at(2, 3, 7, stuck=True, numel=99)]).suspects == (2,)
    assert verdict([aborted, rank_at(1, 3, 7, stuck=True), rank_at(2, 3, 7, stuck=True)]).suspects == (0,)


def test_waiting_for_each_other_in_two_groups_is_a_deadlock():
    found = verdict(rank_at(rank, 3, 1, stuck=True, group=OTHER if rank == 2 else WORLD) for rank in range(3))
    assert (found.kind, found.suspects, len(found.evidence)) == ("deadlock", (2,), 2)


def test_when_all_agree_and_nothing_moves_nobody_is_blamed():
    found = verdict((rank_at(rank, 8, 3439, stuck=True) for rank in range(8)), seconds=DEADLINES.stall)
    assert (found.kind, found.suspects) == ("stall", ())
    assert "All ranks agree" in found.summary


def test_the_report_on_thousands_of_ranks_fits_one_screen():
    found = verdict(rank_at(rank, 4096, 7, stuck=True, numel=5 if rank == 77 else 4) for rank in range(4096))
    assert found.suspects == (77,)
    assert len(failure_report.render(found).splitlines()) <= 30


def test_every_kind_of_work_has_a_bound_but_for_a_job_in_which_nobody_waits():
    def first_verdict(activity, peer=None):
        guard = Guard([("host", 1), ("host", 2)], GuardTimeouts(stall=10, busy=50))
        guard.begin("load", 2, False, 0.0)
        guard.observe(RankReading(1, Snapshot(serial=1, turn=guard.turn, waiting=peer)), 0.0)
        for now in range(100):
            guard.observe(RankReading(0, activity=activity), now)
            if guard.verdict(now):
                return now
        return None

    assert first_verdict(Activity()) == 10
    assert first_verdict(Activity(computing=True)) == 50
    assert first_verdict(Activity(moving_bytes=True)) == 50
    assert first_verdict(Activity(moving_bytes=True, computing=True), peer="collective") == 50
    assert first_verdict(Activity(moving_bytes=True, streaming=True), peer="collective") == 50
    assert first_verdict(Activity(moving_bytes=True, computing=True)) is None


def test_a_warning_calls_a_rank_working_until_a_reading_says_otherwise_or_none_comes():
    def warning(*readings):
        guard = Guard([("host", 1), ("host", 2)], GuardTimeouts(stall=5))
        guard.begin("load", 2, False, 0.0)
        guard.observe(RankReading(1, Snapshot(serial=1, turn=guard.turn, waiting="collective")), 0.0)
        for now, computing in readings:
            guard.observe(RankReading(0, activity=Activity(computing=computing)), now)
        return guard.warning(2.6)

    assert "for rank 0, slow but working" in warning((1.2, True))
    assert "Nothing has moved" in warning((1.2, True), (2.3, False))
    assert "Nothing has moved" in warning((0.0, True))


def test_a_late_snapshot_of_the_previous_step_is_not_held_against_this_one():
    guard = Guard([("host", 1), ("host", 2)], DEADLINES)
    guard.begin("train", 2, False, 0.0)
    late = Snapshot(serial=9, turn=guard.turn, entries=Entries(in_step=Collective(WORLD, 1, "barrier", done=True)))
    guard.begin("save", 1, True, 1.0)
    guard.observe(RankReading(0, late), 1.1)
    assert guard.verdict(1.2) is None


@st.composite
def interleavings(draw):
    """Ranks part of the way through one legal program, over the default group and a subgroup."""
    size = draw(st.integers(2, 6))
    members = {WORLD: tuple(range(size)), OTHER: tuple(sorted(draw(st.sets(st.integers(0, size - 1), min_size=1))))}
    calls = st.tuples(st.sampled_from([WORLD, OTHER]), st.sampled_from(["all_reduce", "all_to_all", "barrier"]))
    program, counts = [], dict.fromkeys(members, 0)
    for group, op in draw(st.lists(calls, max_size=10)):
        counts[group] += 1
        program.append((group, counts[group], op))
    own = [[call for call in program if rank in members[call[0]]] for rank in range(size)]
    issued = [[] for _ in range(size)]

    def done(call):
        return all(call in issued[rank] for rank in members[call[0]])

    for rank in draw(st.lists(st.integers(0, size - 1), max_size=60)):
        if all(map(done, issued[rank])):
            issued[rank] = own[rank][: len(issued[rank]) + 1]
    ranks = []
    for rank, past in enumerate(issued):
        stuck = not all(map(done, past))
        recent = tuple(
            Collective(group, seq, op, ((rank if op == "all_to_all" else seq,),), ("Float",), done((group, seq, op)))
            for group, seq, op in past
        )
        finished = past == own[rank] and not stuck and draw(st.booleans())
        snapshot = Snapshot(
            stack=(Frame("train.py", draw(st.integers(1, 3)), "main"),),
            waiting=draw(st.sampled_from(["collective", "handle"])) if stuck else None,
            unfinished=frozenset(["gloo"] if stuck else []),
            members={group: among for group, among in members.items() if rank in among},
            entries=draw(st.sampled_from([Entries({op.group: op.seq for op in recent}, recent), None])),
            left=finished,
        )
        ranks.append(RankState(rank, snapshot=snapshot, finished=finished))
    return ranks


@settings(max_examples=300)
@given(interleavings())
def test_no_interleaving_of_a_legal_program_alarms(ranks):
    assert verdict(ranks, seconds=DEADLINES.stall - 1) is None


@given(interleavings(), st.integers(0, 5), st.sampled_from(["raised", "died", "doomed"]))
def test_a_rank_that_fails_at_any_point_is_named(ranks, culprit, how):
    state = ranks[culprit := culprit % len(ranks)]
    error = Raised("ValueError", "", at=1.0, fatal=True)
    inside = replace(
        state.snapshot, raised=error if how == "raised" else None, handling=error if how == "doomed" else None
    )
    ranks[culprit] = replace(
        state, snapshot=inside, finished=False, death=Death("SIGKILL", 1.0) if how == "died" else None
    )
    found = verdict(ranks)
    assert (found.kind, found.suspects) == ("rank_died" if how == "died" else "rank_error", (culprit,))


@given(sizes_and_culprits, st.sampled_from(["stall", "timeout"]))
def test_the_rank_that_is_waited_for_is_named_and_not_those_who_wait(case, ending):
    size, culprit = case
    gave_up = Raised("Timed out", "", at=1.0, secondary=True, timed_out=True) if ending == "timeout" else None
    ranks = [rank_at(rank, size, 7, stuck=True, raised=gave_up) for rank in range(size)]
    ranks[culprit] = rank_at(culprit, size, 6)
    found = verdict(ranks, seconds=DEADLINES.stall)
    assert (found.kind, found.suspects) == ("stall", (culprit,))
    assert ("the script set itself" in found.summary) == (ending == "timeout")


@given(sizes_and_culprits)
def test_a_mismatch_that_completed_is_named_although_all_counts_are_equal(case):
    size, culprit = case
    found = verdict(rank_at(rank, size, 7, finished=True, numel=4 + (rank == culprit)) for rank in range(size))
    assert (found.kind, found.suspects) == ("mismatch", (culprit,))


def test_clean_up_that_works_or_may_recover_is_left_alone():
    doomed = rank_at(1, 2, 6, handling=Raised("ValueError", "", at=0.0, fatal=True))
    retrying = rank_at(1, 2, 6, handling=Raised("ValueError", "", at=0.0))
    for state in (replace(doomed, working=True), retrying):
        assert verdict([rank_at(0, 2, 7, stuck=True), state]) is None
