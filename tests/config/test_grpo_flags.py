"""GRPO's flags: the forms of ms-swift's example commands, the batch that they give, and what is refused."""

import json

import pytest
from rollouts import write_prompts
from tiny import write_rows

from swift import RLHFArguments, RolloutArguments, rlhf_main
from swift.cli.main import main
from swift.cli.parser import parse
from swift.config.errors import UsageError

REQUIRED = {"model": "m", "dataset": "d", "rlhf_type": "grpo", "reward_funcs": "accuracy"}


@pytest.mark.parametrize(
    "flags",
    [
        "--use_vllm true --vllm_mode colocate --sleep_level 1 --offload_model true --move_model_batches 10",
        "--use_vllm true --vllm_mode server --vllm_server_host a b --vllm_server_port 8000 8001 --async_generate false",
        "--importance_sampling_level sequence --epsilon 3e-4 --epsilon_high 4e-4 --steps_per_generation 4 --beta 0",
        "--advantage_estimator rloo --kl_in_reward true --scale_rewards none --overlong_filter true",
        "--loss_type sapo --tau_pos 1 --tau_neg 1.05 --vllm_enable_lora true --vllm_max_model_len 4096",
        "--reward_model a b --reward_model_plugin genrm mine --reward_weights 0.1 1 1 --log_completions true",
    ],
)
def test_the_flags_of_example_commands_are_accepted(flags):
    words = f"--rlhf_type grpo --model m --dataset d --reward_funcs accuracy {flags}".split()
    assert parse(RLHFArguments, words, command="rlhf", about="").rlhf_type == "grpo"


def test_defaults_follow_the_estimator():
    by_estimator = (
        RLHFArguments(**REQUIRED, advantage_estimator=name) for name in ("grpo", "rloo", "reinforce_plus_plus")
    )
    found = [(args.reward_scaling, args.has_kl_in_reward, args.kl_weight) for args in by_estimator]
    assert found == [("group", False, 0.04), ("none", True, 0.04), ("batch", True, 0.04)]
    assert RLHFArguments(**REQUIRED, scale_rewards="none").reward_scaling == "none"


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ({"reward_funcs": ()}, "needs --reward_funcs"),
        ({"reward_weights": [1, 2]}, "2 values, for 1 rewards"),
        ({"async_generate": True}, "asynchronous generation is absent"),
        ({"multi_turn_scheduler": "tools"}, "multi-turn rollouts are absent"),
        ({"temperature": 0}, "teach nothing"),
        ({"sync_ref_model": True}, "needs --tuner_type full"),
        ({"use_vllm": True, "vllm_mode": "server"}, "needs --vllm_server_host"),
        ({"reward_funcs": "soft_overlong"}, "--soft_cache_length below 512"),
    ],
)
def test_what_cannot_work_is_refused(flags, says):
    with pytest.raises(UsageError, match=says):
        RLHFArguments(**REQUIRED | flags)


def test_flags_without_effect_are_named():
    idle = RLHFArguments(**REQUIRED, tau_pos=2, vllm_max_model_len=99).idle_flags()
    idle += RLHFArguments(model="m", dataset="d", num_generations=4).idle_flags()
    idle += RolloutArguments(model="m", temperature=0.5).idle_flags()
    assert [line.split()[0] for line in idle] == [
        "--vllm_max_model_len",
        "--tau_pos",
        "--num_generations",
        "--temperature",
    ]


@pytest.fixture
def plan(tiny_model, tmp_path):
    data = write_prompts(tmp_path / "prompts.jsonl", rows=9)
    usual = REQUIRED | {"model": tiny_model, "dataset": data, "dry_run": True, "num_train_epochs": 1}
    return lambda **flags: rlhf_main(RLHFArguments(**usual | flags))


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({}, 9),
        ({"per_device_train_batch_size": 16}, 4),
        ({"per_device_train_batch_size": 4, "steps_per_generation": 4, "num_iterations": 3}, 4 * 4 * 3),
        ({"gradient_accumulation_steps": 16, "generation_batch_size": 24}, 2 * 2),
    ],
)
def test_an_epoch_has_whole_rollouts(plan, flags, steps):
    assert plan(**flags)["steps"] == steps


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ({"gradient_accumulation_steps": 3}, "no whole number of groups of 8"),
        ({"generation_batch_size": 80}, "takes 10 prompts, and the data has 9"),
        ({"reward_funcs": "acuracy"}, "Did you mean accuracy"),
        ({"columns": {"solution": "other"}}, 'prompts.jsonl:1.*needs a "solution"'),
    ],
)
def test_mistakes_are_found_before_anything_starts(plan, flags, says):
    with pytest.raises(UsageError, match=says):
        plan(**flags)


def test_a_preview_shows_the_prompt_without_its_answer(tiny_model, tmp_path, capfd):
    chat = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "fff"}]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat, "answer": 3}, {"problem": "abc", "answer": [1]}])
    flags = f"--rlhf_type grpo --reward_funcs accuracy --model {tiny_model} --dataset {data} --json --columns".split()
    assert main(["preview", *flags, '{"answer": "solution"}']) == 0
    first, second = map(json.loads, capfd.readouterr().out.splitlines())
    assert (first["text"], first["trained"]) == (second["text"], [])
    assert first["text"].endswith("abc<|im_end|>\n<|im_start|>assistant\n")


def test_a_cell_in_a_table_of_prompts_is_not_taken_for_its_header(plan, tmp_path):
    (data := tmp_path / "prompts.csv").write_text("prompt,label\nabc,4\ndef,text\nfed,6\n")
    assert plan(dataset=data, reward_funcs="format")["rows"] == 3
