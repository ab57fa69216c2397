"""Whole jobs on a GPU, with every optimisation that is on by default, against transformers' Trainer on a CPU."""

import pytest
import torch
from preferences import run_ours, trained_by_trl, write_preferences

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 3e-2)])
def test_the_fast_path_gives_the_plain_losses_and_gives_nothing_up(
    one_process, trainer_runs, caplog, tuner, dtype, tolerance
):
    if dtype == "bfloat16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs a GPU with bfloat16")
    run = one_process.run(use_cpu=False, torch_dtype=dtype, tuner_type=tuner)
    assert run.column("loss") == pytest.approx([line["loss"] for line in trainer_runs[tuner][1]], rel=tolerance)
    assert [record.getMessage() for record in caplog.records if record.name.startswith("swift.llm")] == []


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 3e-2)])
def test_dpo_gives_trls_losses_and_gives_nothing_up(one_process, tiny_model, tmp_path, caplog, tuner, dtype, tolerance):
    if dtype == "bfloat16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs a GPU with bfloat16")
    data = write_preferences(tmp_path / "pairs.jsonl")
    run = run_ours(one_process, data, tuner, rlhf_type="dpo", use_cpu=False, torch_dtype=dtype)
    assert [record.getMessage() for record in caplog.records if record.name.startswith("swift.llm")] == []
    expected = [line["loss"] for line in trained_by_trl(tiny_model, data, tuner, "dpo", {})]
    assert run.column("loss") == pytest.approx(expected, abs=tolerance)
