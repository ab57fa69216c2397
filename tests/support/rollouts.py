"""GRPO on completions that are fixed beforehand, by our trainer and by TRL's loss on whole padded steps."""

import copy
import json
import random
import tempfile
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from jobs import Run
from oracle import with_lora
from tiny import write_rows
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from swift import RLHFArguments
from swift.llm.infer.messages import Answer, Token
from swift.pipelines.grpo import role
from swift.pipelines.grpo.sampling import Group, as_rollouts
from swift.pipelines.launch import launch
from swift.pipelines.rlhf import task_of
from swift.pipelines.train import driver

GROUP, PER_STEP, STEPS, LONGEST, RATE, TEMPERATURE = 4, 8, 4, 12, 1e-3, 0.8
ENGINE_LOGPROB = -6.0


def write_prompts(path, rows=8):
    rng = random.Random(0)
    questions = ["".join(rng.choices("abcdef", k=rng.choice([5, 30, 60]))) for _ in range(rows)]
    return write_rows(path, [{"messages": [{"role": "user", "content": text}], "solution": "a"} for text in questions])


def fixed_group(row):
    """Returns the tokens and the reward of each completion. One that has `LONGEST` tokens was cut off."""
    rng = random.Random(row)
    return [(rng.choices(range(10, 60), k=rng.choice([1, 4, 7, LONGEST])), rng.random()) for _ in range(GROUP)]


class FixedCollector:
    description, text_of, close = "", str, list

    def __init__(self, *_):
        pass

    def collect(self, work, keep):
        def answer(ids):
            reason = "length" if len(ids) == LONGEST else "stop"
            return Answer(tokens=[Token("", ENGINE_LOGPROB)] * len(ids), finish_reason=reason, ids=ids)

        def group(row):
            line = int(work.prompts.source(row).rpartition(":")[2])
            completions, rewards = zip(*fixed_group(line - 1), strict=True)
            return Group(row, list(map(answer, completions)), np.array(rewards)[:, None])

        return as_rollouts(list(map(group, work.rows)))


def run_ours(jobs, data, tuner, ranks=1, **flags):
    """No engine and no reward process is started, so the job runs on the ranks of `jobs`, or in this process."""
    usual = {"rlhf_type": "grpo", "reward_funcs": "format", "dataset": data, "tuner_type": tuner, "max_steps": STEPS}
    usual |= {"num_generations": GROUP, "gradient_accumulation_steps": PER_STEP // ranks, "temperature": TEMPERATURE}
    usual |= {"weight_decay": 0, "learning_rate": RATE, "max_completion_length": LONGEST}
    usual |= {"rollout_logprob_tolerance": 100, "max_tokens_per_micro_batch": 120}
    flags = jobs.defaults | usual | {"output_dir": jobs.scratch.mktemp("run")} | flags
    if isinstance(flags.get("deepspeed"), dict):
        (path := jobs.scratch.mktemp("deepspeed") / "config.json").write_text(json.dumps(flags["deepspeed"]))
        flags["deepspeed"] = path
    args = RLHFArguments(**flags).with_task_defaults()
    with (
        patch.object(role, "Collector", FixedCollector),
        patch.object(driver, "launch", lambda args, part, *_: launch(args, part)),
        jobs._ranks.in_use() if jobs._ranks else nullcontext(),
    ):
        rollouts = role.RolloutRole(args, SimpleNamespace(names=["Fixed"]))
        return Run(flags["output_dir"], driver.run_training(args, task_of(args), [rollouts]))


def _inputs(tokenizer, chats, rows):
    def padded(lines, side):
        ones = [torch.ones(len(line), dtype=torch.long) for line in lines]
        return [
            pad_sequence(own, batch_first=True, padding_side=side) for own in (list(map(torch.tensor, lines)), ones)
        ]

    encode = tokenizer.apply_chat_template
    prompts = [encode(chats[row], add_generation_prompt=True, return_dict=False) for row in rows for _ in range(GROUP)]
    completions, rewards = zip(*(pair for row in rows for pair in fixed_group(row)), strict=True)
    names = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
    inputs = dict(zip(names, [*padded(prompts, "left"), *padded(completions, "right")], strict=True))
    by_group = torch.tensor(rewards).view(-1, GROUP)
    advantages = (by_group - by_group.mean(1, keepdim=True)) / (by_group.std(1, keepdim=True) + 1e-4)
    return inputs | {"advantages": advantages.flatten()}


def log_probabilities(model, inputs, temperature=TEMPERATURE):
    ids, mask = (torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], 1) for name in ("ids", "mask"))
    logits = model(input_ids=ids, attention_mask=mask).logits[:, -inputs["completion_ids"].shape[1] - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(2, inputs["completion_ids"][..., None])[..., 0]


@cache
def _train(folder, data, tuner, options, prompts, passes, change, by_hand, sync):
    import trl
    from datasets import Dataset

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    chats, reference = [json.loads(line)["messages"] for line in data.read_text().splitlines()], copy.deepcopy(model)
    model = with_lora(model) if tuner == "lora" else model
    usual = {"beta": 0.04, "loss_type": "grpo", "temperature": TEMPERATURE, "max_completion_length": LONGEST}
    usual |= {"use_bias_correction_kl": False, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    config = trl.GRPOConfig(tempfile.gettempdir(), report_to="none", **usual | json.loads(options))
    rows = Dataset.from_list([{"prompt": "a"}])
    trainer = trl.GRPOTrainer(model, lambda **_: [], config, rows, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    optimizer = torch.optim.AdamW(model.train().parameters(), RATE, betas=(0.9, 0.95), weight_decay=0)
    scheduler, lines, first = get_scheduler("cosine", optimizer, 0, STEPS), [], 0
    while len(lines) < STEPS:
        whole, first = _inputs(tokenizer, chats, range(first, first + prompts)), (first + prompts) % len(chats)
        with torch.no_grad():
            whole["old_per_token_logps"] = log_probabilities(model, whole)
            whole["ref_per_token_logps"] = log_probabilities(reference, whole)
            whole["num_items_in_batch"] = whole["completion_mask"].clone()
            whole |= change(model, whole) if change else {}
        for start in [*range(0, prompts * GROUP, PER_STEP)] * passes:
            inputs = {name: value[start : start + PER_STEP] for name, value in whole.items()}
            inputs["num_items_in_batch"] = inputs["num_items_in_batch"].sum()
            (loss := by_hand(model, inputs) if by_hand else trainer._compute_loss(model, inputs)).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
            logged = {name: values[-1] for name, values in trainer._metrics["train"].items()}
            lines.append(logged | {"loss": loss.item(), "grad_norm": norm.item()})
            for theirs, ours in zip(reference.parameters(), model.parameters(), strict=True) if sync else ():
                theirs.data = (1 - sync) * theirs.data + sync * ours.data
    return lines[:STEPS]


def trained_by_trl(folder, data, tuner, options=None, prompts=2, passes=1, change=None, by_hand=None, sync=0):
    """`change` may alter a rollout's inputs, and `by_hand` is a loss that TRL lacks."""
    return _train(folder, data, tuner, json.dumps(options or {}), prompts, passes, change, by_hand, sync)
