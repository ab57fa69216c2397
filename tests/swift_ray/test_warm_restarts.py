"""Ranks that start as forks of a process with their libraries imported, and the standby ranks that replace them."""

import os
import signal

import psutil
import pytest
from commands import swift
from runs import flags_for, losses

from swift.ray import RayHelper, WorkerError
from swift.system import processes

pytestmark = pytest.mark.slow

LIBRARY = """
import os
IMPORTED_BY, THREADS = os.getpid(), os.environ["OMP_NUM_THREADS"]
os.environ["SET_AT_IMPORT"] = "kept"
"""


@RayHelper.worker(group="default")
class Worker:
    @RayHelper.function(group="default")
    def look(self):
        import torch.distributed as dist
        import warm_library

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        dist.barrier()
        assert os.environ["OMP_NUM_THREADS"] == warm_library.THREADS
        assert os.environ["SET_AT_IMPORT"] == "kept"
        return os.getpid(), warm_library.IMPORTED_BY


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(*preload):
        RayHelper.initialize(nproc_per_node=2, private=True, use_cpu=True, preload=preload)

    (tmp_path / "warm_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    yield start
    started = set(psutil.Process().children(recursive=True)) - before
    RayHelper.teardown()
    assert not list(filter(processes.alive, started))


def restarted(worker, victim):
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(WorkerError, match=r"Rank 1 died.*SIGKILL"):
        worker.look()
    assert RayHelper.regroup() == 2
    return Worker()


def test_ranks_and_their_replacements_are_forks_of_one_import_even_if_the_standby_or_the_server_dies(start):
    start("torch", "warm_library")
    (first, server), (second, same) = (worker := Worker()).look()
    assert server == same not in (first, second)

    worker = restarted(worker, second)
    working = psutil.Process(server).children()
    (first, same), (second, _) = worker.look()
    assert same == server

    def standby():
        """Ray renames a worker once it has registered. It would wait a minute for one that died before that."""
        forks = [child for child in psutil.Process(server).children() if child not in working]
        return [fork for fork in forks if fork.cmdline()[0].startswith(("ray::RankActor", "ray::Monitor"))]

    while len(standby()) < 3:
        worker.look()
    processes.kill([*standby(), psutil.Process(server)])
    worker.look()
    (first, new_server), (second, same) = restarted(worker, second).look()
    assert new_server == same not in (first, second, server)


@pytest.mark.full
@pytest.mark.parametrize("position", [0, 1])
def test_a_library_that_cannot_be_preloaded_is_named_and_those_before_it_still_are(start, caplog, position):
    start(*["warm_library"] * position, "a_missing_library")
    assert [rank != importer for rank, importer in Worker().look()] == [bool(position)] * 2
    assert "a_missing_library raised ModuleNotFoundError" in caplog.text


@pytest.mark.gpu
def test_all_that_training_preloads_leaves_the_gpu_to_the_forks(tiny_model, uneven_chats, tmp_path):
    flags = flags_for(tiny_model, uneven_chats, 2, use_cpu=False, use_ray=True, nproc_per_node=1, deepspeed="zero3")
    assert "Restarts will be slower" not in swift("sft", *flags, cwd=tmp_path).err
    assert len(losses(tmp_path / "run")) == 2
