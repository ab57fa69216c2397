"""The flags of `swift rlhf`: ms-swift's defaults, its example commands, and what is refused."""

import pytest
from preferences import write_preferences
from tiny import write_rows
from toy_models import chat

from swift import RLHFArguments, rlhf_main
from swift.cli.parser import parse
from swift.config.errors import UsageError

REQUIRED = {"model": "m", "dataset": "d"}
USUAL = (
    "--model Qwen/Qwen2.5-7B-Instruct --dataset some/pairs#2000 --split_dataset_ratio 0.01 --load_from_cache_file true "
    "--torch_dtype bfloat16 --per_device_eval_batch_size 1 --eval_steps 100 --save_steps 100 --save_total_limit 2 "
    "--max_length 2048 --warmup_ratio 0.05 --dataloader_num_workers 4 --dataset_num_proc 4"
)


@pytest.mark.parametrize(
    "flags",
    [
        "--rlhf_type dpo --train_type lora --lora_rank 8 --target_modules all-linear --rpo_alpha 0.1",
        "--rlhf_type dpo --tuner_type full --deepspeed zero3 --attn_impl flash_attn --padding_free true --packing true",
        "--rlhf_type dpo --loss_type sigmoid bco_pair sft --loss_weights 0.8 0.2 1.0 --rpo_alpha 0.0 --freeze_vit true",
        "--rlhf_type kto --deepspeed zero2 --save_only_model true --use_liger_kernel true",
        "--rlhf_type rm --task_type seq_cls --num_labels 1 --metric_for_best_model eval_rewards/accuracies",
        *(f"--rlhf_type {kind} --deepspeed zero2" for kind in ("cpo", "simpo", "orpo")),
    ],
)
def test_the_flags_of_ms_swifts_examples_are_accepted(flags):
    assert parse(RLHFArguments, f"{USUAL} {flags}".split(), command="rlhf", about="").rlhf_type == flags.split()[1]


def test_the_defaults_depend_on_the_type():
    by_type = (RLHFArguments(**REQUIRED, rlhf_type=kind) for kind in ("dpo", "kto", "simpo", "orpo"))
    assert [(args.reward_scale, args.loss_types, args.loss_scope, args.idle_flags()) for args in by_type] == [
        (0.1, ("sigmoid",), "last_round", []),
        (0.1, ("kto",), "last_round", []),
        (2.0, ("simpo",), "last_round", []),
        (0.1, (), "default", []),
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"rlhf_type": "ppo"}, "ppo is not supported"),
        ({"rlhf_type": "gkd", "teacher_model": "t"}, "GKD and other distillation are absent"),
        ({"rlhf_type": "dpo", "beta": 0}, "above 0"),
        ({"rlhf_type": "kto", "loss_type": "hinge"}, "takes kto, apo_zero_unpaired"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1]}, "has 1 values"),
        ({"rlhf_type": "cpo", "loss_type": ["sigmoid", "ipo"]}, "Only dpo mixes"),
    ],
)
def test_what_cannot_work_is_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        RLHFArguments(**REQUIRED, **flags)


def test_flags_of_another_type_are_named():
    args = RLHFArguments(**REQUIRED, rlhf_type="orpo", ref_model="r", label_smoothing=0.1, cpo_alpha=0)
    assert [line.split()[0] for line in args.idle_flags()] == ["--ref_model", "--cpo_alpha", "--label_smoothing"]


@pytest.mark.parametrize("kind", ["dpo", "kto", "rm"])
def test_a_dry_run_plans_the_job(tiny_model, tmp_path, kind):
    data = write_preferences(tmp_path / "pairs.jsonl")
    flags = {"model": tiny_model, "dataset": data, "tuner_type": "full", "output_dir": tmp_path / "out"}
    assert rlhf_main(RLHFArguments(**flags, rlhf_type=kind, dry_run=True))["rows"] == 12


def test_kto_warns_of_one_label_and_needs_two_rows_in_a_step(tiny_model, tmp_path, caplog):
    data = write_rows(tmp_path / "rows.jsonl", [chat("Q", "A") | {"label": True}] * 4)
    args = RLHFArguments(model=tiny_model, dataset=data, rlhf_type="kto", gradient_accumulation_steps=1, dry_run=True)
    with pytest.raises(UsageError, match="a step has one"):
        rlhf_main(args)
    assert "Every row's label is true" in caplog.text
