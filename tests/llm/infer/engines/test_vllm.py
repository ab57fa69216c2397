"""Against real vLLM, which SWIFT_TEST_VLLM names."""

import json
import os

import pytest
import tiny
import tiny_vision
import torch
from answers import deployed, greedy, greedy_about_images, read_lines, responses
from commands import swift
from network import machines, needs_root
from peft import PeftModel
from safetensors.torch import save_file
from tiny import save_tiny_model, tiny_causal_lm, write_rows
from toy_models import chat, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

VLLM = os.environ.get("SWIFT_TEST_VLLM")
FLAGS = ["--infer_backend=vllm", "--max_new_tokens=4", "--vllm_enforce_eager", "--torch_dtype=float32"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.vllm,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not VLLM, reason="set SWIFT_TEST_VLLM"),
]


@pytest.fixture(autouse=True)
def _sizes_that_its_kernels_take(monkeypatch):
    monkeypatch.setenv("SWIFT_VLLM", VLLM)
    for name, size in {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}.items():
        monkeypatch.setitem(tiny.SIZES, name, size)
    monkeypatch.setitem(tiny_vision.TOWER, "hidden_size", 64)


def about_images(folder, count):
    for number in range(3):
        tiny_vision.noise(32 * (number + 1), 64, seed=number).save(folder / f"{number}.png")
    kinds = [chat("<image>What?", images=[str(folder / f"{number}.png")]) for number in range(3)] + [chat("No image")]
    return kinds, write_rows(folder / "data.jsonl", [kinds[number % 4] for number in range(count)])


def test_an_adapter_answers_as_in_peft(train, tmp_path):
    base = save_tiny_model(tmp_path / "base", tiny_causal_lm())
    adapter, tokenizer = train(model=base, lora_rank=24), AutoTokenizer.from_pretrained(base)
    model, hello = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter),
        chat("Hello")["messages"],
    )
    with deployed(f"--adapters=tuned={adapter}", *FLAGS, cwd=tmp_path, timeout=600) as client:
        tuned, plain = (
            client.chat.completions.create(model=name, messages=hello, logprobs=True, top_logprobs=2)
            for name in ("tuned", "base")
        )
    assert tuned.choices[0].message.content == greedy(model, tokenizer, hello, 4)
    with model.disable_adapter():
        assert (
            plain.choices[0].message.content == greedy(model, tokenizer, hello, 4) != tuned.choices[0].message.content
        )
    assert [len(token.top_logprobs) for token in tuned.choices[0].logprobs.content] == [
        2
    ] * tuned.usage.completion_tokens


def test_an_int8_model_scores_as_its_arithmetic_does_in_torch(tmp_path):
    def rounded(values, steps):
        scale = values.abs().amax(-1, keepdim=True) / steps
        return (values / scale).round(), scale

    model, tokenizer, hello = tiny_causal_lm().requires_grad_(False), toy_tokenizer("chatml"), chat("Hello")
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            whole, scale = rounded(layer.weight, 63)  # Without VNNI, sums of larger products saturate.
            weights |= {f"{name}.weight": whole.to(torch.int8), f"{name}.weight_scale": scale}
            layer.weight.copy_(whole * scale)
            layer.register_forward_pre_hook(lambda _, inputs: torch.mul(*rounded(inputs[0], 127)))
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((save_tiny_model(folder := tmp_path / "model", model) / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": group | {"targets": ["Linear"]}},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")

    data = write_rows(tmp_path / "rows.jsonl", [hello])
    swift(
        "infer",
        "--model",
        folder,
        "--val_dataset",
        data,
        "--result_path=out",
        "--logprobs",
        *FLAGS,
        cwd=tmp_path,
        timeout=600,
    )

    (line,) = read_lines(tmp_path / "out")
    inputs = tokenizer.apply_chat_template(hello["messages"], add_generation_prompt=True, return_tensors="pt")
    best = model(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert line["response"] == greedy(model, tokenizer, hello["messages"], 4)
    assert line["logprobs"]["content"][0]["logprob"] == pytest.approx(best, abs=1e-3)


def test_tensor_parallel_on_ranks_counted_by_nproc_per_node(tmp_path):
    model, (kinds, data) = tiny_vision.save_tiny_vlm(tmp_path / "model", "qwen2_5_vl"), about_images(tmp_path, 1100)
    words = [
        "--val_dataset",
        data,
        "--gpu_memory_utilization=0.1",
        "--limit_mm_per_prompt",
        '{"image": 1}',
        "--tensor_parallel_size=2",
    ]
    swift(
        "infer",
        "--model",
        model,
        *words,
        *FLAGS,
        cwd=tmp_path,
        env={"NPROC_PER_NODE": "2", "MAX_PIXELS": "602112"},
        timeout=800,
    )
    assert responses(*tmp_path.glob("result/model/infer_result/*.jsonl")) == greedy_about_images(model, kinds, 4) * 275


def test_tensor_parallel_from_a_checkpoint_merged_by_export(train, tmp_path):
    model, (kinds, data) = tiny_vision.save_tiny_vlm(tmp_path / "model", "qwen2_5_vl"), about_images(tmp_path, 1100)
    checkpoint = train(model=model, dataset=tiny_vision.write_mixed_rows(tmp_path, video=False))
    swift("export", "--adapters", checkpoint, "--merge_lora", "--output_dir=merged", cwd=tmp_path)
    words = f"--model {model} --val_dataset {data} --max_length 8192 --ckpt_dir merged --result_path out.jsonl"
    limits = {"MIN_PIXELS": "256", "MAX_PIXELS": "1003520"}
    swift(
        "infer",
        *words.split(),
        "--tensor-parallel-size=2",
        "--attn_impl=flash_attn",
        *FLAGS,
        cwd=tmp_path,
        env=limits,
        timeout=800,
    )
    assert responses(tmp_path / "out.jsonl") == greedy_about_images(tmp_path / "merged", kinds, 4) * 275


@needs_root
def test_an_image_passes_through_pipeline_stages_on_two_nodes(tmp_path):
    model, (kinds, data) = tiny_vision.save_tiny_vlm(tmp_path / "model", "internvl"), about_images(tmp_path, 4)
    words = [
        "infer",
        "--model",
        model,
        "--val_dataset",
        data,
        "--result_path=out.jsonl",
        "--pipeline_parallel_size=2",
        *FLAGS,
    ]
    with machines(2) as nodes:
        common = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": nodes[0].ip}
        commands = [
            node.swift(*words, cwd=tmp_path, env=common | {"NODE_RANK": str(rank)}) for rank, node in enumerate(nodes)
        ]
        assert [command.finish(800) for command in commands] == [0, 0], commands[0].err
    assert responses(tmp_path / "out.jsonl") == greedy_about_images(model, kinds, 4)
