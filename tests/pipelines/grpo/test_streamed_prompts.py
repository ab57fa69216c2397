"""GRPO on prompts that are read while it trains."""

import json
import shutil
from pathlib import Path

import pytest
from commands import swift
from jobs import ENGINES, assert_same_curves, assert_same_weights
from rollouts import run_ours, trained_by_trl, write_prompts
from runs import assert_same_run, flags_for
from tiny import write_rows

from swift.config.errors import UsageError
from swift.llm.train.memory import planner
from swift.llm.train.memory.sizing import Footprint
from swift.llm.train.planning import plan
from swift.pipelines.train import stream_feed

pytestmark = [pytest.mark.slow, pytest.mark.full]
PLUGIN = Path(__file__).parents[2] / "support" / "reward_plugin.py"
STREAMED = {"streaming": True, "shuffle_buffer_size": 2}
# A rollout has four prompts, and takes two passes of two steps.
REUSED = STREAMED | {"train_dataloader_shuffle": True, "steps_per_generation": 16, "num_iterations": 2}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows=30)


def sources(folder):
    lines = map(json.loads, (folder / "completions.jsonl").read_text().splitlines())
    return {line["step"][0]: [int(one.rpartition(":")[2]) for one in line["source"][::4]] for line in lines}


@pytest.mark.parametrize("passes", [1, 2])
def test_a_stream_gives_the_losses_of_trl(one_process, tiny_model, prompts, passes):
    run = run_ours(one_process, prompts, "lora", **STREAMED, num_iterations=passes)
    assert_same_curves(run, trained_by_trl(tiny_model, prompts, "lora", passes=passes))
    assert json.loads((run.checkpoint / "trainer_state.json").read_text())["stream"]["chunk"] > 0


class TestTwoRanks:
    @pytest.mark.parametrize(("engine", "tuner"), [("ddp", "lora"), ("fsdp", "full")])
    def test_they_give_the_losses_of_trl_too(self, two_ranks, tiny_model, prompts, engine, tuner):
        run = run_ours(two_ranks(), prompts, tuner, ranks=2, **STREAMED, **ENGINES[engine])
        assert_same_curves(run, trained_by_trl(tiny_model, prompts, tuner))


def test_an_epoch_has_whole_rollouts_and_its_chunks_leave_the_disk(one_process, prompts, tmp_path, monkeypatch):
    on_disk, supply = [], stream_feed.StreamFeed.supply

    def counting(*given):
        on_disk.append(len([*tmp_path.glob(".rows-*/chunk-*"), *tmp_path.glob(".rows-*/*/completions-*")]))
        return supply(*given)

    monkeypatch.setattr(stream_feed.StreamFeed, "supply", counting)
    flags = STREAMED | {"steps_per_generation": 16, "max_steps": 10**9, "max_epochs": 2, "log_completions": True}
    run_ours(one_process, prompts, "lora", **flags, output_dir=tmp_path)
    assert sources(tmp_path) == {2 * n + 1: [4 * (n % 7) + row for row in (1, 2, 3, 4)] for n in range(14)}
    assert 0 < max(on_disk) <= 5  # These are the first chunk, the present one, two ahead, and one rollout.


def test_a_resume_is_exact_within_a_rollout_and_between_chunks(one_process, prompts, tmp_path, capfd):
    whole = run_ours(one_process, prompts, "lora", **REUSED, max_steps=14, save_steps=2)
    for step in (4, 10):
        moved = shutil.copytree(whole.folder / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
        resumed = run_ours(one_process, prompts, "lora", **REUSED, max_steps=14, resume_from_checkpoint=moved)
        assert resumed.column("loss") == whole.column("loss")
        assert_same_weights(resumed, whole, tolerance=0)
    said = capfd.readouterr().err
    assert "exactly" not in said
    assert "sampled anew" not in said


def test_a_checkpoint_with_no_place_in_a_stream_keeps_its_rows(one_process, prompts, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plan, "reads_while_training", lambda *_: False)
        earlier = run_ours(one_process, prompts, "lora", **REUSED, max_steps=6, save_steps=2)
    start = earlier.folder / "checkpoint-2"
    resumed = run_ours(one_process, prompts, "lora", **REUSED, max_steps=6, resume_from_checkpoint=start)
    assert_same_weights(resumed, earlier, tolerance=0)


def test_too_few_prompts_for_a_rollout_are_refused(one_process, tmp_path):
    with pytest.raises(UsageError, match="A rollout takes 4 prompts, and the data has 3"):
        run_ours(one_process, write_prompts(tmp_path / "few.jsonl", rows=3), "lora", **REUSED)


def test_a_late_prompt_is_named_if_it_cannot_fit_with_its_completion(one_process, tmp_path, monkeypatch):
    rows = [{"query": "Q"}] * 20
    rows[5] = {"query": "a" * 200}
    # A token takes 2,000 bytes with both layers checkpointed, so 420 tokens fit.
    monkeypatch.setattr(planner.MemoryPlanner, "_measure", lambda _: Footprint(2, 1000, 0, 0, 0))
    monkeypatch.setattr(planner.MemoryPlanner, "_state_bytes", lambda *_, **__: 0)
    monkeypatch.setattr(planner, "free_bytes", lambda _: 2000 * 420)
    flags = STREAMED | {"max_completion_length": 250, "share_prefixes": False}
    with pytest.raises(UsageError, match=r"rows\.jsonl:6 has [\d,]+ tokens, and does not fit"):
        run_ours(one_process, write_rows(tmp_path / "rows.jsonl", rows), "lora", **flags)


@pytest.mark.timeout(400)
def test_engines_take_later_and_longer_prompts_and_a_restart_replays_the_journal(tiny_model, tmp_path):
    """One reward is random, so only a replay can give the same weights."""
    rows = [{"query": "abc " * 4 * number + "d", "number": number} for number in range(16)]
    flags = {"num_generations": 4, "max_completion_length": 6, "save_steps": 2, "log_completions": True, **STREAMED}
    flags |= {"rlhf_type": "grpo", "external_plugins": PLUGIN, "learning_rate": 0.01}
    words = flags_for(tiny_model, write_rows(tmp_path / "rows.jsonl", rows), 5, 8, **flags)
    words, notes = [*words, "--reward_funcs", "length", "chance"], {"PLUGIN_NOTES": str(tmp_path)}
    swift("rlhf", *words, cwd=tmp_path, env=notes | {"KILL": "default", "KILL_AT": "4"})
    assert (tmp_path / "run/incidents/failure-1.json").exists()
    by_step = {step: sorted(lines) for step, lines in sources(tmp_path / "run").items()}
    assert by_step == {step: [2 * step - 1, 2 * step] for step in range(1, 6)}

    shutil.copytree(tmp_path / "run", tmp_path / "first")
    swift("rlhf", *words, "--resume_from_checkpoint=run/checkpoint-2", cwd=tmp_path, env=notes)
    assert_same_run(tmp_path / "run", tmp_path / "first", tolerance=0)
    assert len((tmp_path / "calls").read_text().splitlines()) == 5 * 2
