"""Whole jobs with --sequence_parallel_size, against transformers' Trainer and TRL on rows that are not split."""

import json
from dataclasses import replace

import pytest
import rollouts
import torch
from jobs import ENGINES, ROWS_PER_STEP, STEPS, assert_same_curves, assert_same_weights, cells, shared_ranks
from oracle import vision_collator, with_lora
from preferences import LEARNING_RATE, run_ours, trained_by_trl, write_preferences
from tiny import save_tiny_model, tiny_causal_lm, write_rows
from transformers import AutoModelForImageTextToText, AutoProcessor

from swift import TrainArguments
from swift.config.errors import UsageError
from swift.llm.train.job import Placement
from swift.pipelines.train import driver

TWO = {"sequence_parallel_size": 2}
SHARDED = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
POOLED = {
    "seq_cls": ("single", {"task_type": "seq_cls"}),
    "embedding": ("triplets", {"task_type": "embedding"}),
    "reranker": ("lists", {"task_type": "reranker"}),
    "generative_reranker": ("lists", {"task_type": "generative_reranker"}),
}


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_preferences(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture(scope="session")
def image_pairs(vlm, tmp_path_factory):
    """The flags of a DPO job with images, and the lines of a plain loop that runs one conversation at a time."""
    folder, data = vlm("qwen3_vl").values()
    rows = [row | {"rejected_response": "bad bad"} for row in map(json.loads, data.read_text().splitlines())]
    collate, lines = vision_collator(AutoProcessor.from_pretrained(folder)), []
    reference, policy = (AutoModelForImageTextToText.from_pretrained(folder) for _ in range(2))
    policy = with_lora(policy, target_modules=r".*language_model.*_proj")
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE / 10, betas=(0.9, 0.95), weight_decay=0)

    def ratio(row, answer):
        batch = collate([row | {"messages": [*row["messages"][:-1], {"role": "assistant", "content": answer}]}])
        labels = batch["labels"][0]
        labels[: int(((labels[1:] >= 0) & (labels[:-1] < 0)).nonzero()[-1]) + 1] = -100
        return (reference(**batch).loss.detach() - policy(**batch).loss) * (labels >= 0).sum()

    for step in range(3):
        own = (rows * 2)[step * ROWS_PER_STEP :][:ROWS_PER_STEP]
        margins = torch.stack([ratio(row, row["messages"][-1]["content"]) - ratio(row, "bad bad") for row in own])
        (loss := -torch.nn.functional.logsigmoid(0.1 * margins).mean()).backward()
        lines.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(trained, 1.0).item()})
        optimizer.step()
        optimizer.zero_grad()
    path = write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
    flags = {"model": folder, "rlhf_type": "dpo", "max_steps": 3, "lr_scheduler_type": "constant"}
    return path, flags, lines


@pytest.fixture
def compare(request, tiny_model, pairs):
    def compare(jobs, job, tuner, **flags):
        if job == "sft":
            run, lines = jobs.run(tuner_type=tuner, **flags), request.getfixturevalue("trainer_runs")[tuner][1]
        elif job == "dpo":
            run = run_ours(jobs, pairs, tuner, rlhf_type="dpo", **flags)
            lines = trained_by_trl(tiny_model, pairs, tuner, "dpo", {"loss_type": ["sigmoid"]})
        elif job == "dpo with images":
            data, own, lines = request.getfixturevalue("image_pairs")
            run = run_ours(jobs, data, "lora", **own, **flags)
        else:
            own, lines = request.getfixturevalue("case")(job, tuner)
            run = jobs.run(**own, **flags)
        assert run.column("loss") == pytest.approx([line["loss"] for line in lines], abs=1e-4)
        assert run.column("grad_norm") == pytest.approx([line["grad_norm"] for line in lines], rel=1e-4, abs=1e-4)
        return run

    return compare


def assert_same_logs(ours, expected, keys=("loss", "grad_norm", "eval_loss")):
    for key in keys:
        assert ours.column(key), key
        assert ours.column(key) == pytest.approx(expected.column(key), rel=1e-4, abs=1e-4), key


