"""Checkpoints in one process: the background writer, signals, the clock, and finding the newest whole one."""

import errno
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from jobs import LEARNING_RATE, ROWS_PER_STEP, STEPS, Jobs, assert_same_curves, assert_same_weights
from oracle import train_text_model

from swift.config.errors import SwiftError, UsageError
from swift.llm.checkpoint import optimizer_state
from swift.llm.checkpoint.format import committed, read_checkpoint, step_of
from swift.llm.checkpoint.run_folder import run_folder
from swift.llm.train.tracking.run_log import RunLog

pytestmark = pytest.mark.slow

VERSION_1 = Path(__file__).parents[2] / "fixtures" / "checkpoint-v1"


@pytest.fixture(scope="module")
def jobs(tiny_model, uneven_chats, tmp_path_factory):
    return Jobs(tiny_model, uneven_chats, tmp_path_factory)


@pytest.fixture(scope="module")
def whole(jobs):
    return jobs.run(save_steps=1, tuner_type="full")


@pytest.fixture(autouse=True)
def _ctrl_c():
    """A shell's `&` has it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def after_step(step, action):
    add_step = RunLog.add_step
    return patch.object(RunLog, "add_step", lambda log, m: (add_step(log, m), m.step == step and action())[0])


def saved(folder):
    return [step_of(path) for path in committed(folder)]


def test_training_goes_on_during_the_writing_and_does_not_change_what_is_written(jobs, whole):
    later, mkdir = threading.Event(), Path.mkdir

    def held_up(path, *args, **kwargs):
        assert path.name != ".rank-0" or later.wait(30)
        return mkdir(path, *args, **kwargs)

    with patch.object(Path, "mkdir", held_up), after_step(5, later.set):
        run = jobs.run(save_steps=3, tuner_type="full")
    for name in ("model.safetensors", "optimizer/rank-0.safetensors"):
        assert (run.folder / "checkpoint-3" / name).read_bytes() == (whole.folder / "checkpoint-3" / name).read_bytes()


def test_a_full_disk_ends_the_job_and_leaves_the_last_checkpoint(jobs, tmp_path):
    save_file = optimizer_state.save_file

    def fill_up(tensors, path):
        save_file(tensors, path)
        if "checkpoint-4" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with patch.object(optimizer_state, "save_file", fill_up), pytest.raises(SwiftError, match="checkpoint-4: No space"):
        jobs.run(save_steps=2, save_total_limit=1, output_dir=tmp_path)
    assert read_checkpoint(tmp_path / "last-checkpoint").state.global_step == 2
    assert not list(tmp_path.glob(".*"))


def test_ctrl_c_saves_and_the_same_command_goes_on(jobs, whole, tmp_path):
    flags = {"tuner_type": "full", "output_dir": tmp_path, "resume_from_checkpoint": "latest"}
    with after_step(2, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        jobs.run(**flags)
    assert saved(tmp_path) == [3]
    run = jobs.run(**flags)
    assert run.column("loss") == whole.column("loss")
    assert_same_weights(run, whole, tolerance=0)


def test_a_second_ctrl_c_stops_at_once(jobs, tmp_path):
    def twice():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.2)

    with after_step(2, twice), pytest.raises(KeyboardInterrupt):
        jobs.run(output_dir=tmp_path)
    assert saved(tmp_path) == []


def test_the_clock_saves(jobs):
    assert saved(jobs.run(save_minutes=1e-9, save_strategy="no").folder) == [1, 2, 3, 4, 5]
    assert saved(jobs.run(save_minutes=60).folder) == [5]


@pytest.mark.parametrize("given", ["latest", "run", "parent"])
def test_torn_checkpoints_are_passed_over(jobs, whole, tmp_path, capfd, given):
    shutil.copytree(whole.folder, run := tmp_path / "v9-20260101-000000", symlinks=True)
    shutil.copytree(whole.folder / "checkpoint-5", tmp_path / "v8-20260101-000000" / "checkpoint-5")
    (tmp_path / "v10-20260101-000000").mkdir()
    (run / "checkpoint-5" / "manifest.json").unlink()
    os.truncate(run / "checkpoint-4" / "model.safetensors", 1000)
    with (run / "checkpoint-3" / "optimizer" / "rank-0.safetensors").open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(b"\1" * 4096)

    where = {"latest": "latest", "run": run, "parent": tmp_path}[given]
    resumed = jobs.run(tuner_type="full", resume_from_checkpoint=where, output_dir=tmp_path, add_version=True)
    out, err = capfd.readouterr()
    assert "continuing after step 2" in out
    assert all(f"Passing over {run}/checkpoint-{step}" in err for step in (3, 4, 5))
    assert_same_weights(resumed, whole, tolerance=0)


def test_latest_does_not_start_afresh_over_damaged_checkpoints(jobs, whole, tmp_path):
    shutil.copytree(whole.checkpoint, tmp_path / "checkpoint-5")
    os.truncate(tmp_path / "checkpoint-5" / "model.safetensors", 10)
    with pytest.raises(UsageError, match=r"No checkpoint in .* is whole"):
        jobs.run(tuner_type="full", resume_from_checkpoint="latest", output_dir=tmp_path)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_trainers_checkpoint_resumes_with_its_optimizer(jobs, tiny_model, uneven_chats, tmp_path, tuner):
    options = {"rows_per_step": ROWS_PER_STEP, "steps": STEPS, "learning_rate": LEARNING_RATE, "save_steps": 2}
    _, lines = train_text_model(tiny_model, uneven_chats, tmp_path, lora=tuner == "lora", **options)
    assert_same_curves(jobs.run(tuner_type=tuner, resume_from_checkpoint=tmp_path / "checkpoint-2"), lines[2:])


def test_an_optimizer_file_that_holds_code_is_not_run(jobs, whole, tmp_path, capfd):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    ignored = shutil.ignore_patterns("optimizer", "manifest.json")
    shutil.copytree(whole.folder / "checkpoint-2", foreign := tmp_path / "checkpoint-2", ignore=ignored)
    torch.save(Payload(), foreign / "optimizer.pt")
    jobs.run(tuner_type="full", resume_from_checkpoint=foreign)
    assert "The optimizer starts afresh" in capfd.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_a_version_1_checkpoint_resumes(jobs, capfd):
    """It was written by two ranks under ZeRO-3, after step 2 of this job."""
    flags = {"lora_rank": 2, "target_modules": "q_proj"}
    run = jobs.run(resume_from_checkpoint=VERSION_1, **flags)
    assert "continuing after step 2" in capfd.readouterr().out
    assert_same_weights(run, jobs.run(**flags), tolerance=1e-5)


def test_jobs_that_share_a_folder_each_resume_their_own_run(jobs, tmp_path):
    shared = {"output_dir": tmp_path, "add_version": True}
    first, second = (jobs.run(learning_rate=rate, **shared) for rate in (1e-3, 2e-3))
    again = {"learning_rate": 1e-3, "resume_from_checkpoint": "latest", **shared}
    assert jobs.run(**again).checkpoint == first.checkpoint
    with run_folder(first.checkpoint.parent, add_version=False):
        with pytest.raises(UsageError, match="Another job with these flags"):
            jobs.run(**again)
        assert jobs.run(**again | {"learning_rate": 2e-3}).checkpoint == second.checkpoint


def test_the_limit_spares_an_earlier_runs_checkpoint_in_the_same_folder(jobs, tmp_path):
    jobs.run(max_steps=1, output_dir=tmp_path)
    jobs.run(max_steps=2, output_dir=tmp_path)
    jobs.run(max_steps=3, output_dir=tmp_path, resume_from_checkpoint="latest", save_total_limit=1)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]


def test_one_command_starts_from_an_adapter_that_has_lost_its_optimizer_and_later_resumes(jobs, tmp_path, capfd):
    shutil.rmtree((adapter := jobs.run(max_steps=1).checkpoint) / "optimizer")
    flags = {"adapters": adapter, "resume_from_checkpoint": "latest", "output_dir": tmp_path, "lora_dropout": 0.1}
    jobs.run(max_steps=1, **flags)
    assert f"weights    {adapter}" in capfd.readouterr().out
    jobs.run(max_steps=2, max_tokens_per_micro_batch=64, **flags)
    out, err = capfd.readouterr()
    assert "continuing after step 1" in out
    assert "--max_tokens_per_micro_batch was 300" in err
