"""Vision-language training in one process, against transformers' Trainer and plain PEFT."""

import json
import shutil

import pytest
import torch
from jobs import assert_same_curves, assert_same_weights
from oracle import vision_collator, with_lora
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny_vision import FAMILIES
from transformers import AutoModelForImageTextToText, AutoProcessor

from swift.config.errors import UsageError

pytestmark = pytest.mark.slow


def loss_of(model, folder, data, rows=slice(None)):
    batch = vision_collator(AutoProcessor.from_pretrained(folder))(
        [*map(json.loads, data.read_text().splitlines())][rows]
    )
    with torch.no_grad():
        return model.eval()(**batch).loss.item()


def plain(folder):
    return AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_norms_equal_transformers_trainer(alone, case, family, tuning, caplog):
    flags, lines = case(family, tuning)
    assert_same_curves(alone.run(**flags), lines)
    assert ("Rows are padded" in caplog.text) == (family == "gemma3")


@pytest.mark.parametrize("flags", [{"attn_impl": "eager"}, {"gradient_checkpointing": True, "dataset_num_proc": 2}])
def test_padding_and_recomputing_change_nothing(alone, case, flags):
    own, lines = case("qwen3_vl", "full")
    assert_same_curves(alone.run(**own, **flags), lines)


def part_of(key):
    return "aligner" if "merger" in key else "vit" if "visual" in key else "llm"


@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        ({}, {"llm"}),
        ({"freeze_aligner": False, "freeze_llm": True}, {"aligner"}),
        ({"freeze_vit": False}, {"llm", "vit"}),
        ({"freeze_vit": False, "freeze_aligner": False, "vit_lr": 0}, {"llm", "aligner"}),
    ],
)
def test_only_the_parts_that_are_not_frozen_move(alone, vlm, flags, moved):
    before = load_file(vlm("qwen3_vl")["model"] / "model.safetensors")
    after = alone.run(tuner_type="full", max_steps=1, **flags).weights
    assert {part_of(key) for key in before if not torch.equal(before[key], after[key])} == moved
    adapter = alone.run(max_steps=1, **flags).weights
    assert {part_of(key) for key, value in adapter.items() if "lora_B" in key and value.any()} == moved
    assert not any("lm_head" in key for key in adapter)


def test_each_part_moves_at_its_own_rate(alone, vlm):
    rates = {"llm": 1e-3, "vit": 1e-4, "aligner": 1e-2}
    flags = {"learning_rate": 1e-3, "vit_lr": 1e-4, "aligner_lr": 1e-2, "freeze_vit": False, "freeze_aligner": False}
    before = load_file(vlm("qwen3_vl")["model"] / "model.safetensors")
    after = alone.run(tuner_type="full", max_steps=1, weight_decay=0, **flags).weights
    for part, rate in rates.items():  # Adam's first step has the size of the rate.
        step = max((after[key] - before[key]).abs().max() for key in before if part_of(key) == part)
        assert step == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "llava"])
def test_plain_peft_loads_lora_llm_with_its_tower_and_it_resumes(alone, vlm, family):
    base, data = vlm(family).values()
    flags = vlm(family) | {"tuner_type": "lora_llm", "val_dataset": data}
    run = alone.run(save_steps=2, **flags)
    assert any("lora_" not in key for key in run.weights)
    loaded = PeftModel.from_pretrained(plain(base), run.checkpoint)
    assert loss_of(loaded, run.checkpoint, data) == pytest.approx(run.column("eval_loss")[-1], abs=1e-4)
    assert_same_weights(alone.run(resume_from_checkpoint=run.folder / "checkpoint-2", **flags), run, tolerance=0)


@pytest.fixture(scope="module")
def foreign(vlm, tmp_path_factory):
    """A checkpoint as ms-swift leaves it, whose adapter reaches into the tower."""
    folder = tmp_path_factory.mktemp("foreign")
    targets = r"^(model\.language_model.*\.(q_proj|up_proj)|model\.visual.*\.qkv)$"
    model = with_lora(plain(vlm("qwen3_vl")["model"]), r=4, target_modules=targets, init_lora_weights=False)
    model.save_pretrained(folder)
    (folder / "trainer_state.json").write_text('{"global_step": 3, "max_steps": 5, "log_history": []}')
    return folder, model


@pytest.mark.parametrize(
    ("flags", "steps", "rows"),
    [
        ({"resume_only_model": True, "ignore_data_skip": True}, [1, 2, 3, 4, 5], slice(6)),
        ({"resume_only_model": True}, [4, 5], slice(6, 12)),
        ({"ignore_data_skip": True}, [4, 5], slice(6)),
        ({}, [4, 5], slice(6, 12)),
        (None, [1, 2, 3, 4, 5], slice(6)),
    ],
)
def test_a_run_starts_from_anothers_adapter(alone, vlm, foreign, flags, steps, rows, caplog):
    folder, model = foreign
    run = alone.run(**({"adapters": folder} if flags is None else {"resume_from_checkpoint": folder, **flags}))
    assert run.column("step") == steps
    assert run.column("loss")[0] == pytest.approx(loss_of(model, *vlm("qwen3_vl").values(), rows), abs=1e-4)
    before = load_file(folder / "adapter_model.safetensors")
    assert {key: torch.equal(value, before[key]) for key, value in run.weights.items()} == {
        key: "visual" in key for key in before
    }
    assert "--freeze_vit is true" in caplog.text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, key: tensors | {key: torch.zeros(0)}, "1 empty tensors, such as KEY"),
        (lambda tensors, key: tensors | {key: torch.zeros(4, 99)}, "KEY is (4, 99) in the adapter and (4, 32)"),
        (lambda tensors, key: {k: v for k, v in tensors.items() if k != key}, "KEY is absent in the adapter"),
        (lambda tensors, key: tensors | {key.replace(".0.", ".7."): torch.ones(4, 32)}, "layers.7.mlp"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_before_ranks_start(alone, foreign, tmp_path, damage, cause):
    folder = shutil.copytree(foreign[0], tmp_path / "adapter")
    tensors = load_file(foreign[0] / "adapter_model.safetensors")
    save_file(damage(tensors, key := min(tensors)), folder / "adapter_model.safetensors")
    with pytest.raises(UsageError) as caught:
        alone.run(adapters=folder, nproc_per_node=10_000, output_dir=tmp_path / "run")
    assert cause.replace("KEY", key) in str(caught.value)
    assert not (tmp_path / "run").exists()


def test_an_adapter_of_another_architecture_is_refused(alone, foreign, tiny_model, uneven_chats):
    with pytest.raises(UsageError, match="does not fit --model"):
        alone.run(adapters=foreign[0], model=tiny_model, dataset=uneven_chats)


def test_an_adapter_with_the_module_names_of_older_transformers_is_renamed(alone, vlm, tmp_path):
    base, data = vlm("qwen2_5_vl").values()
    model = with_lora(plain(base), target_modules=["q_proj"], init_lora_weights=False)
    model.save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({key.replace("language_model.", ""): value.clone() for key, value in load_file(path).items()}, path)
    run = alone.run(**vlm("qwen2_5_vl"), adapters=tmp_path, max_steps=1)
    assert run.column("loss") == pytest.approx([loss_of(model, base, data, slice(6))], abs=1e-4)
