"""Runs whose steps are not finite. A row with a Z has no finite loss, and a step takes one row."""

import math

import pytest
from jobs import Jobs
from tiny import save_tiny_model, tiny_causal_lm, write_rows
from toy_models import chat, toy_tokenizer

from swift.cli.main import main
from swift.llm.train.loop import DivergedError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def poisoned_model(tmp_path_factory):
    model = tiny_causal_lm(tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[toy_tokenizer("chatml").convert_tokens_to_ids("Z")] = math.inf
    return save_tiny_model(tmp_path_factory.mktemp("poisoned"), model)


@pytest.fixture
def train(poisoned_model, tmp_path, tmp_path_factory):
    def run(rows, **flags):
        data = write_rows(tmp_path / "rows.jsonl", [chat(letter, "b") for letter in rows])
        usual = {"gradient_accumulation_steps": 1, "max_steps": len(rows), "save_steps": 1, "save_total_limit": 1}
        usual |= {"output_dir": tmp_path / "out", "resume_from_checkpoint": "latest"}
        return Jobs(poisoned_model, data, tmp_path_factory).run(**usual | flags)

    return run


def saved(tmp_path):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in tmp_path.glob("out/**/checkpoint-*"))


def test_a_job_with_no_finite_step_exits_1_each_time_and_saves_nothing(poisoned_model, tmp_path, capfd):
    data = write_rows(tmp_path / "rows.jsonl", [chat("Z", "b")])
    words = f"sft --model {poisoned_model} --dataset {data} --output_dir {tmp_path}/out --max_steps 1 --use_cpu"
    for _ in range(2):
        assert main([*words.split(), "--resume_from_checkpoint", "latest", "--report_to", "none"]) == 1
        assert "nothing was learned" in capfd.readouterr().err
    assert saved(tmp_path) == []


def test_more_steps_of_which_none_is_finite_fail_each_time(train, tmp_path):
    train("aaZZ", max_steps=2)
    for _ in range(2):
        with pytest.raises(DivergedError, match=r"No step after step 2 .* nothing was learned.*checkpoint-2"):
            train("aaZZ")
    assert saved(tmp_path) == [2]


@pytest.mark.full
def test_an_interrupted_run_ends_as_an_uninterrupted_one_does(train, tmp_path):
    whole = train("aaZ", save_total_limit=0)
    assert train("aaZ", resume_from_checkpoint=whole.folder / "checkpoint-2").result["global_step"] == 3


def test_a_first_step_that_is_skipped_and_float16_overflows_are_no_failure(train, tmp_path):
    run = train("Zaa", torch_dtype="float16")
    assert [norm is None for norm in run.column("grad_norm")] == [True, False, False]
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize("add_version", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_last_checkpoint_before_divergence_is_spared_and_named_across_a_resume(train, tmp_path, add_version):
    for _ in range(2):
        with pytest.raises(DivergedError, match=r"before non-finite steps began is \S+/checkpoint-2\."):
            train("aaZZZZ", add_version=add_version)
        assert saved(tmp_path) == [2, 4]


def test_it_stays_spared_when_a_resumed_run_saves_again(train, tmp_path, capfd):
    train("aaZaZZ", max_steps=3)
    assert saved(tmp_path) == [2, 3]
    capfd.readouterr()
    train("aaZaZZ")
    assert saved(tmp_path) == [2, 4, 6]
    assert f"{tmp_path}/out/checkpoint-2" in capfd.readouterr().out


@pytest.mark.full
def test_a_run_that_recovers_keeps_to_the_limit(train, tmp_path):
    train("aZaaaaZ")
    assert saved(tmp_path) == [6, 7]
