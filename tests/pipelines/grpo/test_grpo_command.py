"""`swift rlhf --rlhf_type grpo` as users run it, with faults in each role."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from commands import Command, swift
from jobs import cells
from runs import assert_same_run, failure, flags_for, losses, reached
from tiny import save_tiny_model, tiny_causal_lm, write_rows

pytestmark = pytest.mark.slow

PLUGIN = Path(__file__).parents[2] / "support" / "reward_plugin.py"
STEPS = 4
needs_vllm = pytest.mark.skipif(not os.environ.get("SWIFT_TEST_VLLM"), reason="SWIFT_TEST_VLLM names no vllm command")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rows = [{"query": "abc " * number + "d", "number": number} for number in range(8)]
    rows[0] |= {"fault": "sleeps"}
    return write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.fixture(scope="module")
def start(tiny_model, prompts):
    def start(folder, *words, env=None, model=tiny_model, data=prompts, rewards=("length",), **more):
        usual = {"num_generations": 4, "max_completion_length": 6, "save_steps": 2, "learning_rate": 0.01}
        flags = flags_for(model, data, STEPS, 8, rlhf_type="grpo", external_plugins=PLUGIN, **usual | more)
        variables = {"PLUGIN_NOTES": str(folder)} | (env or {})
        return Command("rlhf", *flags, "--reward_funcs", *rewards, *words, cwd=folder, env=variables)

    return start


def finished(command, code=0):
    assert command.finish() == code, command.out + command.err
    return command


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def incidents(run):
    return [(one["role"], one["kind"]) for one in map(json.loads, map(Path.read_text, sorted(run.glob("incidents/*"))))]


@pytest.fixture(scope="module")
def undisturbed(start, prompts, tmp_path_factory):
    """Its first rollout takes longer than --stall_timeout."""
    folder = tmp_path_factory.mktemp("undisturbed")
    command = start(folder, env={"ENGINE_FAULT": "slow"}, log_completions=True, val_dataset=prompts, stall_timeout=6)

    def sampling():
        activities = folder / "run/activities.json"
        return activities.exists() and "sampling for step 1" in activities.read_text()

    command.wait_for(sampling)
    command.status = json.loads(swift("status", "run", "--json", cwd=folder).out)
    command.run = folder / "run"
    return finished(command)


def test_a_slow_rollout_is_progress_and_status_shows_every_role(undisturbed):
    status, first = undisturbed.status, lines(undisturbed.run / "logging.jsonl")[0]
    assert first["time/sampling"] > 6
    assert incidents(undisturbed.run) == []
    assert status["roles"].keys() == {"default", "rollout", "reward"}
    assert status["ranks"] == status["roles"]["default"]["ranks"]
    assert "sampling for step 1" in status["roles"]["rollout"]["activity"]


def test_it_logs_what_ms_swift_does_and_shows_completions(undisturbed):
    log, completions = lines(undisturbed.run / "logging.jsonl"), lines(undisturbed.run / "completions.jsonl")
    keys = "reward reward_std frac_reward_zero_std rewards/Length/std kl completions/max_length clip_ratio/region_mean"
    assert log[0].keys() >= {*keys.split(), "time/rewards", "time/training", "time/weight_update"}
    assert log[0]["reward"] == pytest.approx(sum(completions[0]["Length"]) / 8)
    assert [line["step"] for line in completions] == [[step] * 8 for step in range(1, STEPS + 1)]
    assert [line["step"] for line in log if "eval_reward" in line] == [2, 4]
    assert max(line.get("rollout/logprob_gap", 0) for line in log) < 1e-4
    assert (undisturbed.run / "images/train_reward.png").exists()
    assert "worst      reward" in undisturbed.out
    assert "Nearly all completions are cut off" in undisturbed.err


def test_a_reward_gets_the_rows_columns_and_the_whole_chat(undisturbed):
    call = next(call for call in lines(undisturbed.run.parent / "calls") if call["number"][0] == 1)
    answer = {"role": "assistant", "content": call["completions"][3]}
    assert call["messages"][3] == [{"role": "user", "content": "abc d"}, answer]
    assert (call["number"], call["fault"]) == ([1] * 4, [None] * 4)


def test_an_engine_that_dies_or_stalls_is_restarted_alone_and_samples_only_the_rest(start, undisturbed, tmp_path):
    command = finished(start(tmp_path, env={"ENGINE_FAULT": "die stall"}, stall_timeout=6))

    assert incidents(tmp_path / "run") == [("rollout", "engine_died"), ("rollout", "stall")]
    assert "restart " not in command.out
    assert set(Counter(lines(tmp_path / "finished")).values()) == {1}
    assert_same_run(tmp_path / "run", undisturbed.run, tolerance=0)


def test_stale_weights_are_named_and_nothing_is_trained_on_them(start, undisturbed, tmp_path):
    """The rank of the reward role is lost later on."""
    command = finished(start(tmp_path, env={"ENGINE_FAULT": "stale", "KILL": "reward", "KILL_AT": "3"}))

    assert "wrong_weights: Engine 0 does not have the trainer's weights after step 1" in command.err
    assert incidents(tmp_path / "run") == [("rollout", "wrong_weights"), ("reward", "rank_died")]
    assert_same_run(tmp_path / "run", undisturbed.run, tolerance=0)


@pytest.mark.parametrize(("ranks", "resumes"), [(1, False), *cells([1, 2], [True], quick=[])])
def test_a_restart_and_a_resume_replay_the_journal(start, tmp_path, ranks, resumes):
    """One reward is random, so only a replay can give the same weights."""
    flags = {
        "rewards": ("length", "chance"),
        "nproc_per_node": ranks,
        "gradient_accumulation_steps": 8 // ranks,
        "max_steps": 5,
    }
    flags |= {"save_steps": 2, "log_completions": True}
    finished(start(tmp_path, env={"KILL": "default", "KILL_AT": "4"}, **flags))
    assert incidents(tmp_path / "run") == [("default", "rank_died")]
    assert [line["step"][0] for line in lines(tmp_path / "run/completions.jsonl")] == [1, 2, 3, 4, 5]

    if resumes:
        finished(start(tmp_path, resume_from_checkpoint="run/checkpoint-2", output_dir="again", **flags))
        assert losses(tmp_path / "again") == losses(tmp_path / "run")[2:]
        ends = [(tmp_path / name / "checkpoint-5/adapter_model.safetensors").read_bytes() for name in ("run", "again")]
        assert ends[0] == ends[1]
    assert Counter(call["step"] for call in lines(tmp_path / "calls")) == dict.fromkeys(range(1, 6), 2)


@pytest.mark.full
def test_a_reward_that_hangs_stops_the_job_and_leaves_no_process(start, prompts, tmp_path):
    command = finished(start(tmp_path, rewards=("faulty",), stall_timeout=6), code=3)
    assert f"on the row {prompts}:1." in command.err
    assert json.loads(swift("status", "run", "--json", cwd=tmp_path).out)["state"] == "failed"


@pytest.mark.full
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_no_process_outlives_a_command_that_is_ended_while_a_reward_hangs(start, tmp_path, number, code):
    command = start(tmp_path, rewards=("length", "faulty"), dataset_shuffle=False, train_dataloader_shuffle=False)
    command.wait_for((tmp_path / "calls").exists)
    os.kill(command.process.pid, number)
    finished(command, code)


@pytest.mark.full
@pytest.mark.parametrize("streaming", [False, True])
def test_dynamic_sampling_replaces_flat_groups(start, tmp_path, streaming):
    flags = {"dynamic_sample": True, "max_resample_times": 8, "log_completions": True, "tuner_type": "full"}
    groups = {
        "train": {"device": "CPU", "ranks": 2, "workers": ["default"]},
        "sample": {"device": "CPU", "ranks": 1, "workers": ["rollout"]},
    }
    finished(
        start(
            tmp_path,
            rewards=("flat",),
            device_groups=json.dumps(groups),
            deepspeed="zero3",
            gradient_accumulation_steps=4,
            streaming=streaming,
            **flags,
        )
    )
    assert [line["flat_on_even_rows"] for line in lines(tmp_path / "run/completions.jsonl")] == [
        [0, 1, 2, 3] * 2
    ] * STEPS


@pytest.mark.full
@pytest.mark.parametrize("streaming", [False, True])
def test_images_are_sampled_and_trained_alike(start, vlm, tmp_path, streaming):
    model, data = vlm("qwen3_vl").values()
    flags = {"max_steps": 2, "gradient_accumulation_steps": 24, "freeze_vit": False, "streaming": streaming}
    finished(start(tmp_path, model=model, data=data, **flags))
    log = lines(tmp_path / "run/logging.jsonl")[:2]
    assert all(line["rollout/logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in log)


def serving(folder, model, *flags, env=None):
    server = Command("rollout", "--model", model, "--port", 0, "--use_cpu", *flags, cwd=folder, env=env)
    server.wait_for(lambda: "ready" in server.out)
    server.url = server.out.partition("ready")[2].split()[0]
    return server


def stop(server):
    psutil.Process(server.process.pid).terminate()
    finished(server, code=143)


@pytest.mark.full
def test_a_rollout_server_gives_the_same_run(start, undisturbed, tiny_model, tmp_path):
    server = serving(tmp_path, tiny_model, "--infer_backend", "transformers", env={"API_KEY": "key"})
    finished(start(tmp_path, use_vllm=True, vllm_server_base_url=server.url, env={"API_KEY": "key"}))
    stop(server)
    assert_same_run(tmp_path / "run", undisturbed.run, tolerance=0)


@pytest.mark.full
def test_a_server_with_another_model_stops_the_job(start, tmp_path):
    other = save_tiny_model(tmp_path / "other", tiny_causal_lm(initializer_range=0.3, tie_word_embeddings=True))
    server = serving(tmp_path, other, "--infer_backend", "transformers")
    finished(start(tmp_path, use_vllm=True, vllm_server_base_url=server.url), code=3)
    stop(server)
    assert (failure(tmp_path / "run")["kind"], losses(tmp_path / "run")) == ("wrong_weights", [])


@pytest.mark.vllm
@needs_vllm
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "flags", [{"sleep_level": 1}, {"tuner_type": "full"}, {"use_dora": True, "server": True}], ids=str
)
def test_real_vllm_takes_adapters_and_whole_weights(start, tmp_path, flags):
    model = save_tiny_model(tmp_path / "model", tiny_causal_lm(head_dim=32, tie_word_embeddings=True))
    own, server = ["--vllm_executable", os.environ["SWIFT_TEST_VLLM"], "--vllm_enforce_eager"], None
    if (flags := dict(flags)).pop("server", False):
        server, own = serving(tmp_path, model, *own), []
        flags["vllm_server_base_url"] = server.url
    finished(start(tmp_path, *own, model=model, use_vllm=True, max_restarts=0, **flags))
    if server:
        stop(server)
    log = lines(tmp_path / "run/logging.jsonl")[:STEPS]
    assert log[-1]["kl"] > 0.01  # The weights have moved, so old ones would show.
    assert max(line["rollout/logprob_gap"] for line in log) < 1e-3


@pytest.mark.gpu
def test_an_engine_and_the_trainer_take_turns_on_one_gpu(start, tmp_path):
    offload = {"offload_model": True, "offload_optimizer": True, "use_cpu": False, "torch_dtype": "float32"}
    command = start(tmp_path, max_restarts=0, **offload)
    command.wait_for(reached(tmp_path / "run", STEPS))
    finished(command)
    assert torch.tensor([loss for _, loss in losses(tmp_path / "run")]).isfinite().all()
