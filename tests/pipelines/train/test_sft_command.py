import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from commands import ROOT, SMOL_LM, SWIFT, Command, swift
from oracle import mean_loss
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift.llm.model.loading.source import find_model

pytestmark = pytest.mark.slow

CHATS = ROOT / "examples" / "data" / "chat.jsonl"


@pytest.mark.timeout(600)
@pytest.mark.full
def test_the_demo_learns_and_plain_peft_loads_the_result(tmp_path):
    flags = "--use_ray --nproc_per_node 2 --deepspeed zero3 --train_type lora --max_steps 10 --output_dir output"
    words = ["sft", "--model", SMOL_LM, "--dataset", CHATS, *flags.split(), "--use_cpu"]
    done = swift(*words, cwd=tmp_path, timeout=500, program=[SWIFT])

    (folder,) = (tmp_path / "output").iterdir()
    *steps, last = map(json.loads, (folder / "logging.jsonl").read_text().splitlines())
    assert [line["global_step/max_steps"] for line in steps] == ["1/10", "5/10", "10/10"]
    assert steps[-1]["loss"] < 0.9 * steps[0]["loss"]
    assert "136.9572M Params (2.4422M Trainable" in last["model_parameter_info"]
    assert last["last_model_checkpoint"] in done.out
    assert [line.partition(" ")[0] for line in done.out.splitlines()] == [
        *("model", "ranks", "data", "steps", "sample", "", "folder", "parameters", "batching"),
        *("step", "step", "step", "checkpoint", "prefixes", "goodput"),
    ]
    assert not done.err
    assert all("136.9572M" in (folder / "logs" / f"rank-{rank}.log").read_text() for rank in (0, 1))

    sample = tmp_path / "sample.jsonl"
    sample.write_text("".join(CHATS.read_text().splitlines(keepends=True)[:8]))
    tokenizer = AutoTokenizer.from_pretrained(folder / "checkpoint-10")
    base = AutoModelForCausalLM.from_pretrained(find_model(SMOL_LM).folder, dtype=torch.float32)
    before = mean_loss(base, tokenizer, sample)
    assert mean_loss(PeftModel.from_pretrained(base, folder / "checkpoint-10"), tokenizer, sample) < 0.9 * before


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 143, marks=pytest.mark.full),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.full),
    ],
)
def test_a_signal_ends_the_job_and_all_its_processes(tiny_model, uneven_chats, tmp_path, number, code):
    flags = ["--model", tiny_model, "--dataset", uneven_chats, "--max_steps", 100_000, "--use_cpu"]
    command = Command("sft", *flags, cwd=tmp_path, env={"NPROC_PER_NODE": "2"})
    command.wait_for(lambda: "tokens/s" in command.out)
    os.killpg(command.process.pid, number)
    assert command.finish() == code
    assert "2 x CPU, DDP" in command.out
    assert "Traceback" not in command.err


@pytest.mark.full
def test_deepspeed_runs_in_one_process(tiny_model, uneven_chats, tmp_path):
    flags = ["--model", tiny_model, "--dataset", uneven_chats, "--max_steps", 2, "--use_cpu"]
    done = swift("sft", *flags, "--deepspeed", "zero3", cwd=tmp_path, program=[SWIFT])
    assert "1 x CPU, ZeRO-3" in done.out
    assert not done.err
    assert list(tmp_path.glob("output/*/v0-*/checkpoint-2/adapter_model.safetensors"))


def test_a_bad_line_is_named_without_a_traceback(tiny_model, tmp_path):
    (tmp_path / "bad.jsonl").write_text(CHATS.read_text().splitlines()[0] + '\n{"messages": [\n')
    done = swift("sft", "--model", tiny_model, "--dataset", "bad.jsonl", "--use_ray", cwd=tmp_path, code=2)
    assert "bad.jsonl:2" in done.err
    assert "Traceback" not in done.err


def test_a_placement_that_cannot_fit_exits_2(tiny_model, tmp_path):
    groups = {"nproc_per_node": 64, "all": {"device": "gpu", "ranks": "list(range(0, 64))", "workers": ["default"]}}
    flags = ["--model", tiny_model, "--dataset", CHATS, "--use_ray", "--device_groups", json.dumps(groups)]
    assert "64" in swift("sft", *flags, cwd=tmp_path, code=2).err


@pytest.mark.full
def test_a_wheel_runs_outside_the_checkout(tiny_model, uneven_chats, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, tmp_path / "clone"], check=True)
    flags = ["--model", tiny_model, "--dataset", uneven_chats, "--max_steps", 2, "--nproc_per_node", 2, "--use_cpu"]
    installed = {"program": [tmp_path / "site" / "bin" / "swift"], "env": {"PYTHONPATH": str(tmp_path / "site")}}
    assert "checkpoint-2" in swift("sft", *flags, cwd=tmp_path, **installed).out
