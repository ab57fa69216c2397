import json
import os
import shutil

import pytest
import torch
from commands import ROOT, SWIFT, swift
from oracle import vision_collator, with_lora
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("more", [[], ["--use_ray"]], ids=["plain", "use_ray"])
def test_the_reported_command_trains_and_saves(vlm, tmp_path, more):
    base, data = vlm("qwen3_vl").values()
    shutil.copytree(base, tmp_path / "Qwen3-VL-32B-Instruct")
    for name in ("train.jsonl", "eval_200.jsonl"):
        shutil.copy(data, tmp_path / name)
    targets = r"^(model\.language_model.*\.(q_proj|k_proj|v_proj|o_proj|gate_proj|up_proj|down_proj))$"
    model = AutoModelForImageTextToText.from_pretrained(base)
    earlier = with_lora(model, r=300, lora_alpha=300, target_modules=targets, init_lora_weights=False)
    earlier.save_pretrained(tmp_path / "outputs/v0-20260219-091207/checkpoint-22966")

    path = {"PATH": f"{SWIFT.parent}{os.pathsep}{os.environ['PATH']}"}
    program = [ROOT / "examples/qwen3_vl_zero3.sh"]
    done = swift("--use_cpu", *more, cwd=tmp_path, program=program, env=path, timeout=800)

    assert "8 x CPU, ZeRO-3" in done.out
    assert (done.err.count("--do_eval"), done.err.count("torch's own attention")) == (1, 1)
    (folder,) = tmp_path.glob("outputs/v1-*")
    first, second, validation, _ = map(json.loads, (folder / "logging.jsonl").read_text().splitlines())
    assert (first["step"], first["learning_rate"], second["learning_rate"]) == (1, 0, pytest.approx(2e-5 / 300))
    loaded = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), folder / "checkpoint-2")
    rows = list(map(json.loads, data.read_text().splitlines()))
    batch = vision_collator(AutoProcessor.from_pretrained(folder / "checkpoint-2"))(rows)
    with torch.no_grad():
        for each in (earlier, loaded):  # Two steps of warm-up hardly move it.
            assert each.eval()(**batch).loss.item() == pytest.approx(validation["eval_loss"], rel=0.01)
