import os
import signal
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from commands import ON_LOOPBACK, TORCHRUN, Command, swift
from preferences import write_preferences
from runs import assert_same_run, failure, flags_for, losses, rank_pid, reached

from swift import sft_main
from swift.ray import timeouts
from swift.ray.lockstep.judge.lost_nodes import NodeSilence, blame_nodes
from swift.ray.lockstep.snapshot import Death, Diagnosis, GroupView, Raised, RankState
from swift.ray.restarts import FaultSignature, is_transient, refusal_to_restart

slow, full = pytest.mark.slow, pytest.mark.full
RESET = Raised("Connection reset by peer", "", 0, secondary=True)


@pytest.mark.parametrize(
    ("kind", "cause", "again"),
    [
        ("rank_died", None, True),
        ("stall", None, True),
        ("rank_error", RESET, True),
        ("rank_error", Raised("ValueError", "", 0), False),
        *((kind, None, False) for kind in ("mismatch", "absent_rank", "deadlock")),
    ],
)
def test_only_mishaps_are_retried(kind, cause, again):
    assert is_transient(Diagnosis(kind, "", (0,), (), cause=cause)) == again


def test_the_same_fault_at_the_same_step_is_not_retried():
    def died(rank, step):
        return FaultSignature("rank_died", frozenset({rank}), step)

    assert "twice at step 7" in refusal_to_restart(died(1, 7), [died(1, 7), died(0, 3)], limit=3)
    assert refusal_to_restart(died(1, 8), [died(1, 7), died(0, 8)], limit=3) is None
    assert refusal_to_restart(died(1, None), [died(1, None)], limit=3) is None
    assert refusal_to_restart(replace(died(1, 7), while_starting=True), [died(1, 7)], limit=3) is None
    assert "used up" in refusal_to_restart(died(1, 8), [died(1, 7)], limit=1)


def test_a_silent_node_is_blamed_only_when_nothing_else_works():
    def verdict(found, silent_for, since_work):
        view = GroupView("train", tuple(map(RankState, range(4))), since_work=since_work)
        nodes = [NodeSilence("node a", (0, 1), 0), NodeSilence("node b", (2, 3), silent_for)]
        return blame_nodes(found, view, nodes, timeouts.GuardTimeouts())

    assert verdict(None, 60, 1) is None
    assert verdict(None, 1, 60) is None
    assert verdict(None, 60, 60).suspects == (2, 3)
    assert verdict(Diagnosis("rank_error", "", (0,), (), cause=RESET), 3, 3).suspects == (2, 3)
    assert verdict(Diagnosis("rank_died", "", (0,), ()), 3, 3).suspects == (0,)


def test_a_rank_that_only_ray_has_lost_waits_for_word_from_its_node():
    def verdict(unconfirmed, silent_for):
        ranks = (RankState(0), RankState(1, death=Death("", 0, unconfirmed=unconfirmed)))
        nodes = [NodeSilence("node a", (0,), 0), NodeSilence("node b", (1,), silent_for)]
        view = GroupView("train", ranks, since_failure=max(timeouts.SETTLE, silent_for))
        found = blame_nodes(Diagnosis("rank_died", "Rank 1 died", (1,), ranks), view, nodes, timeouts.GuardTimeouts())
        return found and found.summary

    assert verdict(True, 0.5) is None
    assert verdict(True, 2.2) == "Node b, with rank 1, went away in train."
    assert verdict(True, 0) == verdict(False, 0.5) == "Rank 1 died"


@slow
@pytest.mark.timeout(500)
@pytest.mark.parametrize(
    ("number", "kind", "engine"),
    [
        pytest.param(signal.SIGKILL, "rank_died", {}, marks=full),
        pytest.param(signal.SIGSTOP, "stall", {"tuner_type": "full", "deepspeed": "zero2"}, marks=full),
    ],
)
def test_a_restarted_run_equals_an_undisturbed_one_bit_for_bit(
    tiny_model, uneven_chats, tmp_path, number, kind, engine
):
    flags = flags_for(tiny_model, uneven_chats, 90, nproc_per_node=2, save_steps=7, stall_timeout=10, **engine)
    swift("sft", *flags, "--output_dir=reference", cwd=tmp_path)
    command, run = Command("sft", *flags, cwd=tmp_path), tmp_path / "run"
    command.wait_for(reached(run, 17))
    os.kill(rank_pid(run, 1), number)

    assert command.finish() == 0, command.err
    assert_same_run(run, tmp_path / "reference", tolerance=0)
    incident = failure(run, "incidents/failure-1.json")
    assert (incident["kind"], incident["suspects"]) == (kind, [1])
    assert not [*run.glob("failure.json"), *run.glob(".*")]


