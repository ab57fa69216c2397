import pytest


@pytest.fixture
def fake(tmp_path):
    from answers import FakeVllm

    yield (server := FakeVllm(tmp_path / "fake"))
    server.assert_all_ended()


@pytest.fixture(scope="session")
def train(one_process):
    """Returns a checkpoint that answers differently from its base."""
    return lambda **flags: one_process.run(**{"learning_rate": 0.01, "max_steps": 2} | flags).checkpoint


@pytest.fixture(scope="session")
def adapter(train):
    return train(system="Be brief.", lora_rank=12)
