"""All but bitsandbytes need the extra `quantize`."""

import json
import os
import re
import signal
import sys
from importlib.util import find_spec

import pytest
import tiny
import tiny_vision
import torch
from answers import greedy, read_lines, responses
from commands import Command
from oracle import labelled_rows, mean_loss, vision_collator
from peft import PeftModel
from safetensors.torch import load_file
from tiny import save_tiny_model, tiny_causal_lm, write_rows, write_uneven_chats
from toy_models import chat
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
)

from swift import export_main, infer_main, rlhf_main
from swift.cli.main import main
from swift.llm.infer.engines.splits import tensor_parallel_sizes
from swift.llm.infer.supervision.faults import EngineError
from swift.llm.quantization import quantizer, scheme

needs_extra = pytest.mark.skipif(not find_spec("llmcompressor"), reason="needs the extra `quantize`")
full = pytest.mark.full
VLLM = os.environ.get("SWIFT_TEST_VLLM")
METHODS = ["bnb", *(pytest.param(name, marks=[needs_extra, full]) for name in ("fp8", "gptq", "awq"))]
EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
}


@pytest.fixture
def validation(tmp_path):
    return write_uneven_chats(tmp_path / "validation.jsonl", rows=4, seed=1)


@pytest.fixture
def export(tmp_path, capsys):
    """Returns the folder, and what was printed."""

    def run(method, *words):
        calibration = ["--group_size=16", "--quant_n_samples=6"] if method in ("gptq", "awq") else []
        capsys.readouterr()
        target = f"--output_dir={tmp_path / 'out'}"
        folder = export_main([f"--quant_method={method}", target, *calibration, *map(str, words)])
        return folder, "".join(capsys.readouterr())

    return run


@pytest.fixture
def calibrated_on(monkeypatch):
    """Collects the rows that reach the quantizer."""
    seen, write = [], quantizer.Quantizer.write
    monkeypatch.setattr(
        quantizer.Quantizer,
        "write",
        lambda self, source, rows, *rest: seen.extend(rows) or write(self, source, rows, *rest),
    )
    return seen


def printed_losses(text):
    return tuple(map(float, re.search(r"eval_loss +(\S+) before, (\S+) after", text).groups()))


def loaded(folder, auto_class=AutoModelForCausalLM, **options):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def quantized_layers(folder):
    weights = load_file(folder / "model.safetensors")
    packed = (name for name, weight in weights.items() if weight.element_size() == 1 or "packed" in name)
    return {name.partition(".weight")[0] for name in packed}


def with_system(path, system):
    rows = [{"messages": [{"role": "system", "content": system}, *row["messages"]]} for row in read_lines(path)]
    return write_rows(path.with_name("with_system.jsonl"), rows)


@pytest.mark.parametrize("method", METHODS)
def test_an_adapters_losses_and_sizes_are_those_of_transformers(method, export, adapter, tiny_model, validation):
    folder, text = export(method, "--adapters", adapter, "--val_dataset", validation)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    original = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), adapter)
    before = mean_loss(original, tokenizer, with_system(validation, "Be brief."))
    # The exported template adds the training's system prompt by itself.
    after = mean_loss(loaded(folder), AutoTokenizer.from_pretrained(folder), validation)
    assert printed_losses(text) == pytest.approx((before, after), abs=2e-4)
    assert 0 < abs(after - before) < 0.3
    assert len(quantized_layers(folder)) == 2 * 7
    share = (folder / "model.safetensors").stat().st_size / (tiny_model / "model.safetensors").stat().st_size
    assert f"after ({share:.0%})" in text
    config = json.loads((folder / "config.json").read_text())
    assert f"tensor parallel {', '.join(map(str, tensor_parallel_sizes(config)))} in vLLM" in text
    assert {path.name for path in folder.parent.iterdir() if path.name.startswith(".")} == set()


@full
@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_swift_infer_gives_the_answers_of_transformers(method, export, adapter, tmp_path):
    folder, _ = export(method, "--adapters", adapter)
    data = write_rows(tmp_path / "questions.jsonl", rows := [chat("abc"), chat("fed fed")])
    words = f"--model {folder} --val_dataset {data} --result_path {tmp_path}/answers --max_new_tokens 8 --temperature 0"
    infer_main([*words.split(), "--max_batch_size=1"])
    model, tokenizer = loaded(folder), AutoTokenizer.from_pretrained(folder)
    assert responses(tmp_path / "answers") == [greedy(model, tokenizer, row["messages"]) for row in rows]


