"""Looks into the folder of a run that a command is writing."""

import json
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file


def flags_for(model, data, steps, rows_a_rank=2, **more):
    flags = {
        "model": model,
        "dataset": data,
        "max_steps": steps,
        "gradient_accumulation_steps": rows_a_rank,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "report_to": "none",
        "output_dir": "run",
        "add_version": False,
        "use_cpu": True,
    }
    return [f"--{name}={value}" for name, value in (flags | more).items()]


def losses(folder):
    with suppress(OSError):
        lines = (folder / "logging.jsonl").read_text().split("\n")[:-1]
        return [(line["step"], line["loss"]) for line in map(json.loads, lines) if "loss" in line]
    return []


def reached(folder, step):
    return lambda: any(done >= step for done, _ in losses(folder))


def rank_pid(folder, rank):
    return json.loads((folder / "status.json").read_text())["ranks"][rank]["pid"]


def failure(folder, name="failure.json"):
    return json.loads((folder / name).read_text())


def assert_same_run(folder, reference, tolerance):
    ours, theirs = losses(folder), losses(reference)
    assert [step for step, _ in ours] == [step for step, _ in theirs]
    assert [loss for _, loss in ours] == pytest.approx([loss for _, loss in theirs], abs=tolerance, rel=0)
    first, second = (load_file(next((run / "last-checkpoint").glob("*.safetensors"))) for run in (folder, reference))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)
