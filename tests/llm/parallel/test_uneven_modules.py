"""Ranks whose rows run different towers or experts stay in step, and do not once a protection is taken out."""

import json
from functools import cache
from unittest.mock import patch

import pytest
import torch
from jobs import ENGINES, LEARNING_RATE, ROWS_PER_STEP, STEPS, Jobs, assert_same_curves, cells, shared_ranks
from oracle import labelled_rows, train_with_trainer, with_lora
from tiny import save_separate_experts, save_tiny_model, tiny_causal_lm, write_rows
from toy_models import chat, toy_tokenizer
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq

from swift.pipelines.train.worker import TrainWorker
from swift.ray import LockstepError, RayHelper

SHARDED = ["zero2", "zero3", "fsdp"]


def train_plainly(model, data, scratch, rows_per_step=ROWS_PER_STEP):
    def reach_all(_, inputs, outputs):  # As with us, an expert that no row reached has a gradient of zero.
        outputs["loss"] = outputs.loss + 0 * sum(weight.sum() for weight in model.parameters())

    model.register_forward_hook(reach_all)
    tokenizer = toy_tokenizer("chatml")
    options = {"rows_per_step": rows_per_step, "steps": STEPS, "learning_rate": LEARNING_RATE}
    return train_with_trainer(
        model, labelled_rows(tokenizer, data), DataCollatorForSeq2Seq(tokenizer), scratch, **options
    )


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """For a kind of experts and a tuner, the flags and the lines that transformers' Trainer logs."""
    folder = tmp_path_factory.mktemp("mixtures")
    data = write_rows(folder / "rows.jsonl", [chat(a * n, a.upper() * 3) for n, a in enumerate("abcdefghijkl", 1)])
    fused = tiny_causal_lm("qwen3_moe", num_experts=16, num_experts_per_tok=1, moe_intermediate_size=16)
    models = {"fused": save_tiny_model(folder / "fused", fused), "separate": save_separate_experts(folder / "separate")}

    @cache
    def build(kind, tuner):
        model = AutoModelForCausalLM.from_pretrained(models[kind], trust_remote_code=True)
        # Only the experts, so that nothing before the first of them needs a gradient.
        targets = ["gate_proj", "up_proj", "down_proj"]
        flags = {"model": models[kind], "dataset": data, "tuner_type": tuner, "trust_remote_code": True}
        lines = train_plainly(with_lora(model, target_modules=targets) if tuner == "lora" else model, data, folder)
        return flags | {"target_modules": targets, "max_tokens_per_micro_batch": 40}, lines

    return build


def test_the_balancing_loss_is_the_models_own(mixture, tmp_path_factory, tmp_path):
    flags, _ = mixture("fused", "full")
    options = {"router_aux_loss_coef": 0.5}
    model = AutoModelForCausalLM.from_pretrained(flags["model"], output_router_logits=True, **options)
    jobs = Jobs(flags["model"], flags["dataset"], tmp_path_factory)
    run = jobs.run(tuner_type="full", max_tokens_per_micro_batch=9999, **options)
    assert_same_curves(run, train_plainly(model, flags["dataset"], tmp_path))


@pytest.mark.slow
class TestTwoRanks:
    @pytest.fixture
    def jobs(self, two_ranks, vlm):
        return two_ranks(**vlm("qwen3_vl"))

    @pytest.mark.parametrize(
        ("family", "engine", "tuning"),
        [
            *(("qwen3_vl", engine, "full") for engine in ("ddp", "zero3", "fsdp")),
            *cells(["qwen3_vl"], ["ddp", "zero3", "fsdp"], ["lora"], quick=[("qwen3_vl", "ddp", "lora")]),
            ("qwen3_vl_moe", "zero3", "full"),
            *cells(["qwen3_vl"], ["zero1", "zero2"], ["full"], quick=[]),
            *cells(["qwen2_5_vl", "llava", "internvl", "gemma3"], ["ddp", "zero3", "fsdp"], ["full"], quick=[]),
        ],
    )
    def test_mixed_rows_equal_one_process(self, jobs, case, family, engine, tuning):
        flags, lines = case(family, tuning)
        assert_same_curves(jobs.run(**flags, **ENGINES[engine], val_dataset=flags["dataset"]), lines)

    @pytest.mark.parametrize(
        ("engine", "dtype"), cells(["ddp", *SHARDED], ["float32", "bfloat16"], quick=[("zero3", "bfloat16")])
    )
    def test_lora_llm_resumes_exactly(self, jobs, engine, dtype):
        flags = {"tuner_type": "lora_llm", "torch_dtype": dtype, "gradient_checkpointing": True, "vit_lr": 1e-4}
        whole = jobs.run(save_steps=2, max_steps=3, **flags, **ENGINES[engine])
        resumed = jobs.run(
            resume_from_checkpoint=whole.folder / "checkpoint-2", max_steps=3, **flags, **ENGINES[engine]
        )
        torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)

    @pytest.mark.parametrize(
        ("kind", "engine", "tuner"),
        cells(
            ["fused", "separate"],
            ["ddp", *SHARDED],
            ["lora", "full"],
            quick=[("fused", "zero3", "full"), *(("separate", engine, "lora") for engine in SHARDED)],
        ),
    )
    def test_experts_equal_one_process(self, jobs, mixture, kind, engine, tuner):
        flags, lines = mixture(kind, tuner)
        assert_same_curves(jobs.run(**flags, **ENGINES[engine], gradient_checkpointing=tuner == "full"), lines)


@RayHelper.worker(group="default")
class UnprotectedWorker(TrainWorker):
    @RayHelper.function(group="default", collect="first")
    def prepare(self):
        with patch("swift.llm.model.experts._routes", lambda _: False):
            choices = super().prepare()
        self.trainer.loader.dummy_media.clear()
        return choices


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "engine"),
    [
        *cells(["towers"], ["zero3", "fsdp"], quick=[("towers", "zero3")]),  # The engines that gather weights.
        *cells(["experts"], SHARDED, quick=[("experts", "zero3")]),
    ],
)
@pytest.mark.full
def test_without_its_protection_a_job_ends_in_the_guards_report(
    case, mixture, tmp_path_factory, tmp_path, what, engine
):
    flags, _ = case("qwen3_vl", "full") if what == "towers" else mixture("separate", "full")
    with (
        shared_ranks(2, flags["model"], flags["dataset"], tmp_path_factory, UnprotectedWorker) as jobs,
        pytest.raises(LockstepError, match=r"training step [12]\b"),
    ):
        # A row a pass, so that some pass has the tower on one rank only, however the rows are dealt.
        jobs.run(**flags | {"max_tokens_per_micro_batch": 1}, **ENGINES[engine], output_dir=tmp_path)
    assert json.loads((tmp_path / "failure.json").read_text())["kind"] == "mismatch"
