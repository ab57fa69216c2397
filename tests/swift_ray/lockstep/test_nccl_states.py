"""The real probe, guard and verdict on NCCL's recorder states, in simulated time."""

import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nccl_states import Process

from swift.ray.lockstep.guard import Guard
from swift.ray.lockstep.observe.monitor import RankReading
from swift.ray.lockstep.observe.probe import RankProbe
from swift.ray.lockstep.observe.usage import Activity
from swift.ray.lockstep.report import failure_report
from swift.ray.timeouts import GuardTimeouts

STALL, BUSY = GuardTimeouts().stall, GuardTimeouts().busy
SPINNING = Activity(computing=True, computing_natively=True)
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
# Each blocks in a call into C, at line 99 of the script.
PLACES = {
    "item": "lock.acquire()",
    "sleep": "sleep = lock.acquire; sleep()",
    "barrier": "barrier(lock)",
    "init": "init_process_group(lock)",
    "destroy": "destroy_process_group(lock)",
    "destroy_subgroup": "destroy_process_group(lock, object())",
}
TORCH = "\n".join(
    f"def {name}(lock, group=None): lock.acquire()"
    for name in ("barrier", "init_process_group", "destroy_process_group")
)


@contextmanager
def standing_in_for_torch(process):
    modules = process.modules()
    before = {name: sys.modules.get(name) for name in modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name, module in before.items():
            sys.modules.pop(name) if module is None else sys.modules.update({name: module})


def look_at(process, place):
    """The snapshot of a rank that has been in one place for a second. With no place, its script has ended."""
    lock, probes, names = threading.Lock(), [], {}
    exec(compile(TORCH, C10D, "exec"), names)
    exec(compile("\n" * 98 + f"def main(lock): {PLACES[place or 'item']}", "train.py", "exec"), names)

    def rank():
        probes.append(RankProbe(SimpleNamespace(touch_snapshot=lambda: None, write_snapshot=lambda _: None)))
        names["main"](lock)

    with lock, standing_in_for_torch(process):
        (thread := threading.Thread(target=rank, daemon=True)).start()
        while sys._current_frames()[thread.ident].f_code.co_filename not in ("train.py", C10D):
            time.sleep(0)
        (probe,) = probes
        probe.begin_step(1, "train.py")
        began = time.monotonic()
        for seconds in (0, 1):
            with mock.patch("swift.ray.lockstep.observe.probe.time.monotonic", return_value=began + seconds):
                snapshot = probe.publish() if place else probe.stop() or probe.publish(with_entries=True)
    return snapshot


def outcome(*ranks, until=BUSY + 20):
    """Each rank is a process, a place and an activity. Returns the first verdict, and its time."""
    guard = Guard([("host", rank) for rank in range(len(ranks))], GuardTimeouts())
    guard.begin("train.py", len(ranks), False, 0.0)
    snapshots = [replace(look_at(process, place), turn=guard.turn) for process, place, _ in ranks]
    for now in range(int(until)):
        for rank, (_, _, activity) in enumerate(ranks):
            guard.observe(RankReading(rank, snapshots[rank], activity=activity), now)
        if found := guard.verdict(now):
            return found, now
    return None, None


def job(size, warm=1, ring=2000):
    processes = [Process(rank, size, ring) for rank in range(size)]
    for process in processes:
        for _ in range(warm):
            process.world.collective()
    return processes


def in_item(process):
    return process, "item", SPINNING


def ended(process):
    return process, None, Activity()


def at_work(process):
    return process, "item", Activity(computing=True)


@pytest.mark.parametrize(
    ("parts", "end"),
    [
        ([("_broadcast_oop", 1), ("_broadcast_oop", 2)], "nccl:ALLGATHER_coalesced"),
        ([("_reduce_oop", 1), ("_reduce_oop", 2)], "nccl:REDUCE_SCATTER_coalesced"),
        ([("all_reduce", 4), ("all_reduce", 8), ("broadcast", 2)], "nccl:coalesced"),
    ],
)
def test_a_coalesced_block_is_one_collective_and_leaves_the_ranks_free_to_work(parts, end):
    processes = job(2)
    for process in processes:
        process.world.coalesced(parts, end)
    assert outcome(*map(at_work, processes), until=STALL + 20) == (None, None)
    assert outcome(*map(ended, processes), until=20) == (None, None)


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["plain", "block", "batch", "pair"]), max_size=8), st.integers(2, 12), st.booleans())
def test_no_legal_mix_alarms_wherever_the_ring_cuts_it(program, ring, last_is_open):
    processes = job(2, ring=ring)
    for process in processes:
        group, peer = process.world, 1 - process.rank
        for step in program:
            if step == "plain":
                group.collective()
            elif step == "block":
                group.coalesced([("all_reduce", 4), ("broadcast", 8), ("all_reduce", 2)])
            elif step == "batch":  # The ranks' rings fill at different rates.
                group.batch([("send" if peer else "recv", peer)] * (1 + peer))
            else:
                group.transfer("send" if peer else "recv", peer)
    if last_is_open:
        processes[0].world.coalesced([("all_reduce", 4)], end=None)
        processes[1].world.coalesced([("all_reduce", 4), ("broadcast", 8)], done=False)
    assert outcome(*map(in_item if last_is_open else at_work, processes), until=12) == (None, None)


