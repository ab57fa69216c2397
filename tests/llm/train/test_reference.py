"""The reference model costs no second model, and its log-probabilities are kept with the run."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import ZERO3, assert_same_weights
from peft import PeftModel
from preferences import run_ours, trained_by_trl, write_preferences
from tiny import save_tiny_model, tiny_causal_lm
from toy_models import toy_tokenizer
from transformers import AutoModelForCausalLM

from swift.config.errors import UsageError
from swift.llm.checkpoint.reference_table import ReferenceTable

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[2] / "fixtures/reference-v1"


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_preferences(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture(scope="session")
def tuned(tiny_model, reference_runs, tmp_path_factory):
    """An adapter, and the model that it makes."""
    adapter = reference_runs["lora"].checkpoint
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), adapter).merge_and_unload()
    return adapter, save_tiny_model(tmp_path_factory.mktemp("merged"), merged)


def assert_equals_trl(run, *oracle, reference):
    lines = trained_by_trl(*oracle, "dpo", {}, reference)
    assert run.column("loss") == pytest.approx([line["loss"] for line in lines], abs=1e-4)


@pytest.mark.parametrize(("tuner", "flag"), [("lora", "ref_adapters"), ("lora", "ref_model"), ("full", "ref_model")])
def test_another_reference_equals_trl(one_process, tiny_model, pairs, tuned, tuner, flag):
    run = run_ours(one_process, pairs, tuner, rlhf_type="dpo", **{flag: tuned[flag == "ref_model"]})
    assert_equals_trl(run, tiny_model, pairs, tuner, reference=tuned[1])


@pytest.mark.parametrize(
    "flags", [{"init_weights": "pissa"}, {"modules_to_save": "norm"}, {"quant_bits": 4}, {"use_dora": True}], ids=str
)
def test_the_reference_is_the_model_that_training_starts_from_and_stays_so(one_process, pairs, flags):
    run = run_ours(one_process, pairs, "lora", rlhf_type="dpo", **flags)
    assert run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    # Steps 1, 3 and 5 take the same rows.
    references = [
        logp - reward / 0.1 for logp, reward in zip(*map(run.column, ("logps/chosen", "rewards/chosen")), strict=True)
    ]
    assert references[::2] == pytest.approx(references[:1] * 3, abs=1e-3)
    assert run.column("loss")[-1] < 0.69


def test_an_adapter_is_its_own_reference_only_when_that_is_asked_for(one_process, pairs, tuned, caplog):
    both = run_ours(one_process, pairs, "lora", rlhf_type="dpo", adapters=tuned[0], ref_adapters=tuned[0], max_steps=1)
    assert "add --ref_adapters" not in caplog.text
    alone = run_ours(one_process, pairs, "lora", rlhf_type="dpo", adapters=tuned[0], max_steps=1)
    assert "add --ref_adapters" in caplog.text
    assert both.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6) != alone.column("loss")[0]


def test_starting_from_a_checkpoint_warns_that_it_is_not_the_reference(one_process, pairs, tuned, caplog):
    flags = {"resume_from_checkpoint": tuned[0], "resume_only_model": True, "ignore_data_skip": True}
    run_ours(one_process, pairs, "lora", rlhf_type="dpo", max_steps=1, **flags)
    assert f"add --ref_adapters {tuned[0]}" in caplog.text


def test_attention_dropout_is_turned_off_too(one_process, tiny_model, pairs, tmp_path):
    model = save_tiny_model(tmp_path / "model", AutoModelForCausalLM.from_pretrained(tiny_model, attention_dropout=0.5))
    run = run_ours(one_process, pairs, "full", rlhf_type="dpo", model=model, max_steps=1)
    assert run.column("loss") == pytest.approx([math.log(2)], abs=1e-5)


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_a_resume_reuses_the_log_probabilities_and_is_exact(one_process, pairs, kind, capfd):
    flags = {"rlhf_type": kind, "val_dataset": pairs, "train_dataloader_shuffle": True, "dataset_shuffle": True}
    whole = run_ours(one_process, pairs, "full", save_steps=1, **flags)
    assert "computed once" in capfd.readouterr().out
    resumed = run_ours(one_process, pairs, "full", resume_from_checkpoint=whole.folder / "checkpoint-1", **flags)
    assert "computed once" not in capfd.readouterr().out
    assert resumed.column("loss") == whole.column("loss")
    assert_same_weights(resumed, whole, tolerance=0)


def test_a_run_that_is_extended_scores_its_new_rows_with_the_first_weights(one_process, pairs):
    flags = {"rlhf_type": "dpo", "lr_scheduler_type": "constant"}
    short, whole = (run_ours(one_process, pairs, "full", max_steps=steps, **flags) for steps in (1, 3))
    assert (
        sum(np.isnan(values).any(1).sum() for values in np.load(short.folder / "reference.npz").values() if values.ndim)
        == 6
    )
    extended = run_ours(one_process, pairs, "full", max_steps=3, resume_from_checkpoint=short.checkpoint, **flags)
    assert extended.column("loss") == pytest.approx(whole.column("loss"), abs=1e-5)


def test_a_reference_with_another_tokenizer_is_refused(one_process, pairs, tmp_path):
    tiny_causal_lm().save_pretrained(tmp_path)
    (tokenizer := toy_tokenizer("chatml")).save_pretrained(tmp_path)
    (tokenizer := type(tokenizer).from_pretrained(tmp_path)).add_tokens("hello")
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="another tokenizer"):
        run_ours(one_process, pairs, "full", rlhf_type="dpo", ref_model=tmp_path)


def test_format_1_is_read_by_its_own_reference_alone_and_damage_is_survived(tmp_path, caplog):
    def read(folder, digest):
        (table := ReferenceTable(digest)).read(folder, [SimpleNamespace(fingerprint="rows", path=folder)])
        return {key: values[0].tolist() for key, values in table.by_fingerprint.items()}

    assert (read(FIXTURE, "weights"), read(FIXTURE, "others")) == ({"rows": [-1.5, -2.25]}, {})
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "reference.npz").write_bytes((FIXTURE / "reference.npz").read_bytes()[:-40])
    assert read(tmp_path, "weights") == {}
    assert "is damaged" in caplog.text


class TestTwoRanks:
    def test_a_reference_that_is_loaded_first_goes_through_zero3(self, two_ranks, tiny_model, pairs, tuned):
        run = run_ours(two_ranks(), pairs, "full", rlhf_type="dpo", ref_model=tuned[1], deepspeed=ZERO3)
        assert_equals_trl(run, tiny_model, pairs, "full", reference=tuned[1])
