import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
from flag_reference import reference

from swift import TrainArguments
from swift.cli.main import main
from swift.cli.parser import parse
from swift.config.errors import UsageError

REQUIRED = ["--model", "m", "--dataset", "d.jsonl"]


def sft_flags(*words):
    return parse(TrainArguments, words, command="sft", about="")


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--train_type full", "tuner_type", "full"),
        ("--tuner-type=full", "train_type", "full"),
        ("--use_ray", "use_ray", True),
        ("--use-ray True --seed 1", "use_ray", True),
        ("--add_version false", "add_version", False),
        ("--target_modules q_proj v_proj", "target_modules", ("q_proj", "v_proj")),
        ("--max_steps -1", "max_steps", -1),
        ("--max_length 1e3", "max_length", 1000),
        ("--torch_dtype bf16", "torch_dtype", "bfloat16"),
        ('--lr_scheduler_kwargs {"min_lr":1e-6}', "lr_scheduler_kwargs", {"min_lr": 1e-6}),
    ],
)
def test_spellings(words, name, value):
    assert getattr(sft_flags(*REQUIRED, *words.split()), name) == value


@pytest.mark.parametrize("lead", [[], ["--config"]])
def test_a_yaml_file_gives_flags_and_the_command_line_wins(tmp_path, lead, monkeypatch):
    monkeypatch.setattr(os, "environ", {"KEPT": "mine"})
    path = tmp_path / "job.yaml"
    path.write_text(
        "model: m\ndataset: [a, b]\nlearning_rate: 3e-5\nsave_strategy: no\nsystem: 007\ntrain_type: full\n"
        "lora-rank: 4\nmax_length: null\nuse_ray: yes\nENV: {KEPT: theirs, ADDED: 1}\n"
    )
    args = sft_flags(*lead, str(path), "--tuner_type", "lora", "--dataset", "c")
    assert (args.learning_rate, args.save_strategy, args.system, args.lora_rank) == (3e-5, "no", "007", 4)
    assert (args.tuner_type, args.dataset, args.max_length, args.use_ray) == ("lora", ("c",), None, True)
    assert os.environ == {"KEPT": "mine", "ADDED": "1"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lerning_rate 1", "Did you mean --learning_rate?"),
        ("--lora_ran=1", "Did you mean --lora_rank?"),
        ("--lora_rank eight", "--lora_rank takes a whole number, not 'eight'"),
        ("--lora_rank 0", "at least 1"),
        ("--learning_rate nan", "takes a number"),
        ("--train_type galore", "one of lora, full"),
        ("--use_ray maybe", "true or false"),
        ("--system You are kind", "'are' belongs to no flag"),
        ("--save_steps 2.5", "whole number"),
        ("--config missing.yaml", "Cannot read"),
        ("--seed", "expected one argument"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(words, message, capsys):
    assert main(["sft", *REQUIRED, *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_python_callers_get_the_same_names_and_checks():
    from swift import SftArguments
    from swift.llm import TrainArguments as FromLlm

    assert SftArguments is FromLlm
    assert SftArguments(model="m", dataset=["d"], train_type="full").peak_learning_rate == 1e-5
    with pytest.raises(UsageError, match="--lora_rank"):
        SftArguments(model="m", dataset="d", lora_rnak=1)


def test_a_flag_without_effect_is_reported():
    assert sft_flags(*REQUIRED).idle_flags() == []
    idle = sft_flags(*REQUIRED, "--train_type", "full", "--lora_rank", "4").idle_flags()
    assert idle == ["--lora_rank has no effect in full training."]


@pytest.mark.parametrize(
    "words",
    [
        "--use_galore",
        "--lorap_lr_ratio 16",
        "--init_weights loftq",
    ],
)
def test_what_is_unsupported_is_refused_by_name(words):
    with pytest.raises(UsageError, match=f"{words}.* is not supported"):
        sft_flags(*REQUIRED, *words.split())


def test_a_needless_flag_gets_one_line_and_a_harmless_value_none():
    harmless = ["--task_type", "causal_lm", "--use_galore", "false", "--sequence_parallel_size", "1"]
    idle = sft_flags(
        *REQUIRED, *harmless, "--template", "qwen", "--model_type", "qwen3", "--check_model", "false"
    ).idle_flags()
    assert [line.partition(":")[0] for line in idle] == [
        f"--{name} is not needed" for name in ("template", "model_type", "check_model")
    ]


def test_the_oldest_names_work():
    args = sft_flags(
        "--model_id_or_path=m",
        "--dataset=d",
        "--sft_type=full",
        "--dtype=bf16",
        "--batch_size=2",
        "--deepspeed=default-zero3",
    )
    assert (args.tuner_type, args.torch_dtype, args.per_device_train_batch_size, args.deepspeed) == (
        "full",
        "bfloat16",
        2,
        "zero3",
    )


def test_the_flag_reference_is_up_to_date():
    assert (Path(__file__).parents[2] / "docs/flags.md").read_text() == reference(), "Run `make docs`."


def test_help_is_complete_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "swift", "sft", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    for field in dataclasses.fields(TrainArguments):
        assert f"--{field.name}" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "ray", "transformers", "numpy"}


def test_yaml_merge_keys_yield_to_the_files_own(tmp_path):
    (tmp_path / "job.yaml").write_text("<<: {model: m, seed: 1}\ndataset: d\nseed: 2\n")
    args = sft_flags(str(tmp_path / "job.yaml"))
    assert (args.model, args.seed) == ("m", 2)
