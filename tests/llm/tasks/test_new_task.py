"""A task that the package does not know trains on every engine, and equals a plain loop."""

import json
from functools import cache

import pytest
import torch
from jobs import ENGINES, LEARNING_RATE, ROWS_PER_STEP, STEPS, assert_same_curves, cells
from oracle import labelled_rows, with_lora
from tiny import write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler
from weighted_task import RewardWeighted

from swift.config.errors import UsageError


@pytest.fixture(scope="module")
def data(uneven_chats, tmp_path_factory):
    chats = map(json.loads, uneven_chats.read_text().splitlines()[:12])
    rows = [chat | {"reward": number % 4 - 0.5} for number, chat in enumerate(chats)]
    return write_rows(tmp_path_factory.mktemp("rewards") / "rows.jsonl", rows)


@cache
def plain_loop(folder, data, tuner):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model = with_lora(model) if tuner == "lora" else model
    rewards = [json.loads(line)["reward"] for line in data.read_text().splitlines()]
    rows = list(zip(labelled_rows(AutoTokenizer.from_pretrained(folder), data), rewards, strict=True)) * STEPS
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0)
    scheduler, lines = get_scheduler("cosine", optimizer, 0, STEPS), []
    for step in range(STEPS):
        taken = rows[step * ROWS_PER_STEP : (step + 1) * ROWS_PER_STEP]
        losses = torch.stack(
            [model(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss for row, _ in taken]
        )
        (loss := (losses * torch.tensor([reward for _, reward in taken])).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        lines.append({"loss": loss.item(), "grad_norm": norm.item(), "log_likelihood": -losses.mean().item()})
    return lines


def assert_trains_as_the_plain_loop(jobs, tiny_model, data, tuner, **flags):
    run = jobs.run(RewardWeighted(), dataset=data, val_dataset=data, tuner_type=tuner, weight_decay=0, **flags)
    lines = plain_loop(tiny_model, data, tuner)
    assert_same_curves(run, lines)
    assert run.column("log_likelihood") == pytest.approx([line["log_likelihood"] for line in lines], abs=1e-4)
    assert len(run.column("eval_log_likelihood")) == 1


@pytest.mark.parametrize("flags", [{}, {"use_logits_to_keep": False}, {"padding_free": False}], ids=str)
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_in_one_process(one_process, tiny_model, data, tuner, flags):
    assert_trains_as_the_plain_loop(one_process, tiny_model, data, tuner, **flags)


def test_its_bad_rows_are_named_and_it_resumes_no_other_task(one_process, reference_runs, uneven_chats, data):
    with pytest.raises(UsageError, match=r'chats.jsonl:1: the row needs a number in "reward"'):
        one_process.run(RewardWeighted())
    with pytest.raises(UsageError, match="was trained by sft, so reward_weighted cannot continue"):
        one_process.run(RewardWeighted(), dataset=data, resume_from_checkpoint=reference_runs["lora"].checkpoint)


@pytest.mark.slow
class TestTwoRanks:
    @pytest.mark.parametrize(
        ("engine", "tuner"),
        cells(ENGINES, ["lora", "full"], quick=[*((one, "lora") for one in ENGINES), ("zero3", "full")]),
    )
    def test_on_every_engine(self, two_ranks, tiny_model, data, engine, tuner):
        assert_trains_as_the_plain_loop(two_ranks(), tiny_model, data, tuner, **ENGINES[engine])

    @pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
    def test_ranks_that_share_their_rows_count_them_once(self, two_ranks, tiny_model, data, engine):
        flags = {"sequence_parallel_size": 2, **ENGINES[engine]}
        assert_trains_as_the_plain_loop(two_ranks(), tiny_model, data, "lora", **flags)
