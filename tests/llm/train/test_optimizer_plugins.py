"""A plug-in's optimizer steps as under transformers' Trainer, on every engine, and resumes exactly."""

from pathlib import Path

import pytest
import torch
from jobs import ENGINES, LEARNING_RATE, ROWS_PER_STEP, STEPS, assert_same_curves, assert_same_weights, cells
from oracle import labelled_rows, train_with_trainer
from toy_models import toy_tokenizer
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq

from swift.config.errors import SwiftError, UsageError
from swift.llm.checkpoint.optimizer_state import load_state
from swift.llm.parallel.engines.base import Shard

TESTS = Path(__file__).parents[2]
PLUGIN = {"external_plugins": TESTS / "support" / "training_plugin.py", "tuner_type": "full"}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lion(one_process):
    return one_process.run(**PLUGIN, optimizer="lion", save_steps=2)


def test_it_steps_as_under_trainer(lion, tiny_model, uneven_chats, tmp_path):
    from training_plugin import by_shape

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), toy_tokenizer("chatml")
    rows, collator = labelled_rows(tokenizer, uneven_chats), DataCollatorForSeq2Seq(tokenizer)
    options = {"rows_per_step": ROWS_PER_STEP, "steps": STEPS, "learning_rate": LEARNING_RATE}
    lines = train_with_trainer(model, rows, collator, tmp_path, **options, optimizer=by_shape(model, LEARNING_RATE))
    assert_same_curves(lion, lines)


@pytest.mark.parametrize("name", [pytest.param("decaying", marks=pytest.mark.full), "adafactor"])
def test_state_of_any_shape_resumes_exactly(one_process, name):
    whole = one_process.run(**PLUGIN, optimizer=name, save_steps=3)
    resumed = one_process.run(**PLUGIN, optimizer=name, resume_from_checkpoint=whole.folder / "checkpoint-3")
    assert_same_weights(resumed, whole, tolerance=0)


def test_extra_state_of_format_1_loads():
    weight = torch.zeros(2, 3)
    optimizer = torch.optim.SGD([{"params": [weight], "share_of_rate": 1.0}])
    load_state(optimizer, [Shard("w", 0, 6, weight, 0)], TESTS / "fixtures" / "optimizer-extra-v1")
    assert optimizer.state[weight]["count"] == 3
    assert optimizer.state[weight]["rows"].tolist() == [1.0, 2.0]
    assert optimizer.param_groups[0]["steps"] == 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("loin", "Did you mean lion"),
        ("partial", r"training_plugin.py:\d+\) leaves out \d+ trainable"),
        ("pair", "returned tuple"),
        ("scheduled", r"create_scheduler \(.*training_plugin.py:\d+\) would never be called"),
    ],
)
def test_a_faulty_one_is_named(one_process, name, cause):
    with pytest.raises(SwiftError, match=cause):
        one_process.run(**PLUGIN, optimizer=name)


def test_another_optimizer_does_not_take_over_the_state(one_process, lion):
    with pytest.raises(UsageError, match="trained with --optimizer lion"):
        one_process.run(**PLUGIN, resume_from_checkpoint=lion.folder / "checkpoint-2")


class TestTwoRanks:
    @pytest.mark.parametrize("engine", cells(["ddp", "zero1", "zero2", "zero3", "fsdp"], quick=[("zero3",)]))
    def test_every_engine_goes_on_from_one_process(self, two_ranks, lion, engine):
        flags = PLUGIN | ENGINES[engine] | {"optimizer": "lion", "save_steps": 2}
        run = two_ranks().run(**flags, resume_from_checkpoint=lion.folder / "checkpoint-2")
        assert_same_weights(run, lion)

    @pytest.mark.full
    @pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp"])
    def test_one_process_goes_on_from_shards(self, two_ranks, one_process, lion, engine):
        run = two_ranks().run(**PLUGIN, **ENGINES[engine], optimizer="lion", save_steps=2)
        resumed = one_process.run(**PLUGIN, optimizer="lion", resume_from_checkpoint=run.folder / "checkpoint-2")
        assert_same_weights(resumed, lion)


@pytest.mark.full
@pytest.mark.parametrize(("name", "engine"), [("adafactor", "fsdp"), ("decaying", "zero3")])
def test_an_update_that_shards_would_change_is_refused(one_process, tiny_model, name, engine):
    with pytest.raises(SwiftError) as refusal:
        one_process.run(**PLUGIN, **ENGINES[engine], optimizer=name)
    # The error is still held, as a notebook holds it, and the caller's next model must load whole.
    assert all(weight.numel() for weight in AutoModelForCausalLM.from_pretrained(tiny_model).parameters())
    refusal.match("cannot step the flat shards")