@full
@needs_extra
def test_a_run_is_calibrated_on_its_training_rows_and_validated_on_the_others(
    export, train, tiny_model, uneven_chats, calibrated_on
):
    checkpoint = train(system="Be brief.", split_dataset_ratio=0.3, tuner_type="full")
    _, text = export("gptq", "--model", checkpoint, "--quant_n_samples=100")
    tokenizer, held_out = AutoTokenizer.from_pretrained(tiny_model), checkpoint.parent / "val_dataset.jsonl"
    everything, held = (
        {tuple(row["input_ids"]) for row in labelled_rows(tokenizer, with_system(path, "Be brief."))}
        for path in (uneven_chats, held_out)
    )
    assert held
    assert {tuple(row.sequences[0].ids.tolist()) for row in calibrated_on} == everything - held
    logged = [line["eval_loss"] for line in read_lines(checkpoint.parent / "logging.jsonl") if "eval_loss" in line]
    assert printed_losses(text)[0] == pytest.approx(logged[-1], abs=2e-4)


@full
@needs_extra
def test_a_row_that_the_data_repeats_is_not_on_both_sides(export, tiny_model, calibrated_on, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [chat("a", "b"), chat("c", "d")] * 4)
    export("gptq", "--model", tiny_model, "--dataset", data)
    assert len(calibrated_on) == 4
    assert len({row.sequences[0].ids.tobytes() for row in calibrated_on}) == 1


@full
@needs_extra
def test_the_batch_size_does_not_change_the_weights(export, tiny_model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [chat(a * n, "ab") for a in "abcd" for n in (3, 20)])
    words = "--model", tiny_model, "--dataset", data, "--exist_ok"
    alone, together = (printed_losses(export("gptq", *words, f"--quant_batch_size={size}")[1])[1] for size in (1, -1))
    assert alone == pytest.approx(together, abs=1e-3)


@full
@needs_extra
@pytest.mark.parametrize("family", [*EXPERTS, "olmo2", "gemma3_text"])
def test_awq_moves_scales_only_where_that_changes_nothing(family, export, uneven_chats, tmp_path):
    """With 8 bits, any larger difference comes from a router or a residual stream that saw the scales."""
    options = EXPERTS[family] | {"num_experts_per_tok": 4} if family in EXPERTS else {}
    original = tiny_causal_lm(family, **options)
    for name, weight in original.named_parameters():
        if "norm" in name:  # Uneven activations make AWQ choose uneven scales.
            weight.data.uniform_(0.1, 2)
    source = save_tiny_model(tmp_path / "base", original)
    folder, _ = export("awq", "--model", source, "--dataset", uneven_chats, "--quant_bits=8")
    ids = torch.arange(20, 60)[None]
    expected, result = original.eval()(ids).logits, loaded(folder)(ids).logits
    assert (result - expected).norm() / expected.norm() < 0.04
    names = quantized_layers(folder)
    assert sum(".experts." in name for name in names) == (2 * 4 * 3 if options else 0)
    assert not any(name.endswith(("gate", "lm_head")) for name in names)


@full
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "llava"])
@pytest.mark.parametrize("method", METHODS)
def test_a_tower_keeps_its_weights_and_images_count_in_the_loss(method, family, export, tmp_path):
    source, data = tiny_vision.save_tiny_vlm(tmp_path / "base", family), tiny_vision.write_mixed_rows(tmp_path, False)
    validation = write_rows(tmp_path / "validation.jsonl", rows := read_lines(data)[:2])
    folder, text = export(
        method,
        "--model",
        source,
        "--dataset",
        data,
        "--val_dataset",
        validation,
        *(["--quant_n_samples=10"] if method in ("gptq", "awq") else []),
    )
    batch = vision_collator(AutoProcessor.from_pretrained(folder))(rows)
    expected = [loaded(one, AutoModelForImageTextToText)(**batch).loss.item() for one in (source, folder)]
    assert printed_losses(text) == pytest.approx(expected, abs=2e-4)
    was, now = (load_file(one / "model.safetensors") for one in (source, folder))
    kept = [name for name in was if re.search("vis|projector|lm_head", name)]
    assert all(torch.equal(was[name], now[name]) for name in kept)
    assert len(quantized_layers(folder)) == 2 * (4 if "moe" in family else 7)
    assert ("experts keep their full size" in text) == ("moe" in family)


