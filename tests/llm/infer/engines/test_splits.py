import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift.cli.main import main
from swift.config.errors import UsageError
from swift.llm.infer.engines.splits import EngineLayout, check_split, working_layouts

QWEN_72B = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 29568}
GPTQ = {"quant_method": "gptq", "group_size": 128, "desc_act": False}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GROUPS = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"group_size": 128}}}}
ROWS = GROUPS | {"config_groups": {"all": {"weights": {"group_size": None, "block_structure": None}}}}
TOWER = {"vision_config": {"num_attention_heads": 12}}


def model_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_a_cut_group_is_refused_from_llama_factorys_yaml_with_nothing_heavy_imported(tmp_path):
    model = model_of(tmp_path, QWEN_72B | {"quantization_config": GPTQ})
    settings = "template: qwen\ninfer_backend: vllm\nvllm_maxlen: 4096\nvllm_enforce_eager: true\nvllm_gpu_util: 0.9"
    (tmp_path / "api.yaml").write_text(f"model_name_or_path: {model}\n{settings}\n")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "swift",
        "deploy",
        tmp_path / "api.yaml",
        "--tensor_parallel_size=2",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "29,568 / 2 = 14,784 is no multiple of its GPTQ groups of 128" in done.stderr
    assert "--vllm_tensor_parallel_size 1 --vllm_pipeline_parallel_size 2" in done.stderr
    assert "groups of 64, or after padding the MLP width to 29,696" in done.stderr
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "transformers", "ray"}


@pytest.mark.parametrize(
    ("changes", "layout", "verdict"),
    [
        ({}, EngineLayout(16), None),
        ({}, EngineLayout(3), "64 attention heads"),
        ({"num_attention_heads": 48, "num_key_value_heads": 8}, EngineLayout(6), "key-value heads"),
        ({"intermediate_size": 1001}, EngineLayout(2), "MLP width 1,001"),
        ({"quantization_config": GPTQ}, EngineLayout(1, 7), None),
        ({"quantization_config": GPTQ | {"group_size": 64}}, EngineLayout(2), None),
        ({"quantization_config": GPTQ | {"group_size": -1, "desc_act": True}}, EngineLayout(8), None),
        ({"quantization_config": GPTQ | {"desc_act": True}}, EngineLayout(1), "desc_act"),
        ({"quantization_config": FP8}, EngineLayout(2), "FP8 blocks"),
        ({"quantization_config": GROUPS}, EngineLayout(2), "quantization groups of 128"),
        ({"quantization_config": GROUPS | {"ignore": ["visual.mlp.down_proj"]}}, EngineLayout(2), "groups of 128"),
        ({"quantization_config": ROWS}, EngineLayout(8), None),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, EngineLayout(2), "bitsandbytes"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, EngineLayout(1, 2), None),
        ({"model_type": "llava", **TOWER}, EngineLayout(8), "tower's 12 heads"),
        ({"model_type": "qwen2_5_vl", **TOWER}, EngineLayout(8), None),
        ({"model_type": "idefics3"}, EngineLayout(1, 2), "no pipeline stages"),
    ],
)
def test_only_what_is_certain_to_fail_is_refused(changes, layout, verdict):
    if verdict is None:
        assert check_split(QWEN_72B | changes, layout) == []
    else:
        with pytest.raises(UsageError, match=verdict):
            check_split(QWEN_72B | changes, layout)


def test_experts_give_only_a_doubt():
    config = QWEN_72B | {"num_experts": 64, "moe_intermediate_size": 768, "quantization_config": FP8}
    assert "may refuse" in check_split(config, EngineLayout(4))[0]


@given(st.integers(1, 64), st.integers(1, 8), st.integers(1, 300))
def test_every_layout_on_offer_uses_all_devices_and_cuts_nothing(devices, heads, groups):
    config = {
        "num_attention_heads": heads,
        "head_dim": 128,
        "intermediate_size": 128 * groups,
        "quantization_config": GPTQ,
    }
    layouts = working_layouts(config, devices)
    assert EngineLayout(1, 1, devices) in layouts
    assert all(one.devices == devices and heads % one.tensor == groups % one.tensor == 0 for one in layouts)


@pytest.mark.parametrize(
    ("count", "code", "words"), [(8, 0, "1 replica of"), (16, 0, "2 replicas of"), (12, 2, "12 devices")]
)
def test_the_rank_count_is_the_total_of_devices(tmp_path, monkeypatch, capfd, count, code, words):
    monkeypatch.setenv("NPROC_PER_NODE", str(count))
    flags = (
        "--infer_backend vllm --val_dataset data.jsonl --gpu_memory_utilization 0.9 --tensor-parallel-size 8 --dry_run"
    )
    assert (
        main(
            ["infer", "--model", model_of(tmp_path, QWEN_72B), *flags.split(), "--limit_mm_per_prompt", '{"image": 1}']
        )
        == code
    )
    assert words in "".join(capfd.readouterr())


def test_an_adapter_that_vllm_cannot_load_is_refused_with_the_way_out(train, capfd):
    assert main(["infer", "--adapters", str(train(use_dora=True)), "--infer_backend", "vllm", "--dry_run"]) == 2
    assert "uses DoRA. Add --merge_lora true" in capfd.readouterr().err
