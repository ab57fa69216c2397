import pytest

from swift.cli.parser import parse
from swift.config.errors import UsageError
from swift.config.export.arguments import ExportArguments

CALIBRATED = (
    "--model m --dataset zh#500 en:part#500 --quant_n_samples 64 --max_length 2048 --quant_bits 4 --output_dir o"
)
CACHED = "--model m --dataset d --to_cached_dataset true --split_dataset_ratio 0.01 --dataset_num_proc 8 --output_dir o"
# Each combination of flags that ms-swift's example scripts pass to `export`.
EXAMPLES = [
    "--adapters a --merge_lora true --output_dir o",
    "--model m --to_ollama true --output_dir o",
    "--adapters a --push_to_hub true --hub_model_id <id> --hub_token <token> --use_hf false",
    f"{CALIBRATED} --quant_method awq --quant_batch_size -1 --device_map auto",
    f"{CALIBRATED} --quant_method gptq --quant_batch_size 1 --device_map cpu",
    f"{CALIBRATED} --quant_method gptq_v2",
    "--model m --quant_method gptq --quant_bits 4 --load_data_args true --max_length 512",
    "--ckpt_dir c --merge_lora true --quant_method awq --dataset d",
    "--model m --quant_method bnb --quant_bits 4 --torch_dtype bfloat16 --bnb_4bit_quant_type nf4"
    " --bnb_4bit_use_double_quant true",
    "--model m --quant_method fp8 --output_dir o",
    f"{CACHED} --max_length 4096 --lazy_tokenize false",
    f"{CACHED} --template_mode rlhf",
    f"{CACHED} --use_chat_template false --loss_scale all --truncation_strategy split",
    f"{CACHED} --model_name n --model_author a --loss_scale ignore_empty_think --add_non_thinking_prefix true",
]


def flags(line):
    return parse(ExportArguments, line.split(), command="export", about="")


@pytest.mark.parametrize("line", EXAMPLES)
def test_the_flags_of_ms_swifts_examples_are_accepted(line):
    assert {word[2:] for word in line.split() if word.startswith("--")} == flags(line).given


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Say what to export"),
        ("--to_mcore true --test_convert_precision true", "Megatron"),
        ("--to_ollama --quant_method awq", "--gguf_type"),
        ("--to_cached_dataset --dataset d --merge_lora", "two exports"),
        ("--to_cached_dataset --dataset d --push_to_hub --hub_model_id x", "never rows"),
        ("--push_to_hub", "--hub_model_id"),
        ("--push_to_hub --hub_model_id x --hub_strategy every_save", "every_save is not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(line, message):
    with pytest.raises(UsageError, match=message):
        flags(f"--model m {line}")


def test_the_flags_of_another_export_are_reported():
    lines = flags(
        "--adapters a --merge_lora --dataset d --gguf_type q8_0 --temperature 0 --hub_private_repo"
    ).idle_flags()
    assert {line.split()[0] for line in lines} == {"--dataset", "--gguf_type", "--temperature", "--hub_private_repo"}
