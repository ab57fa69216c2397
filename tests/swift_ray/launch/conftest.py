import pytest
from network import machines
from runs import flags_for

from swift import sft_main

STEPS = 40


@pytest.fixture
def pair():
    with machines(2) as made:
        yield made


@pytest.fixture(scope="session")
def job(tiny_model, uneven_chats):
    """Flags for four rows a step on four ranks."""
    return lambda **more: flags_for(tiny_model, uneven_chats, STEPS, **{"rows_a_rank": 1, "lora_dropout": 0} | more)


@pytest.fixture(scope="session")
def one_process_run(job, tmp_path_factory):
    sft_main(job(rows_a_rank=4, output_dir=(folder := tmp_path_factory.mktemp("alone"))))
    return folder
