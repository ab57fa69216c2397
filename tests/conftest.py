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
pytest_plugins = ["data_fixtures", "training_fixtures", "vision_fixtures", "inference_fixtures"]

ROOT = Path(__file__).parents[1]
# Workers take one file at a time. The longest go first, so that both workers finish together.
LONGEST_FIRST = ("tests/swift_ray/", "tests/llm/parallel/", "tests/pipelines/", "tests/serve/", "tests/llm/train/")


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
    items.sort(key=lambda item: [not item.nodeid.startswith(folder) for folder in LONGEST_FIRST])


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