@slow
def test_a_killed_rank_is_replaced_and_sigterm_saves(tiny_model, uneven_chats, tmp_path):
    flags = flags_for(tiny_model, uneven_chats, 100_000, save_steps=7, lora_dropout=0, lr_scheduler_type="constant")
    command, run = Command("sft", *flags, "--nproc_per_node=2", "--save_total_limit=2", cwd=tmp_path), tmp_path / "run"
    command.wait_for(reached(run, 17))
    os.kill(rank_pid(run, 0), signal.SIGKILL)
    command.wait_for(lambda: "tokens/s" in command.out.partition("restart ")[2])
    command.process.terminate()

    assert command.finish() == 143, command.err
    last = losses(run)[-1][0]
    assert (run / "last-checkpoint").resolve().name == f"checkpoint-{last}"
    sft_main([*flags, f"--max_steps={last}", "--gradient_accumulation_steps=4", f"--output_dir={tmp_path / 'alone'}"])
    assert_same_run(run, tmp_path / "alone", 1e-4)


@slow
@pytest.mark.parametrize(
    ("fault", "code", "attempts"),
    [("os.kill(os.getpid(), 9)", 0, ["0", "1"]), pytest.param("raise ValueError", 1, ["0"], marks=full)],
)
def test_swift_run_restarts_a_script_that_died_and_not_one_that_raised(tmp_path, fault, code, attempts):
    (tmp_path / "a.py").write_text(
        f"import os\nprint(count := os.environ['TORCHELASTIC_RESTART_COUNT'])\nif count == '0': {fault}"
    )
    done = swift("run", "--max-restarts=2", "a.py", cwd=tmp_path, code=code)
    assert [line.split()[-1] for line in done.out.splitlines()] == attempts


@slow
@full
def test_under_torchrun_it_trains_saves_on_sigterm_and_resumes(tiny_model, uneven_chats, tmp_path):
    flags = flags_for(tiny_model, uneven_chats, 150, lora_dropout=0, fsdp="fsdp2", resume_from_checkpoint="latest")
    first, run = Command("sft", *flags, cwd=tmp_path, program=TORCHRUN, env=ON_LOOPBACK), tmp_path / "run"
    first.wait_for(reached(run, 3))
    first.process.terminate()
    assert first.finish() != 0
    assert (run / "last-checkpoint").resolve().name == f"checkpoint-{losses(run)[-1][0]}" != "checkpoint-150"

    second = swift("sft", *flags, cwd=tmp_path, program=TORCHRUN, env=ON_LOOPBACK)
    assert second.err.count("there is no guard") == 1
    sft_main(flags_for(tiny_model, uneven_chats, 150, rows_a_rank=4, lora_dropout=0, output_dir=tmp_path / "alone"))
    assert_same_run(run, tmp_path / "alone", 1e-4)


@slow
@full
def test_a_sigterm_for_every_process_of_the_job_still_saves(tiny_model, uneven_chats, tmp_path):
    command = Command("sft", *flags_for(tiny_model, uneven_chats, 100_000, nproc_per_node=2), cwd=tmp_path)
    command.wait_for(reached(run := tmp_path / "run", 3))
    for process in [*(driver := psutil.Process(command.process.pid)).children(recursive=True), driver]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert command.finish(60) == 143
    assert (run / f"checkpoint-{losses(run)[-1][0]}" / "manifest.json").exists(), command.err


@slow
@pytest.mark.timeout(600)
@full
@pytest.mark.parametrize(
    "job",
    [{"rlhf_type": "dpo", "tuner_type": "full"}, {"rlhf_type": "kto", "deepspeed": "zero3", "lora_dropout": 0.1}],
    ids=["dpo", "kto"],
)
def test_preference_training_ends_on_the_same_weights_after_a_rank_is_killed(tiny_model, tmp_path, job):
    data = write_preferences(tmp_path / "pairs.jsonl")
    flags = flags_for(tiny_model, data, 60, nproc_per_node=2, save_steps=7, **job)
    swift("rlhf", *flags, "--output_dir=reference", cwd=tmp_path)
    command, run = Command("rlhf", *flags, cwd=tmp_path), tmp_path / "run"
    command.wait_for(reached(run, 17))
    os.kill(rank_pid(run, 1), signal.SIGKILL)

    assert command.finish() == 0, command.err
    assert failure(run, "incidents/failure-1.json")["kind"] == "rank_died"
    assert command.out.count("computed once") == (job["rlhf_type"] == "dpo")
    assert_same_run(run, tmp_path / "reference", tolerance=0)
