import json
import math

import pytest
import torch
from jobs import STEPS, assert_same_curves, assert_same_weights
from oracle import mean_loss
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import save_tiny_model, tiny_causal_lm, write_rows, write_uneven_chats
from toy_models import chat
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift.config.errors import UsageError
from swift.llm.train.loop import DivergedError
from swift.ray import WorkerError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_losses_and_norms_equal_transformers_trainer(reference_runs, trainer_runs, tuner):
    assert_same_curves(reference_runs[tuner], trainer_runs[tuner][1])


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_plain_libraries_load_the_checkpoint(reference_runs, trainer_runs, tiny_model, uneven_chats, tuner):
    checkpoint = reference_runs[tuner].checkpoint
    if tuner == "lora":
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), checkpoint)
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    expected = mean_loss(trainer_runs[tuner][0], tokenizer, uneven_chats)
    assert mean_loss(model, tokenizer, uneven_chats) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        {"gradient_checkpointing": True},
        {"attn_impl": "eager"},
        {"attn_impl": "flash_attn"},
        {"max_tokens_per_micro_batch": 1},
        {"max_tokens_per_micro_batch": None, "dataloader_num_workers": 0},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "optim": "adamw_torch"},
        {"deepspeed": "zero0"},
    ],
    ids=str,
)
def test_speed_and_memory_flags_do_not_change_the_losses(one_process, trainer_runs, flags):
    assert_same_curves(one_process.run(**flags), trainer_runs["lora"][1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_resumed_run_equals_an_uninterrupted_one_exactly(one_process, tuner, dtype):
    flags = {"tuner_type": tuner, "torch_dtype": dtype, "lora_dropout": 0.3, "train_dataloader_shuffle": True}
    whole = one_process.run(save_steps=3, logging_steps=2, **flags)
    resumed = one_process.run(resume_from_checkpoint=whole.folder / "checkpoint-3", logging_steps=2, **flags)
    assert resumed.column("loss") == whole.column("loss")
    assert all(math.isfinite(norm) for norm in whole.column("grad_norm"))
    assert_same_weights(resumed, whole, tolerance=0)
    assert {tensor.dtype for tensor in whole.weights.values()} == {
        getattr(torch, dtype if tuner == "full" else "float32")
    }


def test_resuming_in_place_logs_each_step_once_and_loses_nothing(one_process):
    first = one_process.run(save_steps=2)
    one_process.run(save_steps=2, output_dir=first.folder, resume_from_checkpoint=first.folder / "checkpoint-2")
    lines = [json.loads(line) for line in (first.folder / "logging.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines[:-1]] == [1, 2, 3, 4, 5]
    replaced = sorted(path.name for path in (first.folder / "replaced").iterdir())
    assert replaced == ["1-checkpoint-4", "1-checkpoint-5", "1-logging.jsonl"]


def test_a_resume_names_what_changed(one_process, reference_runs, tmp_path, capfd):
    other = write_uneven_chats(tmp_path / "other.jsonl", rows=13, seed=1)
    checkpoint = reference_runs["lora"].folder / "checkpoint-4"
    one_process.run(resume_from_checkpoint=checkpoint, dataset=other, learning_rate=1e-3, gradient_accumulation_steps=2)
    notes = capfd.readouterr().err
    assert "--learning_rate was 0.002; the training data was different" in notes
    assert "keeps the checkpoint's 6 rows" in notes
    with pytest.raises(UsageError, match="--tuner_type lora"):
        one_process.run(resume_from_checkpoint=checkpoint, tuner_type="full")


def test_validation_loss_is_the_mean_over_trained_tokens(one_process, trainer_runs, tiny_model, tmp_path):
    held_out = write_uneven_chats(tmp_path / "val.jsonl", rows=5, seed=3)
    run = one_process.run(val_dataset=held_out, eval_steps=2, per_device_eval_batch_size=2)
    assert [line["step"] for line in run.result["log_history"] if "eval_loss" in line] == [2, 4, 5]
    expected = mean_loss(trainer_runs["lora"][0], AutoTokenizer.from_pretrained(tiny_model), held_out)
    assert run.column("eval_loss")[-1] == pytest.approx(expected, abs=1e-4)
    assert_same_curves(run, trainer_runs["lora"][1])


def test_the_run_folder_has_ms_swifts_layout(one_process, tmp_path):
    flags = {"add_version": True, "output_dir": tmp_path, "report_to": "tensorboard", "split_dataset_ratio": 0.2}
    one_process.run(**flags, max_steps=1)
    run = one_process.run(**flags, save_steps=1, save_total_limit=2, learning_rate=0)
    folder = run.checkpoint.parent
    assert [path.name[:3] for path in sorted(tmp_path.iterdir())] == ["v0-", "v1-"]
    # Nothing is learned at rate 0, so the first checkpoint stays the best, and is spared.
    assert {path.name for path in folder.iterdir()} == {
        *("args.json", "logging.jsonl", "val_dataset.jsonl", "runs", "images", "logs"),
        *("checkpoint-1", "checkpoint-5", "last-checkpoint"),
    }
    assert (folder / "last-checkpoint").resolve() == run.checkpoint
    assert (folder / "images" / "train_loss.png").read_bytes().startswith(b"\x89PNG")
    board = EventAccumulator(str(folder / "runs")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(run.column("loss"))
    last = json.loads((folder / "logging.jsonl").read_text().splitlines()[-1])
    assert (last["global_step"], last["best_model_checkpoint"]) == (STEPS, str(folder / "checkpoint-1"))
    assert json.loads((run.checkpoint / "args.json").read_text())["torch_dtype"] == "float32"


def test_nine_rows_at_batch_four_make_nine_updates_in_three_epochs(one_process, tmp_path):
    data = write_uneven_chats(tmp_path / "nine.jsonl", rows=9)
    flags = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": -1}
    run = one_process.run(dataset=data, save_strategy="epoch", **flags)
    assert run.column("epoch")[2::3] == [1, 2, 3]
    assert sorted(path.name for path in run.folder.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (3, 6, 9)]


def test_steps_that_are_never_finite_stop_the_run(one_process, tmp_path):
    model = tiny_causal_lm()
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(DivergedError, match="3 steps in a row"):
        one_process.run(model=save_tiny_model(tmp_path, model))


@pytest.mark.parametrize(
    ("model_type", "options", "flags"),
    [
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, {}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
            {"target_modules": ["q_proj", "gate_proj", "up_proj"]},
        ),
        ("mamba", {"sizes": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2}}, {"max_length": 40}),
        ("gpt2", {"sizes": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}}, {"max_length": 2048}),
    ],
    ids=["experts", "named-experts", "state-space", "few-positions"],
)
def test_default_lora_trains_other_architectures(one_process, tmp_path, model_type, options, flags):
    base = save_tiny_model(tmp_path, tiny_causal_lm(model_type, **options))
    run = one_process.run(model=base, lora_dropout=0.05, max_steps=2, **flags)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.checkpoint)
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


def test_a_deepspeed_file_stands_for_flags_that_are_not_given(one_process):
    config = {"bf16": {"enabled": True}, "train_batch_size": 4, "gradient_clipping": 0.5}
    run = one_process.run(deepspeed=config, gradient_accumulation_steps=None, max_steps=1)
    args = json.loads((run.folder / "args.json").read_text())
    assert (args["torch_dtype"], args["gradient_accumulation_steps"], args["max_grad_norm"]) == ("bfloat16", 4, 0.5)


def test_a_refused_job_leaves_no_run_folder(one_process, tmp_path):
    data = write_rows(tmp_path / "long.jsonl", [chat("a" * 50, "b")])
    with pytest.raises(UsageError, match="No usable row"):
        one_process.run(dataset=data, max_length=8, add_version=True, output_dir=tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"target_modules": ["q_proj", "v_prj"]}, "v_prj matches no module"),
        ({"model": "./no/such/model"}, "no such folder"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"deepspeed": "zero4"}, "zero3_offload"),
        ({"deepspeed": {"gradient_clipping": 5}, "max_grad_norm": 2}, "--max_grad_norm"),
        ({"deepspeed": {"optimizer": {"type": "Lamb"}}}, "optimizer.type"),
        ({"resume_from_checkpoint": "."}, "manifest.json"),
        ({"ray_address": "auto"}, "needs --use_ray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_name_their_cause(one_process, flags, cause):
    with pytest.raises(UsageError, match=cause):
        one_process.run(**flags)


def test_an_exception_in_one_process_gets_the_same_report_as_on_ranks(one_process, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "get_total_norm", lambda *_: 1 / 0)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        one_process.run(output_dir=tmp_path)
    failure = json.loads((tmp_path / "failure.json").read_text())
    assert (failure["kind"], failure["suspects"]) == ("rank_error", [0])
    assert failure["ranks"][0]["stack"][0].endswith("in <lambda>")
