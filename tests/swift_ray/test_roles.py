"""Several roles on one cluster: their steps overlap, and a fault or a restart of one leaves the others alone."""

import json
import os
import signal
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import psutil
import pytest

import swift.ray
from swift.cli import status
from swift.config.errors import SwiftError, UsageError
from swift.config.launch import LaunchFlags
from swift.pipelines.launch import launch
from swift.pipelines.launch_role import LaunchRole
from swift.ray import LockstepError, RayHelper, Restarts, WorkerError
from swift.system import processes

STALL = 4
slow = pytest.mark.slow


def worker_class(role):
    @RayHelper.worker(role)
    class Worker:
        def __init__(self, prepare=None):
            self.calls = []
            if prepare:
                self.run(prepare)

        @RayHelper.function(role, collect="first")
        def run(self, function):
            return function(self)

    return Worker


Trainer, Rollout = worker_class("default"), worker_class("rollout")


def until_exists(path, announce=None):
    """Returns a step that reports progress until the file exists."""

    def step(_):
        if announce:
            announce.touch()
        while not path.exists():
            swift.ray.progress()
            time.sleep(0.02)
        return "released"

    return step


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pid(_):
    return os.getpid()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One rank per role, on one device group. Each constructor returns only once the other has begun."""
    folder = tmp_path_factory.mktemp("roles")
    with launch(LaunchFlags(use_cpu=True, stall_timeout=STALL), roles=("rollout",)) as ranks:
        assert (ranks.count, ranks.on_ray) == (1, True)
        RayHelper.attach(folder)
        trainer = RayHelper.submit(Trainer, until_exists(folder / "rollout", announce=folder / "trainer"))
        rollout = RayHelper.submit(Rollout, until_exists(folder / "trainer", announce=folder / "rollout"))
        yield {"folder": folder, "trainer": trainer.result(120), "rollout": rollout.result(120)}


def test_a_local_instance_gives_finished_futures():
    trainer = Trainer()
    assert RayHelper.submit(trainer.run, function=pid).result(0) == os.getpid()
    assert isinstance(RayHelper.submit(trainer.run, lambda _: 1 / 0).exception(0), ZeroDivisionError)


def test_a_role_that_no_device_group_lists_is_refused_up_front():
    with pytest.raises(UsageError, match="no group lists 'rollout'"):
        RayHelper.initialize({"a": {"device": "CPU", "ranks": 1, "workers": "default"}}, roles=("default", "rollout"))


def test_extra_roles_are_refused_under_torchrun():
    with pytest.raises(UsageError, match=r"'rollout'.*torchrun"):
        launch(LaunchFlags(), LaunchRole(leader=object()), roles=("rollout",)).__enter__()


@slow
def test_steps_of_one_instance_take_turns_in_order(job, tmp_path):
    trainer = job["trainer"]
    first = RayHelper.submit(trainer.run, until_exists(tmp_path / "go"))
    later = [RayHelper.submit(trainer.run, lambda self, n=n: self.calls.append(n)) for n in range(5)]
    assert later[2].cancel()
    assert job["rollout"].run(pid)
    assert not first.done()
    (tmp_path / "go").touch()
    assert trainer.run(lambda self: self.calls) == [0, 1, 3, 4]


@slow
def test_a_slow_message_handler_delays_no_other_role(job):
    in_handler, received = threading.Event(), threading.Event()

    def on_message(_, message):
        if message == "from the trainer":
            in_handler.set()
            assert received.wait(20)
        else:
            received.set()

    RayHelper.attach(job["folder"], on_message)
    blocked = RayHelper.submit(job["trainer"].run, lambda _: swift.ray.send("from the trainer"))
    assert in_handler.wait(20)
    job["rollout"].run(lambda _: swift.ray.send("from the rollout"))
    blocked.result(20)


@slow
def test_a_message_handler_cannot_submit_a_step(job):
    refused = []

    def on_message(_, message):
        with pytest.raises(SwiftError, match="as from on_message"):
            RayHelper.submit(job["trainer"].run, pid).result(10)
        refused.append(message)

    RayHelper.attach(job["folder"], on_message)
    job["trainer"].run(lambda _: swift.ray.send("sent"))
    assert set(refused) == {"sent"}


@slow
def test_roles_have_their_own_logs_and_status(job):
    folder = job["folder"]
    pids = {"default": job["trainer"].run(pid), "rollout": job["rollout"].run(pid)}
    job["trainer"].run(lambda _: print("training"))
    job["rollout"].run(lambda _: print("generating"))
    assert (folder / "logs/rank-0.log").read_text().endswith("training\n")
    assert (folder / "logs/rollout-rank-0.log").read_text().endswith("generating\n")
    eventually(lambda: len(status.find(str(folder))["roles"]) == 2)
    found = status.find(str(folder))
    assert {name: role["ranks"][0]["pid"] for name, role in found["roles"].items()} == pids
    assert found["ranks"][0]["pid"] == pids["default"]
    assert "Role rollout is running." in status.render(found)


@slow
def test_a_stalled_role_is_named_and_restarted_while_another_is_in_mid_step(job, tmp_path):
    folder = job["folder"]
    training = RayHelper.submit(job["trainer"].run, until_exists(tmp_path / "go"))
    error = RayHelper.submit(job["rollout"].run, lambda _: time.sleep(600)).exception(STALL + 10)
    assert isinstance(error, LockstepError)
    assert error.role == json.loads((folder / "failure.json").read_text())["role"] == "rollout"
    assert str(error).startswith("stall in role 'rollout': ")
    found = status.find(str(folder))
    assert (found["state"], found["roles"]["rollout"]["state"]) == ("running", "failed")

    assert Restarts(folder, limit=1).recover(error) == 1
    job["rollout"] = Rollout(lambda _: print("restarted"))
    assert (folder / "logs/rollout-rank-0.log").read_text().endswith("restarted\n")
    assert [path.name for path in folder.rglob("failure*.json")] == ["failure-1.json"]
    assert not training.done()
    (tmp_path / "go").touch()
    assert training.result(20) == "released"


@slow
def test_a_second_instance_of_a_role_has_its_own_log_and_its_own_fault(job):
    with pytest.raises(WorkerError, match="rank_error in role 'default'") as caught:
        Trainer(lambda _: 1 / 0)
    assert caught.value.role == "default"
    assert "ZeroDivisionError" in Path(job["folder"], "logs/instance-2-rank-0.log").read_text()
    assert job["trainer"].run(pid)


@slow
def test_ctrl_c_ends_every_role_and_fails_pending_futures(job, tmp_path):
    """This test is the last, since it ends the shared ranks."""
    workers = {name: job[name] for name in ("trainer", "rollout")}
    ranks = [psutil.Process(worker.run(pid)) for worker in workers.values()]
    futures = [
        RayHelper.submit(worker.run, until_exists(tmp_path / "never", announce=tmp_path / name))
        for name, worker in workers.items()
        for _ in range(2)
    ]
    eventually(lambda: all((tmp_path / name).exists() for name in workers))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        futures[0].result()
    signal.signal(signal.SIGINT, handler)
    assert not wait(futures, timeout=5).not_done
    assert {type(future.exception()) for future in futures} == {SwiftError}
    assert not any(map(processes.alive, ranks))
    assert status.find(str(job["folder"]))["state"] == "stopped"