@pytest.mark.slow
class TestTwoRanks:
    @pytest.mark.parametrize(
        ("job", "engine", "tuner"),
        cells(
            ["sft", "dpo", "qwen3_vl"],
            SHARDED,
            ["lora", "full"],
            quick=[("dpo", "fsdp", "lora"), ("qwen3_vl", "ddp", "lora")],
        ),
    )
    def test_every_engine_equals_the_plain_loop(self, two_ranks, compare, job, engine, tuner):
        compare(two_ranks(), job, tuner, **TWO, **ENGINES[engine])

    @pytest.mark.full
    @pytest.mark.parametrize("job", ["dpo with images", "qwen3_vl_moe", "qwen2_5_vl", "llava", "internvl"])
    def test_images(self, two_ranks, compare, job):
        compare(two_ranks(), job, "full", **TWO, gradient_checkpointing=True)

    @pytest.mark.full
    @pytest.mark.parametrize(("engine", "packing"), [("ddp", False), ("zero1", True)])
    def test_pretraining(self, two_ranks, one_process, tmp_path, engine, packing):
        rows = write_rows(tmp_path / "texts.jsonl", [{"text": "a bad cafe " * (1 + 7 * n % 20)} for n in range(24)])
        flags = {"pretrain": True, "dataset": rows, "val_dataset": rows, "max_length": 128, "packing": packing}
        flags |= {"tuner_type": "full", "max_steps": 3}
        assert_same_logs(two_ranks().run(**flags, **TWO, **ENGINES[engine]), one_process.run(**flags))

    @pytest.mark.parametrize(("kind", "engine"), cells(["kto", "orpo", "cpo", "rm"], ["ddp", "zero3"], quick=[]))
    def test_the_other_preference_tasks(self, two_ranks, one_process, pairs, kind, engine):
        flags = {"rlhf_type": kind, "val_dataset": pairs, "max_steps": 3}
        ours = run_ours(two_ranks(), pairs, "full", **flags, **TWO, **ENGINES[engine])
        assert_same_logs(ours, run_ours(one_process, pairs, "full", **flags))

    @pytest.mark.parametrize(
        ("task", "family", "engine"),
        cells(POOLED, ["decoder"], ["ddp", "zero3"], quick=[("generative_reranker", "decoder", "ddp")])
        + cells([*POOLED][:3], ["bert", "roberta"], ["ddp", "fsdp"], quick=[("embedding", "bert", "ddp")]),
    )
    def test_pooling_tasks(self, two_ranks, one_process, pooling, task, family, engine):
        rows, flags = pooling.rows(POOLED[task][0]), POOLED[task][1] | {"tuner_type": "full", "max_steps": 2}
        flags |= {"model": pooling.model(family), "dataset": rows, "val_dataset": rows, "learning_rate": 2e-4}
        assert_same_logs(two_ranks().run(**flags, **TWO, **ENGINES[engine]), one_process.run(**flags))

    @pytest.mark.full
    @pytest.mark.parametrize(("engine", "tuner"), [("ddp", "lora"), ("zero3", "full")])
    def test_grpo_equals_trl(self, two_ranks, tiny_model, tmp_path, engine, tuner):
        prompts, options = rollouts.write_prompts(tmp_path / "prompts.jsonl"), {"top_entropy_quantile": 0.4}
        options |= {"loss_type": "dapo"}
        run = rollouts.run_ours(two_ranks(), prompts, tuner, 2, num_iterations=2, **options, **TWO, **ENGINES[engine])
        assert_same_curves(run, rollouts.trained_by_trl(tiny_model, prompts, tuner, options, passes=2))

    @pytest.mark.full
    @pytest.mark.parametrize("engine", ["ddp", "zero3"])
    def test_validation_by_generating(self, two_ranks, one_process, uneven_chats, engine):
        flags = {"val_dataset": uneven_chats, "predict_with_generate": True, "max_new_tokens": 6, "max_steps": 2}
        runs = two_ranks().run(**flags, **TWO, **ENGINES[engine]), one_process.run(**flags)
        assert_same_logs(*runs, keys=("eval_loss", "eval_token_acc", "eval_rouge-l"))

    @pytest.mark.full
    @pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
    def test_bfloat16_stays_near_float32(self, two_ranks, trainer_runs, engine):
        run = two_ranks().run(torch_dtype="bfloat16", **TWO, **ENGINES[engine])
        assert run.column("loss") == pytest.approx([line["loss"] for line in trainer_runs["lora"][1]], rel=0.02)

    def test_a_checkpoint_resumes_with_another_size(self, two_ranks, reference_runs):
        reference, jobs = reference_runs["lora"], two_ranks()
        split = jobs.run(resume_from_checkpoint=reference.folder / "checkpoint-2", save_steps=2, **TWO)
        whole = jobs.run(resume_from_checkpoint=split.folder / "checkpoint-4", max_tokens_per_micro_batch=None)
        assert whole.column("loss")[STEPS - 1] == pytest.approx(reference.column("loss")[-1], abs=1e-4)
        assert json.loads((whole.folder / "args.json").read_text())["max_tokens_per_micro_batch"] == 1024
        assert_same_weights(whole, reference)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.timeout(600)
