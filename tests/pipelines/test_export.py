import pytest
import torch
from peft import PeftModel
from tiny import save_tiny_model, tiny_causal_lm
from tiny_vision import save_tiny_vlm, write_mixed_rows
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from swift import export_main
from swift.cli.main import main
from swift.llm.model.adapters import merge
from swift.system.files import draft_folder

IDS = torch.arange(20, 60)[None]
VARIANTS = {
    "plain": {},
    "dora": {"use_dora": True, "use_rslora": True},
    "pissa": {"init_weights": "pissa"},
    "tied head": {"modules_to_save": ["lm_head"]},
    "tied embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "new tokens": {"new_special_tokens": ["<cat>"]},
    "experts": {},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_merged_folder_gives_the_logits_of_peft(train, tiny_model, tmp_path, variant):
    if variant == "experts":
        tiny_model = save_tiny_model(
            tmp_path / "base",
            tiny_causal_lm("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
        )
    checkpoint = train(model=tiny_model, **VARIANTS[variant])
    folder = export_main(f"--adapters {checkpoint} --merge_lora --max_shard_size 40KB".split())
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    base.resize_token_embeddings(len(AutoTokenizer.from_pretrained(folder)))
    merged, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert len([*folder.glob("*.safetensors")]) > 1
    torch.testing.assert_close(
        merged(IDS).logits, PeftModel.from_pretrained(base, checkpoint)(IDS).logits, atol=1e-4, rtol=0
    )


def test_a_tower_that_was_trained_in_full_is_merged_too(train, tmp_path):
    model = save_tiny_vlm(tmp_path / "base", "qwen2_5_vl")
    checkpoint = train(
        model=model, dataset=write_mixed_rows(tmp_path, video=False), tuner_type="lora_llm", max_pixels=4096
    )
    folder = export_main([f"--adapters={checkpoint}", "--merge_lora"])
    expected = PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(model), checkpoint
    ).merge_and_unload()
    torch.testing.assert_close(AutoModelForImageTextToText.from_pretrained(folder).state_dict(), expected.state_dict())
    assert AutoProcessor.from_pretrained(folder).image_processor.size["longest_edge"] == 4096


def test_a_target_is_whole_or_as_it_was(adapter, tmp_path, monkeypatch):
    (target := tmp_path / "merged").mkdir()
    for name in ("notes.txt", "model-00009-of-00009.safetensors"):
        (target / name).write_text("old")
    words = ["export", f"--adapters={adapter}", "--merge_lora", f"--output_dir={target}"]
    assert main(words) == 2
    assert main([*words[:3], f"--output_dir={adapter.parent}", "--exist_ok"]) == 2
    with monkeypatch.context() as patch:
        patch.setattr(merge, "save_file", lambda *_, **__: open("/dev/full", "wb", buffering=0).write(b"x"))  # noqa: SIM115
        assert main([*words, "--exist_ok"]) == 1
    assert (len([*tmp_path.iterdir()]), len([*target.iterdir()])) == (1, 2)
    assert main([*words, "--exist_ok"]) == 0
    assert (target / "notes.txt").read_text() == "old"
    assert [path.name for path in target.glob("*.safetensors")] == ["model.safetensors"]


def test_the_draft_of_a_killed_export_is_removed_and_that_of_a_running_one_is_not(adapter, tmp_path):
    target = tmp_path / "merged[1]"
    with draft_folder(target) as running:
        (killed := tmp_path / ".merged[1].0123abcd.partial").mkdir()
        (killed / "1").write_text("half a shard")
        killed.with_suffix(".lock").touch()
        export_main([f"--adapters={adapter}", "--merge_lora", f"--output_dir={target}"])
        assert {*tmp_path.iterdir()} == {target, running, running.with_suffix(".lock")}
