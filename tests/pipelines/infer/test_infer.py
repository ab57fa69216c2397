"""`swift infer` with the transformers backend, against `generate`."""

import subprocess

import pytest
from answers import greedy, greedy_about_images, read_lines, responses
from commands import SWIFT
from peft import PeftModel
from tiny import write_rows
from tiny_vision import FAMILIES, noise, save_tiny_vlm
from toy_models import chat
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from swift import infer_main
from swift.config.errors import UsageError
from swift.system.text import printable

pytestmark = pytest.mark.slow


def test_an_adapter_alone_answers_every_row_in_order_as_peft_does(tiny_model, adapter, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), adapter)
    expected = [greedy(model, tokenizer, chat(text, system="Be brief.")["messages"]) for text in ("Hello", "ab " * 20)]
    rows = [chat("Hello", expected[0], id=7, error="mine"), chat("Q" * 999), {"query": "ab " * 20, "response": "no"}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    data.write_text(data.read_text() + "{broken\n")

    flags = (
        f"--ckpt_dir {adapter} --val_dataset {data} --infer_backend pt --max_new_tokens 8 --max_length 200 --use_cpu"
    )
    result = infer_main([*flags.split(), "--metric=acc", "--logprobs"])

    lines = read_lines(result["result_path"])
    assert result["result_path"].startswith(f"{adapter}/infer_result/")
    assert [line["response"] for line in lines] == [expected[0], None, expected[1], None]
    assert [line["labels"] for line in lines] == [expected[0], None, "no", None]
    assert (lines[0]["id"], lines[0]["input_error"], lines[2]["query"]) == (7, "mine", "ab " * 20)
    assert lines[2]["messages"] == chat("ab " * 20, expected[1])["messages"]
    assert lines[0]["logprobs"]["content"][0]["logprob"] < 0
    assert "max_length is 200" in lines[1]["error"]
    assert "rows.jsonl:4: invalid JSON" in lines[3]["error"]
    assert (result["acc"], result["failed"]) == (0.5, 2)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.full] * (name != "qwen3_vl")) for name in FAMILIES if "moe" not in name],
)
def test_rows_with_and_without_images_share_a_batch(tmp_path, family):
    folder = save_tiny_vlm(tmp_path / "model", family)
    for number, size in enumerate([(64, 48), (300, 400)]):
        noise(*size, seed=number).save(tmp_path / f"{number}.png")
    images = [str(tmp_path / f"{number}.png") for number in range(2)]
    rows = [chat("<image>What?", images=images[:1]), chat("No image"), chat("<image> or <image>?", images=images)]
    data = write_rows(tmp_path / "rows.jsonl", [*rows, chat("<image>", images=["absent.png"])])
    infer_main(
        f"--model {folder} --val_dataset {data} --result_path {tmp_path}/out --max_new_tokens 8 --use_cpu".split()
    )
    assert responses(tmp_path / "out") == [*greedy_about_images(folder, rows), None]


@pytest.mark.full
def test_a_qlora_adapter_runs_on_the_quantized_base_of_its_training(tiny_model, train, tmp_path, capfd):
    adapter = train(quant_method="bnb", quant_bits=4, bnb_4bit_quant_type="fp4")
    data, fp4 = (
        write_rows(tmp_path / "rows.jsonl", [chat("Hello")]),
        {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    )
    words = (
        f"--adapters {adapter} --val_dataset {data} --result_path {tmp_path}/out --max_new_tokens 1 --use_cpu".split()
    )
    infer_main([*words, "--logprobs"])

    base = AutoModelForCausalLM.from_pretrained(
        tiny_model, quantization_config=BitsAndBytesConfig(**fp4), device_map="cpu"
    )
    for module in base.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel of bitsandbytes cannot take layers this narrow.
    inputs = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        chat("Hello")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    best = PeftModel.from_pretrained(base, adapter)(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert read_lines(tmp_path / "out")[0]["logprobs"]["content"][0]["logprob"] == pytest.approx(best, abs=1e-4)
    with pytest.raises(UsageError, match="differs in: --bnb_4bit_quant_type"):
        infer_main([*words, "--logprobs", "--bnb_4bit_quant_type=nf4"])
    assert "no effect" not in capfd.readouterr().err


@pytest.mark.full
def test_a_chat_keeps_its_history_until_it_is_cleared(tiny_model, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    first = greedy(model, tokenizer, chat("Hello")["messages"])
    second = greedy(model, tokenizer, chat("Hello", first, "More")["messages"])
    command = [SWIFT, "infer", f"--model={tiny_model}", "--max_new_tokens=8", "--use_cpu"]
    done = subprocess.run(
        command, input="Hello\nMore\nclear\nHello\n", capture_output=True, text=True, cwd=tmp_path, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split("<<< ")[1:] == [
        printable(f"{first}\n"),
        printable(f"{second}\n"),
        "",
        printable(f"{first}\n"),
        "\n",
    ]
