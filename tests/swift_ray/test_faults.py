"""Each fault ends its group, so each case builds new ranks, on one shared cluster."""

import ctypes
import json
import os
import signal
import sys
import threading
import time

import psutil
import pytest

import swift.ray
from swift.config.errors import UsageError
from swift.ray import LockstepError, RayHelper, WorkerError

pytestmark = pytest.mark.slow
full = pytest.mark.full
STALL = 8


@RayHelper.worker(group="default")
class Worker:
    def __init__(self):
        self.join()

    @RayHelper.function("default")
    def join(self):
        import torch
        import torch.distributed as dist

        dist.init_process_group()
        self.torch, self.dist, self.rank = torch, dist, dist.get_rank()

    @RayHelper.function("default")
    def pid(self):
        return os.getpid()

    @RayHelper.function("default")
    def step(self, misstep):
        """Rank 1 takes the misstep, and the others reduce."""
        swift.ray.note("batch 7")
        time.sleep(0.5)  # Long enough for the probe to see the rank in this step.
        return self.inner(misstep) if self.rank == 1 else self.dist.all_reduce(self.torch.ones(4))

    @RayHelper.function("default")
    def inner(self, misstep):
        misstep(self)

    @RayHelper.function("default")
    def only_on_rank_one(self, action):
        if self.rank == 1:
            action(self)

    @RayHelper.function("default", execute="first")
    def alone(self):
        self.dist.barrier()


@pytest.fixture(scope="module")
def cluster():
    RayHelper.initialize(nproc_per_node=3, private=True, use_cpu=True, stall_timeout=STALL)
    yield []  # Tests put workers here that they have built for later ones.
    RayHelper.teardown()


@pytest.fixture
def fail(cluster, tmp_path):
    """Runs a call that must fail in time and end its ranks. Returns the error and failure.json."""

    def run(call, error, within):
        RayHelper.attach(tmp_path)
        worker = cluster.pop() if cluster else Worker()
        pids = worker.pid()
        # A stall leaves the cores idle for seconds, which is when the next tests' ranks start.
        building = [RayHelper.submit(Worker) for _ in range(2 - len(cluster))] if within > STALL else []
        start = time.monotonic()
        with pytest.raises(error) as caught:
            call(worker)
        assert time.monotonic() - start < within + 0.5
        assert not psutil.wait_procs([p for p in psutil.process_iter() if p.pid in pids], timeout=5)[1]
        with pytest.raises(error):
            worker.pid()
        cluster.extend(future.result() for future in building)
        return caught.value, json.loads((tmp_path / "failure.json").read_text())

    return run


@pytest.mark.parametrize(
    "misstep",
    [
        pytest.param(lambda _: time.sleep(600), id="asleep"),
        pytest.param(lambda _: ctypes.PyDLL(None).sleep(600), id="holding-the-gil", marks=full),
        pytest.param(lambda _: os.kill(os.getpid(), signal.SIGSTOP), id="stopped", marks=full),
    ],
)
def test_a_stall_is_warned_of_and_then_ended(fail, caplog, misstep):
    _, failure = fail(lambda worker: worker.step(misstep), LockstepError, within=STALL + 10)
    assert (failure["kind"], failure["suspects"]) == ("stall", [1])
    assert failure["ranks"][1]["stack"][0].startswith("test_faults.py:")
    assert "Nothing has moved" in caplog.text


def explode(_):
    raise ValueError("bad row")


def explode_and_leave(worker):
    try:
        explode(worker)
    finally:
        worker.dist.destroy_process_group()
        time.sleep(1)


def explode_and_block(worker):
    try:
        explode(worker)
    finally:
        worker.dist.barrier()


@pytest.mark.parametrize(
    "misstep", [explode, pytest.param(explode_and_leave, marks=full), pytest.param(explode_and_block, marks=full)]
)
def test_an_exception_names_its_rank_and_shows_its_traceback(fail, misstep):
    error, failure = fail(lambda worker: worker.step(misstep), WorkerError, within=5)
    assert (error.rank, error.exit_code, failure["kind"], failure["suspects"]) == (1, 1, "rank_error", [1])
    assert 'raise ValueError("bad row")' in str(error)
    assert "step > inner" in failure["summary"]
    assert "batch 7" in str(error)


def test_our_own_error_keeps_its_exit_code_and_has_no_traceback(fail):
    def refuse(_):
        raise UsageError("no module matches")

    error, _ = fail(lambda worker: worker.step(refuse), WorkerError, within=5)
    assert (error.exit_code, str(error)) == (2, "no module matches (on rank 1)")