def test_three_ranks_divide_neither_the_heads_nor_the_rows(tiny_model, uneven_chats, tmp_path_factory, compare):
    with shared_ranks(3, tiny_model, uneven_chats, tmp_path_factory) as jobs:
        for job in "sft", "dpo", "qwen3_vl", "dpo with images":
            for engine, tuner in ("ddp", "lora"), ("zero3", "full"), ("fsdp", "full"):
                compare(jobs, job, tuner, sequence_parallel_size=3, **ENGINES[engine])


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.timeout(600)
def test_two_pairs_of_ranks_take_different_rows(tiny_model, uneven_chats, tmp_path_factory, one_process):
    flags = {"tuner_type": "full", "val_dataset": uneven_chats, "gradient_checkpointing": True}
    expected = one_process.run(**flags, gradient_accumulation_steps=4)
    with shared_ranks(4, tiny_model, uneven_chats, tmp_path_factory) as jobs:
        for engine in "ddp", "zero2", "zero3", "fsdp":
            assert_same_logs(jobs.run(**flags, **TWO, **ENGINES[engine]), expected)


def test_the_size_must_divide_the_ranks(one_process):
    with pytest.raises(UsageError, match="--sequence_parallel_size 2 does not divide the 1 rank that the job has"):
        one_process.run(**TWO)


def test_a_job_cannot_shrink_to_ranks_that_the_size_does_not_divide():
    placement = Placement(6, on_gpu=False, ranks_per_row=2)
    assert replace(placement, ranks=4).ranks_per_row == 2
    with pytest.raises(UsageError, match="does not divide the 3 ranks"):
        replace(placement, ranks=3)


@pytest.mark.parametrize("flags", [{"padding_free": False}, {"attn_impl": "eager"}])
def test_flags_that_pad_rows_are_refused(flags):
    with pytest.raises(UsageError, match=f"splits padding-free batches, and --{next(iter(flags))}"):
        TrainArguments(model="m", dataset="d", **TWO, **flags)


def test_a_model_is_refused_by_name_before_its_weights_load(one_process, vlm, pooling, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "placement_of", lambda _: Placement(2, on_gpu=False))
    monkeypatch.setattr(driver, "Attempt", None)
    hybrid = save_tiny_model(tmp_path, tiny_causal_lm("lfm2", layer_types=["conv", "full_attention"]))
    with pytest.raises(UsageError, match="cannot split the rows of Lfm2ForCausalLM: it has conv layers"):
        one_process.run(model=hybrid, **TWO)
    with pytest.raises(UsageError, match="Gemma3ForConditionalGeneration: an image's tokens attend to each other"):
        one_process.run(**vlm("gemma3"), **TWO)
    with pytest.raises(UsageError, match="ModernBertModel: its attention has a window in both directions"):
        one_process.run(
            model=pooling.model("modernbert"), dataset=pooling.rows("triplets"), task_type="embedding", **TWO
        )
