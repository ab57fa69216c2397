from contextlib import ExitStack

import pytest


@pytest.fixture(scope="session")
def one_process(tiny_model, uneven_chats, tmp_path_factory):
    from jobs import Jobs

    return Jobs(tiny_model, uneven_chats, tmp_path_factory)


@pytest.fixture(scope="session")
def trainer_runs(tiny_model, uneven_chats, tmp_path_factory):
    """For each tuner, the model that transformers' Trainer trains and the lines that it logs."""
    from jobs import LEARNING_RATE, ROWS_PER_STEP, STEPS
    from oracle import train_text_model

    options = {"rows_per_step": ROWS_PER_STEP, "steps": STEPS, "learning_rate": LEARNING_RATE}
    scratch = tmp_path_factory.mktemp("trainer")
    return {
        tuner: train_text_model(tiny_model, uneven_chats, scratch, lora=tuner == "lora", **options)
        for tuner in ("lora", "full")
    }


@pytest.fixture(scope="session")
def reference_runs(one_process):
    return {tuner: one_process.run(tuner_type=tuner, save_steps=2) for tuner in ("lora", "full")}


@pytest.fixture(scope="session")
def pooling(tmp_path_factory):
    from tiny_pooling import PoolingFiles

    return PoolingFiles(tmp_path_factory.mktemp("pooling"))


@pytest.fixture
def forbid_recompiling():
    """Once this is called, a new graph is an error. `monkeypatch` would delete torch's setting when it undoes it."""
    from torch._dynamo import config

    with ExitStack() as stack:
        yield lambda: stack.enter_context(config.patch(error_on_recompile=True))
