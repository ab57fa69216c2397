"""`swift preview` and `--dry_run`, on a model that has no weights."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from tiny import write_rows
from toy_models import chat

from swift import rlhf_main, sft_main
from swift.cli.main import main


@pytest.fixture
def flags(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [chat("[red]Q\x1b[2J", "A\u2028\x9b", "R", "B"), chat("Q"), chat("Q" * 999, "A"), *[chat("Q", "A")] * 9]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return ["--model", str(tmp_path / "model"), "--dataset", str(data), "--max_length", "200"]


def test_preview_prints_a_line_of_json_for_each_usable_row(flags, capfd):
    assert main(["preview", *flags, "--json", "--split_dataset_ratio", "0.5"]) == 0
    out, err = capfd.readouterr()
    rows = list(map(json.loads, out.splitlines()))
    assert [row["source"] for row in rows] == [f"{flags[3]}:{line}" for line in (1, *range(4, 13))]
    assert rows[0]["trained"] == ["A\u2028\x9b<|im_end|>", "B<|im_end|>"]
    assert rows[1]["text"].endswith("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>")
    assert err.count("rows.jsonl:2: no assistant message") == err.count("rows.jsonl:3 (") == 1


def test_preview_shows_data_as_text_with_a_histogram(flags, capfd):
    assert main(["preview", *flags, "--lora_rank", "4"]) == 0
    out, err = capfd.readouterr()
    assert "[red]Q\\x1b[2J" in out
    assert "[[B<|im_end|>]]" in out
    assert f"9 {'#' * 40}" in out
    assert "1 dropped (longer than max_length)" in out
    assert not {"\x1b", "\x9b"} & {*out, *err}
    assert "no effect on a preview: --lora_rank" in err


def test_a_dry_run_prints_the_plan_and_writes_nothing(flags, tmp_path, capfd):
    words = [*flags, "--dry_run", "--use_cpu", "--train_type", "full", "--output_dir", str(tmp_path / "out")]
    alone, sharded = sft_main(words), sft_main([*words, "--nproc_per_node", "4", "--deepspeed", "zero3"])
    assert (alone["steps"], alone["rows"], sharded["ranks"]) == (3, 10, 4)
    assert sharded["bytes_a_rank"] < alone["bytes_a_rank"]
    assert "4 x CPU, ZeRO-3" in capfd.readouterr().out
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_a_reference_that_stays_in_memory(flags, tiny_model, tmp_path, capfd):
    pairs = write_rows(tmp_path / "pairs.jsonl", [chat("Q", "A") | {"rejected_response": "B"}] * 20)
    words = [*flags[:2], "--dataset", str(pairs), "--max_length", "200", "--output_dir", str(tmp_path / "out")]
    words += ["--rlhf_type", "dpo", "--dry_run", "--use_cpu", "--streaming", "--max_steps", "2"]
    adapter_off = rlhf_main(words)["bytes_a_rank"]
    assert "the reference model" not in capfd.readouterr().out
    second_model = rlhf_main([*words, "--ref_model", flags[1]])["bytes_a_rank"]
    assert "the reference model" in capfd.readouterr().out
    weights = sum(tensor.nbytes for tensor in load_file(tiny_model / "model.safetensors").values())
    assert weights <= second_model - adapter_off < 1.1 * weights


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--target_modules", "q_porj"], "q_porj matches no module"),
        (["--use_ray", "--device_groups", '{"a": {"device": "GPU", "ranks": 999, "workers": ["default"]}}'], "GPU"),
        (["--output_dir", "/dev/null/out"], "Cannot write"),
        (["--strict"], "rows.jsonl:2"),
    ],
)
def test_a_dry_run_finds_mistakes(flags, capfd, words, cause):
    assert main(["sft", *flags, "--dry_run", *words]) == 2
    assert cause in capfd.readouterr().err