@full
@pytest.mark.slow
@pytest.mark.parametrize("method", ["bnb", pytest.param("gptq", marks=needs_extra)])
def test_a_reward_model_is_measured_on_its_pairs(method, export, tiny_model, tmp_path):
    pairs = [chat("abc" * n, "yes" * n, rejected_response="no" * n) for n in range(1, 9)]
    data, validation = write_rows(tmp_path / "pairs.jsonl", pairs[:6]), write_rows(tmp_path / "val.jsonl", pairs[6:])
    words = f"--rlhf_type rm --model {tiny_model} --dataset {data} --val_dataset {validation} --max_steps 1"
    summary = rlhf_main([*words.split(), f"--output_dir={tmp_path / 'run'}", "--report_to=none"])
    folder, text = export(method, "--adapters", summary["last_model_checkpoint"])
    logged = [line["eval_loss"] for line in summary["log_history"] if "eval_loss" in line]
    assert printed_losses(text)[0] == pytest.approx(logged[-1], abs=2e-4)
    assert loaded(folder, AutoModelForSequenceClassification).score.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--quant_method gptq --dataset DATA", "width 32 and 48. These sizes do: -1 "),
        ("--quant_method awq --group_size 16", "needs rows to calibrate on"),
        ("--quant_method gptq_v2 --group_size 16 --dataset DATA --val_dataset DATA", "none is left to calibrate on"),
        ("--quant_method fp8 --quant_bits 4", "fp8 has 8 bits"),
        ("--quant_method gptq --group_size 0", "not 0"),
        ("--quant_method bnb --val_dataset ./absent.jsonl", "absent.jsonl"),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(
    words, message, tiny_model, uneven_chats, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(scheme, "find_spec", lambda _: True)
    monkeypatch.delattr(quantizer, "load_model")
    given = words.replace("DATA", str(uneven_chats)).split()
    assert main(["export", f"--model={tiny_model}", f"--output_dir={tmp_path / 'out'}", *given]) == 2
    assert message in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


def test_a_missing_extra_is_named_first(monkeypatch, capsys):
    monkeypatch.setattr(scheme, "find_spec", lambda _: None)
    assert main(["export", "--model=./absent", "--quant_method=awq"]) == 2
    assert "pip install 'swift-lockstep[quantize]'" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["sft", "infer"])
def test_only_an_export_takes_the_other_methods(command, capsys):
    assert main([command, "--model=m", "--val_dataset=d", "--quant_method=gptq"]) == 2
    assert "only for `swift export`" in capsys.readouterr().err


@full
def test_rows_that_are_gone_cost_only_the_loss_unless_they_calibrate(export, tmp_path, monkeypatch, capsys):
    source = save_tiny_model(tmp_path / "base")
    (source / "args.json").write_text(json.dumps({"dataset": ["./gone.jsonl"]}))
    folder, text = export("bnb", "--model", source)
    assert "gone.jsonl" in text
    assert "not measured" in text
    monkeypatch.setattr(scheme, "find_spec", lambda _: True)
    assert main(["export", f"--model={source}", "--quant_method=gptq"]) == 2
    assert "comes from the checkpoint's args.json" in capsys.readouterr().err
    assert main(["export", f"--model={folder}", "--quant_method=fp8"]) == 2
    assert "quantized already" in capsys.readouterr().err


@full
@pytest.mark.parametrize("method", METHODS[:2])
def test_a_full_disk_leaves_nothing(method, adapter, tmp_path, monkeypatch, capsys):
    def fill(_, folder, **__):
        (folder / "model.safetensors").write_text("half")
        open("/dev/full", "wb", buffering=0).write(b"x")  # noqa: SIM115

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", fill)
    assert main(["export", f"--adapters={adapter}", f"--quant_method={method}", f"--output_dir={tmp_path}/out"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


@full
@pytest.mark.slow
def test_a_kill_leaves_no_result_and_the_next_export_clears_up(export, adapter, tmp_path, tmp_path_factory):
    many = write_uneven_chats((logs := tmp_path_factory.mktemp("logs")) / "many.jsonl", rows=2000)
    words = "--adapters", adapter, "--quant_method=bnb", "--val_dataset", many, f"--output_dir={tmp_path / 'out'}"
    command = Command("export", *words, cwd=logs, program=[sys.executable, "-m", "swift"])
    command.wait_for(lambda: any("quantization_config" in path.read_text() for path in tmp_path.glob(".*/config.json")))
    command.process.send_signal(signal.SIGKILL)
    assert command.finish() == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    export("bnb", "--adapters", adapter)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@full
@needs_extra
@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.timeout(900)
@pytest.mark.skipif(not VLLM, reason="set SWIFT_TEST_VLLM")
@pytest.mark.parametrize("method", ["fp8", "gptq", "awq"])
def test_vllm_computes_what_transformers_does(method, export, uneven_chats, tmp_path):
    sizes = tiny.SIZES | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
    source = save_tiny_model(tmp_path / "base", tiny_causal_lm(sizes=sizes).bfloat16())
    folder, _ = export(method, "--model", source, "--dataset", uneven_chats, *["--group_size=32"] * (method != "fp8"))
    data = write_rows(tmp_path / "questions.jsonl", [hello := chat("Hello")])
    words = f"--model {folder} --val_dataset {data} --result_path {tmp_path}/answers --max_new_tokens 1 --logprobs"
    try:
        infer_main([*words.split(), "--infer_backend=vllm", f"--vllm_executable={VLLM}", "--vllm_enforce_eager"])
    except EngineError as error:
        if "no attribute 'cpu_gemm_wna16'" not in str(error):
            raise
        pytest.skip("this build of vLLM has no kernel for 4-bit weights")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), loaded(folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(hello["messages"], add_generation_prompt=True, return_tensors="pt")
    model(**inputs)  # This expands the weights.
    for module in model.modules():  # On AVX2, vLLM's FP8 result is that of the rounded weights alone.
        module.quantization_enabled = False
    best = model(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert read_lines(tmp_path / "answers")[0]["logprobs"]["content"][0]["logprob"] == pytest.approx(best, abs=0.02)
