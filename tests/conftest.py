import os
import socket

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_OFFLINE", "1")
for name in ("NPROC_PER_NODE", "RAY_ADDRESS"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["data_fixtures", "training_fixtures", "vision_fixtures", "inference_fixtures"]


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
