"""A trained reward model gives the same scores in plain transformers."""

import json

import pytest
import torch
from answers import responses
from peft import PeftModel
from preferences import run_ours, write_preferences
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from swift import ExportArguments, InferArguments, export_main, infer_main


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_preferences(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


def assert_same_scores(model, run, data):
    tokenizer = AutoTokenizer.from_pretrained(run.checkpoint)
    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    with torch.no_grad():
        scores = torch.cat([model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits for chat in chats])
    assert scores.shape == (len(chats), 1)
    assert [scores.mean().item()] == pytest.approx(run.column("eval_rewards/chosen"), abs=1e-5)


def test_a_whole_checkpoint(one_process, data):
    run = run_ours(one_process, data, "full", rlhf_type="rm", val_dataset=data)
    assert_same_scores(AutoModelForSequenceClassification.from_pretrained(run.checkpoint), run, data)


@pytest.mark.full
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_swift_infer_gives_the_rewards_of_validation(one_process, data, tuning, tmp_path):
    run = run_ours(one_process, data, tuning, rlhf_type="rm", val_dataset=data)
    infer_main(InferArguments(ckpt_dir=run.checkpoint, val_dataset=data, result_path=tmp_path / "out.jsonl"))
    rewards = torch.tensor(responses(tmp_path / "out.jsonl")).mean(0).tolist()
    assert rewards == pytest.approx(run.column("eval_rewards/chosen") + run.column("eval_rewards/rejected"), abs=1e-4)


@pytest.mark.parametrize("from_sft", [False, True])
def test_an_adapter_its_merge_and_its_resume(one_process, tiny_model, reference_runs, data, tmp_path, from_sft):
    flags = {"rlhf_type": "rm", "val_dataset": data, "eval_steps": 5}
    start = {"adapters": reference_runs["lora"].checkpoint} if from_sft else {}
    run = run_ours(one_process, data, "lora", save_steps=2, **flags, **start)
    base = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    assert_same_scores(PeftModel.from_pretrained(base, run.checkpoint), run, data)
    merged = export_main(ExportArguments(adapters=run.checkpoint, merge_lora=True, output_dir=tmp_path / "merged"))
    assert_same_scores(AutoModelForSequenceClassification.from_pretrained(merged), run, data)
    resumed = run_ours(one_process, data, "lora", resume_from_checkpoint=run.folder / "checkpoint-2", **flags)
    assert resumed.column("loss") == run.column("loss")
