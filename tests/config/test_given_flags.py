"""Which flags were given, what each affects, and engine files that contradict them."""

import copy
import dataclasses
import json
import pickle

import pytest

from swift import TrainArguments
from swift.cli.main import main
from swift.cli.parser import parse
from swift.config.errors import UsageError
from swift.config.export.arguments import ExportArguments
from swift.config.infer import DeployArguments, InferArguments
from swift.config.rlhf.arguments import RLHFArguments
from swift.config.train import PretrainArguments, PreviewArguments
from swift.llm.train.planning.deepspeed_config import adopt_settings, check_schedule

REQUIRED = {"model": "m", "dataset": "d.jsonl"}


def given(args):
    return args.given - REQUIRED.keys()


def test_a_flag_at_its_default_is_recorded_from_every_source(tmp_path):
    (tmp_path / "job.yaml").write_text("model: m\ndataset: d\nseed: 42\nmax_length: null\n")
    parsed = parse(TrainArguments, [str(tmp_path / "job.yaml"), "--batch-size", "1"], command="sft", about="")
    built = TrainArguments(**REQUIRED, seed=42, batch_size=1, max_length=None)
    assert given(parsed) == given(built) == {"seed", "per_device_train_batch_size"}
    assert built == TrainArguments(**REQUIRED)


def test_the_record_survives_copies():
    args = TrainArguments(**REQUIRED, max_grad_norm=1.0)
    for same in (args, pickle.loads(pickle.dumps(args)), copy.deepcopy(args), args.filled_in(lora_rank=4)):
        assert given(dataclasses.replace(same, seed=1)) == {"max_grad_norm", "seed"}
    assert given(dataclasses.replace(args, weight_decay=0.1)) == {"max_grad_norm", "weight_decay"}


def test_a_subclass_keeps_its_own_checks():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Seeded(TrainArguments):
        def __post_init__(self):
            super().__post_init__()
            object.__setattr__(self, "seed", 7)

    assert dataclasses.replace(Seeded(**REQUIRED), lora_rank=2).seed == 7


@pytest.mark.parametrize(
    "command",
    [
        RLHFArguments,
        PretrainArguments,
        PreviewArguments,
        TrainArguments,
        InferArguments,
        DeployArguments,
        ExportArguments,
    ],
)
def test_every_flag_declares_what_it_affects(command):
    working = [field for field in dataclasses.fields(command) if field.metadata["state"] == "works"]
    assert [field.name for field in working if not field.metadata["affects"]] == []


def test_the_cache_key_follows_the_flags_that_affect_prepared_rows():
    keys = [TrainArguments(**REQUIRED, **flags).cache_key for flags in ({}, {"learning_rate": 1}, {"strict": True})]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("engine", "config", "words", "setting"),
    [
        ("deepspeed", {"gradient_clipping": 0.5}, "--max_grad_norm 1.0", "gradient_clipping"),
        ("deepspeed", {"train_micro_batch_size_per_gpu": 4}, "--per_device_train_batch_size 1", "train_micro"),
        ("deepspeed", {"optimizer": {"params": {"weight_decay": 0}}}, "--weight_decay 0.1", "weight_decay"),
        ("deepspeed", {"optimizer": {"params": {"eps": 1e-6}}}, "--adam_epsilon 1e-8", "eps"),
        ("deepspeed", {"optimizer": {"params": {"betas": [0.9, 0.999]}}}, "--adam_beta2 0.95", "betas"),
        ("deepspeed", {"optimizer": {"type": "AdamW"}}, "--optim sgd", "optimizer.type"),
        ("deepspeed", {"bf16": {"enabled": True}}, "--bf16 false", "bf16.enabled"),
        ("deepspeed", {"bfloat16": {"enabled": True}}, "--fp16 true", "bf16.enabled"),
        ("deepspeed", {"scheduler": {"type": "WarmupLR"}}, "--lr_scheduler_type cosine", "scheduler.type"),
        ("deepspeed", {"scheduler": {"params": {"warmup_num_steps": 9}}}, "--warmup_steps 0", "warmup_num_steps"),
        ("fsdp", {"fsdp_config": {"activation_checkpointing": False}}, "--gradient_checkpointing true", "activation"),
        ("fsdp", {"mixed_precision": "bf16"}, "--fp16 true", "mixed_precision"),
    ],
)
def test_a_file_that_contradicts_a_given_flag_is_refused_naming_both(tmp_path, capfd, engine, config, words, setting):
    (path := tmp_path / "engine.json").write_text(json.dumps(config))
    assert main(["sft", "--model", "m", "--dataset", "d.jsonl", f"--{engine}", str(path), *words.split()]) == 2
    error = capfd.readouterr().err
    assert all(part in error for part in (str(path), setting, words.split()[0]))


def test_a_file_may_repeat_a_given_flag_and_stands_for_the_others():
    config = {"gradient_clipping": 1, "bf16": {"enabled": True}, "optimizer": {"params": {"betas": [0.8, 0.95]}}}
    args = TrainArguments(**REQUIRED, max_grad_norm=1.0, fp16=False, adam_beta2=0.95, deepspeed=json.dumps(config))
    adopted = adopt_settings(args, ranks=1)
    assert (adopted.torch_dtype, adopted.adam_beta1, adopted.given) == ("bfloat16", 0.8, args.given)


def test_a_warmup_ratio_is_compared_in_steps():
    config = {"scheduler": {"params": {"warmup_num_steps": 10}}}
    args = TrainArguments(**REQUIRED, warmup_ratio=0.1, deepspeed=json.dumps(config))
    check_schedule(args, steps=100)
    with pytest.raises(UsageError, match=r"warmup_num_steps to 10, but --warmup_ratio is 0\.1"):
        check_schedule(args, steps=50)
