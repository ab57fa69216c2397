import compileall
import gc
import os
import socket
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_OFFLINE", "1")
# Tiny models gain nothing from threads, and OpenMP's spin-waiting would starve the other pytest worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("NPROC_PER_NODE", "RAY_ADDRESS"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These import torch only inside their fixtures, so that pytest-xdist's main process starts at once.
pytest_plugins = ["data_fixtures", "training_fixtures", "vision_fixtures", "inference_fixtures", "two_ranks"]

ROOT = Path(__file__).parents[1]
# Workers take one file at a time. The longest go first, so that both workers finish together.
LONGEST_FIRST = ("tests/swift_ray/", "tests/pipelines/", "tests/serve/", "tests/llm/train/")


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package again."""
    compileall.compile_dir(ROOT / "swift", quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' million objects live for the whole run, so the garbage collector need never visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    from two_ranks import uses_them

    def order(item):
        if uses_them(item.nodeid):
            return 0, bool(item.get_closest_marker("ends_ranks"))
        return 1, [not item.nodeid.startswith(folder) for folder in LONGEST_FIRST]

    items.sort(key=order)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Gives a worker one file at a time, or all the tests that share two ranks."""
    from two_ranks import CLASS_NAME, uses_them
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return CLASS_NAME if uses_them(nodeid) else super()._split_scope(nodeid)

    return Scheduling(config, log)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slow") and [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("This test starts Ray. Run it through `make test` or scripts/loopback-only.", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["SWIFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-qwen3"))


@pytest.fixture(scope="session")
def uneven_chats(tmp_path_factory):
    from tiny import write_uneven_chats

    return write_uneven_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows=13)
