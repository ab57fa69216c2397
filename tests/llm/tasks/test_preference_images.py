"""Preferences about images and videos, against the plain model behind its own processor."""

import json
import math

import pytest
import torch
from jobs import ENGINES, ROWS_PER_STEP, cells
from oracle import vision_collator
from peft import PeftModel
from PIL import Image
from preferences import run_ours
from tiny import write_rows
from transformers import AutoModelForImageTextToText, AutoProcessor


def answered(row, text):
    return row | {"messages": [*row["messages"][:-1], {"role": "assistant", "content": text}]}


@pytest.fixture(scope="session")
def job(vlm, tmp_path_factory):
    """For a family, its model, its file, and the rejected side of each row. One pair differs only in its image."""

    def job(family):
        rows = list(map(json.loads, vlm(family)["dataset"].read_text().splitlines()))
        others = [answered(row, "bad bad") for row in rows]
        rows = [row | {"rejected_response": "bad bad", "label": number % 2} for number, row in enumerate(rows)]
        others[1] = rows[1] | {"images": rows[8]["images"][:1]}
        rows[1] = rows[1] | {"rejected_response": None, "rejected_images": others[1]["images"]}
        return vlm(family)["model"], write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows), rows, others

    return job


@torch.no_grad()
def log_probabilities(model, folder, rows, last_round=False):
    collate, sums = vision_collator(AutoProcessor.from_pretrained(folder)), []
    for batch in (collate([row]) for row in rows):
        labels = batch["labels"][0]
        if last_round:
            labels[: int(((labels[1:] >= 0) & (labels[:-1] < 0)).nonzero()[-1]) + 1] = -100
        sums.append(-model.eval()(**batch).loss * (labels >= 0).sum())
    return torch.stack(sums)


def policy_and_reference(folder, checkpoint):
    reference, base = (AutoModelForImageTextToText.from_pretrained(folder) for _ in range(2))
    return PeftModel.from_pretrained(base, checkpoint), reference


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("llava", marks=pytest.mark.full)])
def test_dpo_validates_as_the_plain_model_does(alone, job, family):
    folder, data, rows, others = job(family)
    run = run_ours(alone, data, "lora", model=folder, rlhf_type="dpo", val_dataset=data, max_steps=2)
    policy, reference = (
        log_probabilities(model, folder, rows, True) - log_probabilities(model, folder, others, True)
        for model in policy_and_reference(folder, run.checkpoint)
    )
    expected = -torch.nn.functional.logsigmoid(0.1 * (policy - reference)).mean().item()
    assert run.column("eval_loss") == pytest.approx([expected], abs=1e-4)
    assert expected < math.log(2) - 1e-3


def test_other_images_of_the_same_name_get_their_own_reference(alone, vlm, tmp_path):
    files = []
    for colour in "red", "blue":
        (folder := tmp_path / colour).mkdir()
        Image.new("RGB", (64, 64), colour).save(folder / "0.png")
        rows = [{"prompt": "what", "chosen": "good", "rejected": "bad bad", "images": ["0.png"]}] * ROWS_PER_STEP
        files.append(write_rows(folder / "pairs.jsonl", rows))
    flags = {"model": vlm("qwen3_vl")["model"], "rlhf_type": "dpo", "max_steps": 1, "learning_rate": 1e-12}
    run = alone.run(dataset=files[0], val_dataset=files[1], tuner_type="full", **flags)
    assert run.column("loss") + run.column("eval_loss") == pytest.approx([math.log(2)] * 2, abs=1e-5)


def test_kto_puts_another_rows_answer_behind_a_prompt_with_media(alone, job):
    folder, data, rows, _ = job("qwen3_vl")
    good = write_rows(data.with_name("good.jsonl"), [row | {"label": True} for row in rows])
    run = run_ours(alone, good, "lora", model=folder, rlhf_type="kto", val_dataset=good, max_steps=2)
    policy, reference = policy_and_reference(folder, run.checkpoint)
    expected = 0
    for step in rows[:ROWS_PER_STEP], rows[ROWS_PER_STEP:]:
        swapped = [answered(row, step[number - 1]["messages"][-1]["content"]) for number, row in enumerate(step)]
        ratios = log_probabilities(policy, folder, swapped, True) - log_probabilities(reference, folder, swapped, True)
        expected += ratios.mean().item() / 2
    assert expected > 0
    assert run.column("eval_kl") == pytest.approx([expected], abs=1e-3)


@pytest.mark.slow
class TestTwoRanks:
    @pytest.mark.parametrize(
        ("kind", "engine", "tuner"),
        cells(
            ["dpo", "kto", "rm"],
            ["zero3", "fsdp"],
            ["lora", "full"],
            quick=[("dpo", "zero3", "lora"), ("rm", "fsdp", "full")],
        ),
    )
    def test_ranks_with_and_without_images_equal_one_process(self, two_ranks, alone, job, kind, engine, tuner):
        folder, data, _, _ = job("qwen3_vl")
        flags = {"model": folder, "rlhf_type": kind, "max_steps": 3, "freeze_vit": tuner == "lora"}
        ours, expected = (
            run_ours(two_ranks(), data, tuner, **flags, **ENGINES[engine]),
            run_ours(alone, data, tuner, **flags),
        )
        assert ours.column("loss") == pytest.approx(expected.column("loss"), abs=1e-4)