def test_a_block_on_one_rank_against_a_plain_collective_is_a_mismatch_with_two_sides():
    processes = job(3)
    processes[1].world.coalesced([("_broadcast_oop", 1), ("_broadcast_oop", 2)], "nccl:ALLGATHER_coalesced", False)
    for process in processes[::2]:
        process.world.collective(done=False)
    found, _ = outcome(*map(in_item, processes))
    assert (found.kind, found.suspects) == ("mismatch", (1,))
    assert found.evidence == ("ranks 0, 2: all_reduce(float32[4])", "rank 1: uneven all_gather(float32[1])")


def test_a_rank_that_spins_in_a_later_line_is_waiting_whatever_it_writes():
    waiter, sleeper = job(2)
    waiter.world.collective(done=False, line=41)
    found, at = outcome((waiter, "item", replace(SPINNING, moving_bytes=True)), (sleeper, "sleep", Activity()))
    assert (found.kind, found.suspects, at) == ("stall", (1,), STALL)
    assert "train.py:99 in main\n      test_nccl_states.py" in failure_report.render(found)
    assert "issued at train.py:41 in main" in failure_report.render(found)


def test_a_rank_that_blocks_in_destroying_its_groups_has_left():
    processes = job(3)
    for process in processes[::2]:
        process.world.collective(done=False)
    found, at = outcome(in_item(processes[0]), (processes[1], "destroy", SPINNING), in_item(processes[2]))
    assert (found.kind, found.suspects) == ("absent_rank", (1,))
    assert at < 5
    only_a_subgroup = processes[1], "destroy_subgroup", SPINNING
    assert outcome(in_item(processes[0]), only_a_subgroup, in_item(processes[2]), until=60) == (None, None)


@pytest.mark.parametrize("how", ["warm", "both issued", "connecting"])
def test_crossed_groups_are_a_deadlock_at_the_lines_that_issued_them(how):
    processes = job(3)
    for process in processes:
        groups = [process.new_group(), process.new_group()][:: -1 if process.rank == 1 else 1]
        if how == "connecting":
            groups[0].connect()
            continue
        for group in groups:
            group.collective()
        for group in groups[: 1 + (how == "both issued")]:
            group.collective(done=False, line=40 + (process.rank == 1))
    found, at = outcome(*((process, "barrier" if how == "connecting" else "item", SPINNING) for process in processes))
    assert (found.kind, found.suspects) == ("deadlock", (1,))
    assert at < 10
    assert ("train.py:99" if how == "connecting" else "issued at train.py:41") in failure_report.render(found)


def test_a_first_collective_on_one_rank_is_seen_before_it_is_recorded():
    processes = job(3, warm=0)
    processes[0].world.connect()
    found, at = outcome((processes[0], "barrier", SPINNING), *map(ended, processes[1:]))
    assert (found.kind, found.suspects) == ("absent_rank", (0,))
    assert at < 5
    assert "in barrier" in failure_report.render(found)
    assert outcome((processes[0], "barrier", SPINNING), *map(at_work, processes[1:]), until=STALL + 20) == (None, None)


def test_without_a_recorder_a_first_collective_is_not_taken_for_a_wait(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    for process in (processes := job(2, warm=0)):
        process.world.connect()
    assert outcome(*map(at_work, processes), until=STALL + 20) == (None, None)


@pytest.mark.parametrize("place", ["barrier", "item", "init"])
def test_ranks_that_cannot_connect_are_spinning_and_told_of_the_interface(place):
    processes = job(2, warm=0)
    for process in processes if place != "init" else ():
        process.world.connect()
    found, at = outcome(*((process, place, SPINNING) for process in processes))
    assert (found.kind, found.suspects, at) == ("stall", (), STALL)
    assert "NCCL_SOCKET_IFNAME" in failure_report.render(found)


@pytest.mark.parametrize("warm", [1, 100])
@pytest.mark.parametrize("batched", [False, True])
def test_an_unmatched_receive_is_unfinished_after_any_number_of_collectives(warm, batched):
    processes = job(3, warm)
    group = processes[1].world
    group.batch([("recv", 0)], done=False) if batched else group.transfer("recv", 0, done=False)
    found, at = outcome(ended(processes[0]), in_item(processes[1]), ended(processes[2]))
    assert (found.kind, found.suspects) == ("absent_rank", (1,))
    assert at < 5
    assert "waiting in recv(float32[4]) from rank 0" in failure_report.render(found)


def test_the_rank_that_never_sends_is_the_suspect_by_its_rank_in_the_job():
    processes = job(3)
    processes[1].new_group([1, 2]).transfer("recv", 2, done=False)
    found, at = outcome(ended(processes[0]), in_item(processes[1]), (processes[2], "sleep", Activity()))
    assert (found.kind, found.suspects, at) == ("stall", (2,), STALL)


@pytest.mark.parametrize(("call", "kind"), [("recv", "deadlock"), ("irecv", "stall")])
def test_two_ranks_that_both_receive_are_a_deadlock_unless_they_may_be_computing(call, kind):
    for process in (processes := job(2)):
        process.world.transfer("recv", 1 - process.rank, done=False, call=call)
    assert outcome(*map(in_item, processes))[0].kind == kind


@pytest.mark.parametrize(("handling", "seconds"), [("1", 0), ("0", STALL)])
def test_a_scripts_timeout_is_reported_without_the_watchdogs_minute(monkeypatch, handling, seconds):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", handling)
    waiter, sleeper = job(2)
    sleeper.new_group()
    waiter.new_group(timeout_ms=1).collective(done=False)
    time.sleep(0.002)
    found, at = outcome(in_item(waiter), (sleeper, "sleep", Activity()))
    assert (found.kind, found.suspects, at) == ("stall", (1,), seconds)
    assert ("the script set itself" in found.summary) == (handling == "1")