@pytest.mark.parametrize(
    ("misstep", "kind", "words"),
    [
        pytest.param(lambda _: os.kill(os.getpid(), signal.SIGKILL), "rank_died", "SIGKILL", id="killed"),
        pytest.param(lambda _: ctypes.string_at(0), "rank_died", "SIGSEGV", id="crashed", marks=full),
        pytest.param(lambda _: sys.exit(4), "rank_error", "SystemExit: 4", id="exited", marks=full),
    ],
)
def test_a_death_is_not_blamed_on_its_victims(fail, misstep, kind, words):
    error, failure = fail(lambda worker: worker.step(misstep), WorkerError, within=5)
    assert (error.rank, failure["kind"], failure["suspects"]) == (1, kind, [1])
    assert words in failure["summary"]
    assert failure["ranks"][1]["stack"][0].startswith("test_faults.py:")


@full
def test_a_stuck_side_thread_is_shown_with_its_note(fail):
    def load():
        swift.ray.note("reading rows.jsonl:3")
        time.sleep(600)

    def wait_for_loader(_):
        (loader := threading.Thread(target=load, name="loader")).start()
        loader.join()

    error, failure = fail(lambda worker: worker.step(wait_for_loader), LockstepError, within=STALL + 10)
    assert (failure["suspects"], failure["ranks"][1]["note"]) == ([1], "batch 7, reading rows.jsonl:3")
    assert f"thread loader [reading rows.jsonl:3]: test_faults.py:{load.__code__.co_firstlineno + 2}" in str(error)


def test_a_rank_that_leaves_the_others_waiting_is_absent(fail):
    error, failure = fail(lambda worker: worker.step(lambda _: None), LockstepError, within=5)
    assert (error.exit_code, failure["kind"], failure["suspects"]) == (3, "absent_rank", [1])
    waiting = failure["ranks"][0]
    assert (waiting["step"], waiting["collective"]["op"]) == ("step", "all_reduce")
    assert waiting["stack"][0].startswith("test_faults.py:")
    assert failure["ranks"][1]["collective"] is None


@pytest.mark.parametrize(
    "action",
    [
        pytest.param(lambda w: setattr(w, "work", w.dist.barrier(async_op=True)), id="returns-at-once"),
        pytest.param(lambda w: w.dist.recv(w.torch.ones(1), 0), id="receive", marks=full),
        pytest.param(lambda w: w.dist.irecv(w.torch.ones(1), 0).wait(), id="handle", marks=full),
        pytest.param(lambda w: w.dist.new_group([0, 1]), id="new-group", marks=full),
    ],
)
def test_what_one_rank_issues_alone_fails_that_very_step(fail, action):
    _, failure = fail(lambda worker: worker.only_on_rank_one(action), LockstepError, within=6)
    assert (failure["kind"], failure["suspects"]) == ("absent_rank", [1])


@full
def test_gathering_a_zero3_parameter_on_one_rank_is_refused(cluster):
    class Sharded(Worker):
        @RayHelper.function("default")
        def shard(self):
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            deepspeed.init_distributed("gloo")
            zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
            config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
            with deepspeed.zero.Init(config_dict_or_path=config, dtype=self.torch.float32):
                self.layer = self.torch.nn.Linear(8, 8)
            self.gathered = deepspeed.zero.GatheredParameters

    def gather(worker):
        with worker.gathered([worker.layer.weight]):
            pass

    worker = Sharded()
    worker.shard()
    start = time.monotonic()
    with pytest.raises(LockstepError, match="all_gather") as caught:
        worker.only_on_rank_one(gather)
    assert time.monotonic() - start < 10
    assert caught.value.diagnosis.suspects == (1,)


def test_a_collective_inside_execute_first_is_refused(fail):
    error, failure = fail(lambda worker: worker.alone(), LockstepError, within=5)
    assert failure["suspects"] == [0]
    assert "execute='first'" in str(error)


@pytest.mark.parametrize(
    "misstep",
    [
        pytest.param(lambda w: w.dist.all_reduce(w.torch.ones(400)), id="larger"),
        pytest.param(lambda w: w.dist.all_reduce(w.torch.ones(2)), id="smaller", marks=full),
        pytest.param(lambda w: w.dist.all_reduce(w.torch.ones(4).int()), id="dtype", marks=full),
        pytest.param(lambda w: w.dist.barrier(), id="operation", marks=full),
    ],
)
def test_a_mismatch_blames_the_minority(fail, misstep):
    error, failure = fail(lambda worker: worker.step(misstep), LockstepError, within=5)
    assert (failure["kind"], failure["suspects"]) == ("mismatch", [1])
    assert "all_reduce(float32[4])" in str(error)


def test_the_driver_can_report_a_difference_that_it_found(fail):
    error, failure = fail(lambda _: swift.ray.out_of_step("Models differ.", [2], ["a.bias"]), LockstepError, within=5)
    assert (error.exit_code, failure["kind"], failure["suspects"], len(failure["ranks"])) == (3, "mismatch", [2], 3)
    assert "a.bias" in str(error)
