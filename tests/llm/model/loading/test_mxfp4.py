"""A model that is stored in MXFP4 trains and merges as transformers' own dequantized copy of it does."""

import json

import pytest
import torch
from jobs import ENGINES, assert_same_curves
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model, tiny_causal_lm
from transformers import AutoModelForCausalLM, Mxfp4Config

from swift import ExportArguments, export_main
from swift.config.errors import UsageError
from swift.llm.model.loading.load import load_model
from swift.llm.model.loading.source import find_model

FLAGS = {"max_steps": 2}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The scales lie in another file than their blocks."""
    sizes = {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    folder = save_tiny_model(tmp_path_factory.mktemp("mxfp4"), tiny_causal_lm("gpt_oss", **sizes))
    first, second = load_file(folder / "model.safetensors"), {}
    for name in [name for name in first if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = first.pop(name).shape
        first[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        second[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    (folder / "model.safetensors").unlink()
    files = {"model-1.safetensors": first, "model-2.safetensors": second}
    for file, tensors in files.items():
        save_file(tensors, folder / file, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": {key: file for file, tensors in files.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def plain(packed, tmp_path_factory):
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    return save_tiny_model(tmp_path_factory.mktemp("plain"), AutoModelForCausalLM.from_pretrained(packed, **options))


def test_lora_trains_and_merges(one_process, packed, plain, caplog):
    run = one_process.run(model=packed, **FLAGS)
    assert "dequantized as it loads" in caplog.text
    assert_same_curves(run, one_process.run(model=plain, **FLAGS).result["log_history"][:2])
    export_main(ExportArguments(adapters=run.checkpoint, merge_lora=True, torch_dtype="float32"))
    merged = AutoModelForCausalLM.from_pretrained(f"{run.checkpoint}-merged")
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(plain), run.checkpoint).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())


@pytest.mark.full
def test_an_adapter_of_the_experts_is_merged_into_the_dequantized_weights(one_process, packed, plain):
    run = one_process.run(model=packed, target_modules=["gate_up_proj", "down_proj"], **FLAGS)
    folder = export_main(ExportArguments(adapters=run.checkpoint, merge_lora=True, torch_dtype="float32"))
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(plain), run.checkpoint).merge_and_unload()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected.state_dict())


@pytest.mark.full
def test_full_training_saves_a_plain_model(one_process, packed, plain):
    runs = [one_process.run(model=model, tuner_type="full", **FLAGS) for model in (packed, plain)]
    torch.testing.assert_close(*(AutoModelForCausalLM.from_pretrained(run.checkpoint).state_dict() for run in runs))
    assert "quantization_config" not in (runs[0].checkpoint / "config.json").read_text()


def test_blocks_without_their_scales_are_named(packed, tmp_path):
    (tmp_path / "config.json").symlink_to(packed / "config.json")
    (tmp_path / "model.safetensors").symlink_to(packed / "model-1.safetensors")
    with pytest.raises(UsageError, match="needs blocks and scales"):
        load_model(find_model(str(tmp_path)), torch.float32, None, to_train=True)


@pytest.mark.full
def test_qlora_quantizes_the_dequantized_weights(one_process, packed, plain):
    runs = [one_process.run(model=model, quant_method="bnb", quant_bits=4, **FLAGS) for model in (packed, plain)]
    assert_same_curves(runs[0], runs[1].result["log_history"][:2])


@pytest.mark.slow
@pytest.mark.full
class TestTwoRanks:
    def test_sharded_engines_train_it(self, two_ranks, one_process, packed, plain):
        expected = one_process.run(model=plain, **FLAGS).result["log_history"][:2]
        jobs = two_ranks(model=packed)
        for engine in ("zero3", "fsdp"):
            assert_same_curves(jobs.run(**FLAGS, **ENGINES[engine]), expected)
