import pytest
from answers import FakeVllm
from jobs import Jobs


@pytest.fixture
def fake(tmp_path):
    yield (server := FakeVllm(tmp_path / "fake"))
    server.assert_all_ended()


@pytest.fixture(scope="session")
def train(tiny_model, uneven_chats, tmp_path_factory):
    """Returns a checkpoint that answers differently from its base."""
    jobs = Jobs(tiny_model, uneven_chats, tmp_path_factory)
    return lambda **flags: jobs.run(**{"learning_rate": 0.01, "max_steps": 2} | flags).checkpoint


@pytest.fixture(scope="session")
def adapter(train):
    return train(system="Be brief.", lora_rank=12)
