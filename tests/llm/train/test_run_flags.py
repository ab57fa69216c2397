"""Flags that decide how long a run is, what it keeps, and where it reports."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from accelerate import dispatch_model
from jobs import assert_same_curves
from tiny import write_rows
from toy_models import chat

from swift import pt_main
from swift.config.errors import UsageError
from swift.llm.train import trainer


@pytest.mark.parametrize(
    ("flags", "steps", "rows"),
    [({}, 9, 27), ({"dataloader_drop_last": True}, 6, 24), ({"max_steps": 99, "max_epochs": 2}, 6, 18)],
)
def test_nine_rows_in_batches_of_two(one_process, tmp_path, monkeypatch, flags, steps, rows):
    taken, load = [], trainer.BatchLoader.load
    monkeypatch.setattr(
        trainer.BatchLoader, "load", lambda self, step: taken.extend(self.order.rows_of(step)) or load(self, step)
    )
    data = write_rows(tmp_path / "rows.jsonl", [chat("Q", "A")] * 9)
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": -1}
    assert (one_process.run(dataset=data, **batches | flags).result["global_step"], len(taken)) == (steps, rows)


def test_streaming_trains_on_the_first_rows(one_process):
    streamed, whole = (one_process.run(streaming=on, max_steps=2) for on in (True, False))
    assert_same_curves(streamed, whole.result["log_history"])
    assert streamed.column("epoch") == [0.5, 1.0]


def test_a_run_stops_when_saves_bring_no_new_best_and_keeps_the_best(one_process, uneven_chats):
    run = one_process.run(
        val_dataset=uneven_chats,
        max_steps=20,
        save_steps=2,
        save_total_limit=1,
        metric_for_best_model="eval_loss",
        greater_is_better=True,  # So that learning counts as getting worse.
        early_stop_interval=2,
        create_checkpoint_symlink=True,
    )
    assert (run.result["global_step"], run.result["best_metric"]) == (6, run.column("eval_loss")[0])
    assert [(run.folder / name).resolve().name for name in ("best", "last")] == ["checkpoint-2", "checkpoint-6"]
    assert sorted(path.name for path in run.folder.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]


def test_pt_gives_transformers_loss_on_raw_text(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (tmp_path / "a.txt").write_text("Hello there, and more.\n")
    flags = f"--model {tiny_model} --dataset {tmp_path}/a.txt --max_steps 1 --output_dir {tmp_path} --use_cpu"
    ids = AutoTokenizer.from_pretrained(tiny_model)("Hello there, and more.</s>", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(tiny_model)(ids, labels=ids).loss.item()
    assert pt_main(flags.split())["log_history"][0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_chat_template_file_is_used_and_saved(one_process, tmp_path):
    (tmp_path / "own.jinja").write_text(template := "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    run = one_process.run(chat_template=tmp_path / "own.jinja", max_steps=1)
    assert (run.checkpoint / "chat_template.jinja").read_text() == template


def test_layers_behind_accelerates_hooks_train_alike(one_process, reference_runs, monkeypatch):
    """As they are when spread over several GPUs."""
    load = trainer.load_model
    places = dict.fromkeys(("model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    monkeypatch.setattr(trainer, "load_model", lambda *a, **k: dispatch_model(load(*a, **k), places, force_hooks=True))
    assert_same_curves(one_process.run(), reference_runs["lora"].result["log_history"])


@pytest.mark.gpu
def test_one_process_spreads_the_layers_over_its_gpus(one_process, reference_runs, capfd):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_same_curves(
        one_process.run(use_cpu=False, torch_dtype="float32"), reference_runs["lora"].result["log_history"]
    )
    assert "--use_ray" in capfd.readouterr().err


@pytest.mark.slow
def test_wandb_gets_the_metrics_and_no_file_gets_a_secret(one_process, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["swift", "--hub_token", "hf_secret"])
    run = one_process.run(report_to=["wandb", "tensorboard"], hub_token="hf_secret", max_steps=1)
    (record,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in record.read_bytes()
    assert json.loads((run.folder / "args.json").read_text())["hub_token"] == "<hidden>"
    assert not [path for path in run.folder.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()]


def test_a_tracker_that_is_missing_stops_the_job_and_one_that_fails_later_does_not(one_process, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "swanlab", None)
    with pytest.raises(UsageError, match=r"swift-lockstep\[swanlab\]"):
        one_process.run(report_to="swanlab")
    tracked = MagicMock(**{"log.side_effect": [None, ConnectionError("gone")]})
    monkeypatch.setitem(sys.modules, "swanlab", SimpleNamespace(init=lambda **_: tracked, __spec__=True))
    run = one_process.run(report_to="swanlab")
    assert tracked.log.call_args_list[0].args[0]["train/loss"] == run.column("loss")[0]
    assert "Metrics no longer go to swanlab: gone" in caplog.text
