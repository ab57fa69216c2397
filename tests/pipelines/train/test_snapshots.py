"""Restarts from host memory. The oracle is the same job, undisturbed and without snapshots."""

import json
import os
import shutil
import signal
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from commands import Command, swift
from jobs import ENGINES, ZERO3, assert_same_weights, cells
from preferences import write_preferences
from rollouts import run_ours, write_prompts
from runs import assert_same_run, flags_for, rank_pid, reached

from swift.llm.checkpoint.snapshot import memory_shortage
from swift.llm.train.tracking.goodput import Goodput
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.train.snapshots import Snapshots
from swift.ray import RayHelper, Restarts, WorkerError
from swift.ray.lockstep.snapshot import Diagnosis
from swift.system.memory_files import MemoryFile, MemoryFileHolder
from swift.system.processes import alive

slow, full = pytest.mark.slow, pytest.mark.full
PLUGIN = str(Path(__file__).parents[2] / "support/training_plugin.py")
GIB = 2**30
ON = {"max_restarts": 3, "snapshot_steps": 2}
HPZ = {"zero_optimization": ZERO3["zero_optimization"] | {"zero_hpz_partition_size": 2}}
_OF_THE_CLOCK = ("time", "train_speed", "tokens_per_second", "memory", "mfu")


def logged(run):
    lines = map(json.loads, (run.folder / "logging.jsonl").read_text().splitlines()[:-1])
    return [
        {key: value for key, value in line.items() if not any(map(key.__contains__, _OF_THE_CLOCK))} for line in lines
    ]


def assert_undisturbed(run, reference):
    assert logged(run) == logged(reference)
    assert_same_weights(run, reference, tolerance=0)


@contextmanager
def fault_at(step, before=lambda snapshots: None, cause="SIGKILL"):
    """Shared ranks cannot be killed, so the driver is told of a death, and they build their trainers anew."""
    take, faults = Snapshots.take_if_due, [step]
    death = WorkerError(Diagnosis("rank_died", f"Rank 1 died ({cause}).", (1,), ()))

    def failing(self, worker, reached, pause):
        if reached in faults:
            faults.clear()
            worker.finish_saving()
            before(self)
            raise death
        take(self, worker, reached, pause)

    def recover(self, error, step=None, while_starting=False, is_avoidable=False):
        if error is not death and not is_avoidable:
            raise error
        return 2

    with patch.object(Snapshots, "take_if_due", failing), patch.object(Restarts, "recover", recover):
        yield


def test_snapshots_leave_a_node_room():
    def fits(needed, held, free):
        return memory_shortage(needed * GIB, held * GIB, free * GIB, 100 * GIB, share=0.5) is None

    assert fits(40, held=0, free=80)
    assert fits(40, held=20, free=60)
    assert not fits(41, held=0, free=80)
    assert not fits(6, held=0, free=15)
    assert fits(40, held=40, free=11)  # A checkpoint's copy may take the rest for a while.
    assert not fits(40, held=40, free=9)


def test_a_file_whose_holder_has_ended_is_not_mistaken_for_another():
    holder = MemoryFileHolder()
    (first,) = holder.hold(["a"])
    assert holder.hold(["a"]) == [first]
    (second,) = holder.hold(["b"])
    with pytest.raises(FileNotFoundError), MemoryFile(second.path, first.name).opened():
        pass
    holder.hold([])
    assert not os.path.exists(second.path)


def test_lost_steps_are_not_useful_time():
    goodput = Goodput(time.monotonic() - 1000)
    for step, seconds in (1, 10), (2, 20), (2, 5), (3, 400):  # Step 2 is validated.
        goodput.add(step, seconds)
    goodput.rewind(2)
    goodput.add(3, 65)
    assert goodput.summary() == pytest.approx({"goodput": 0.1, "useful_seconds": 100, "total_seconds": 1000}, rel=0.05)


def restart_line(capfd):
    out, err = capfd.readouterr()
    (line,) = (line.removeprefix("restart").strip() for line in out.splitlines() if line.startswith("restart"))
    return line, err


FROM_STEP_2 = "after step 2, on 2 ranks, from a snapshot in host memory"


@slow
class TestTwoRanks:
    @pytest.mark.parametrize(
        ("engine", "tuner", "dtype"),
        cells(
            ENGINES,
            ("lora", "full"),
            ("float32", "bfloat16"),
            quick=[("zero3", "full", "bfloat16")],
        ),
    )
    def test_every_engine_goes_on_from_a_snapshot_bit_for_bit(self, two_ranks, capfd, engine, tuner, dtype):
        flags = {"tuner_type": tuner, "torch_dtype": dtype, "logging_steps": 3, **ENGINES[engine]}
        flags |= {"lora_dropout": 0.1} if tuner == "lora" else {}
        reference = two_ranks().run(**flags)
        with fault_at(4):
            run = two_ranks().run(**flags, **ON)
        assert restart_line(capfd)[0] == FROM_STEP_2
        assert_undisturbed(run, reference)

    @full
    @pytest.mark.parametrize(
        "flags",
        [
            {"torch_dtype": "float16"},
            {"torch_dtype": "float16", "deepspeed": "zero2"},
            {"deepspeed": "zero3", "tuner_type": "full"},
            {"deepspeed": HPZ, "tuner_type": "full"},
            {"optimizer": "decaying", "external_plugins": PLUGIN},
            {"optim": "adamw_8bit", "tuner_type": "full"},
            {"rlhf_type": "dpo", "tuner_type": "full"},
            {"rlhf_type": "kto", **ENGINES["zero3"]},
        ],
        ids=["float16", "float16-zero2", "whole-weights", "hpz", "plug-in", "8-bit", "dpo", "kto"],
    )
    def test_so_do_other_optimizers_and_tasks(self, two_ranks, capfd, tmp_path, flags):
        if "rlhf_type" in flags:
            flags = flags | {"dataset": write_preferences(tmp_path / "pairs.jsonl")}
        reference = two_ranks().run(**flags)
        with fault_at(4):
            run = two_ranks().run(**flags, **ON)
        assert restart_line(capfd)[0] == FROM_STEP_2
        assert_undisturbed(run, reference)

    @pytest.mark.parametrize("engine", cells(("ddp", "zero2", "zero3", "fsdp"), quick=[]))
    def test_so_does_grpo_with_a_reference_that_moves(self, two_ranks, capfd, tmp_path, engine):
        prompts = write_prompts(tmp_path / "prompts.jsonl")
        flags = {"steps_per_generation": 8, "sync_ref_model": True, "ref_model_sync_steps": 1, **ENGINES[engine]}
        reference = run_ours(two_ranks(), prompts, "full", ranks=2, max_steps=11, **flags)
        with fault_at(10):  # A rollout has two steps, so the snapshot that is due at step 5 waits for step 6.
            run = run_ours(two_ranks(), prompts, "full", ranks=2, max_steps=11, **flags, **ON | {"snapshot_steps": 5})
        assert restart_line(capfd)[0] == FROM_STEP_2.replace("step 2", "step 6")
        assert_undisturbed(run, reference)

    @full
    @pytest.mark.parametrize("kind", ["grpo", "dpo"])
    def test_so_do_streams_with_a_reference_in_memory(self, two_ranks, capfd, tmp_path, kind):
        """The fault comes in a later chunk than the snapshot's."""
        flags = {"streaming": True, "shuffle_buffer_size": 2, "train_dataloader_shuffle": True, "max_steps": 11}
        if kind == "grpo":
            prompts = write_prompts(tmp_path / "prompts.jsonl", rows=40)
            train = partial(run_ours, two_ranks(), prompts, "full", ranks=2, num_iterations=2, **flags)
        else:
            pairs = write_preferences(tmp_path / "pairs.jsonl", rows=80)
            train = partial(two_ranks().run, dataset=pairs, rlhf_type="dpo", tuner_type="full", **flags)
        reference = train()
        with fault_at(8):
            run = train(**ON | {"snapshot_steps": 4})
        assert restart_line(capfd)[0] == FROM_STEP_2.replace("step 2", "step 4")
        assert_undisturbed(run, reference)

    def test_the_best_checkpoint_and_early_stopping_survive_without_saved_optimizers(
        self, two_ranks, uneven_chats, capfd
    ):
        # The loss falls, so the first validation stays the best, and the second save after it stops the run.
        flags = {"val_dataset": uneven_chats, "greater_is_better": True, "early_stop_interval": 2}
        flags |= {"save_steps": 2, "save_only_model": True, "max_steps": 9}
        reference = two_ranks().run(**flags)
        with fault_at(5):
            run = two_ranks().run(**flags, max_restarts=3, snapshot_steps=1)
        assert restart_line(capfd)[0] == FROM_STEP_2.replace("step 2", "step 4")
        assert (run.result["global_step"], Path(run.result["best_model_checkpoint"]).name) == (6, "checkpoint-2")
        assert run.result["best_metric"] == reference.result["best_metric"]
        kept = sum(run.column("train_speed(s/it)")) + sum(run.column("eval_runtime"))
        assert run.result["useful_seconds"] == pytest.approx(kept, abs=0.002)
        assert_undisturbed(run, reference)

    @full
    def test_it_falls_back_as_far_as_it_must(self, two_ranks, capfd):
        reference = two_ranks().run(max_steps=7)

        def restarted(**flags):
            assert_undisturbed(two_ranks().run(max_steps=7, **ON | flags), reference)
            return restart_line(capfd)

        def tear_the_other_slot(snapshots):
            for files in snapshots._files:
                with files[1 - snapshots._taken[-1].slot].opened() as file:
                    file.write(b"half of the next snapshot")

        with fault_at(6, tear_the_other_slot):
            assert restarted()[0] == FROM_STEP_2.replace("step 2", "step 4")

        with fault_at(6, lambda _: RayHelper.memory_files(0)):
            line, notes = restarted()
        assert line == "from the first step, on 2 ranks"
        assert notes.count("The snapshot of step 4 was lost") == 1

    @full
    def test_a_resumed_job_restarts_from_its_snapshot_after_its_first_checkpoint_is_pruned(self, two_ranks, capfd):
        reference = two_ranks().run(max_steps=7, save_steps=1, tuner_type="full")
        flags = {"resume_from_checkpoint": (resumed := reference.folder / "checkpoint-1"), "save_steps": 3}
        with fault_at(5, lambda _: shutil.rmtree(resumed)):
            run = two_ranks().run(max_steps=7, tuner_type="full", **flags, **ON | {"snapshot_steps": 1})
        assert restart_line(capfd)[0] == FROM_STEP_2.replace("step 2", "step 4")
        assert logged(run) == logged(reference)[1:]
        assert_same_weights(run, reference, tolerance=0)

    def test_a_checkpoint_that_the_fault_cut_short_is_not_skipped(self, two_ranks, capfd):
        commit, lost = RunRecord.add_saved_files, []

        def losing_the_first(self, report):
            lost[:] = lost or [report.staging]
            return None if report.staging in lost else commit(self, report)

        with fault_at(5), patch.object(RunRecord, "add_saved_files", losing_the_first):
            run = two_ranks().run(max_steps=6, save_steps=3, max_restarts=3, snapshot_steps=1)
        assert restart_line(capfd)[0] == FROM_STEP_2
        assert (run.folder / "checkpoint-3/manifest.json").exists()

    @pytest.mark.parametrize("trouble", ["unwritable", pytest.param("out of memory", marks=full)])
    def test_without_memory_for_snapshots_the_last_checkpoint_is_used(self, two_ranks, capfd, trouble):
        hold = RayHelper.memory_files

        def files(count, role):
            return [[MemoryFile("/dev/full", "full")] * count] * 2 if trouble == "unwritable" else hold(count, role)

        with fault_at(3, cause=trouble), patch.object(RayHelper, "memory_files", files):
            run = two_ranks().run(save_steps=3, save_only_model=True, **ON)
        line, notes = restart_line(capfd)
        assert (line, run.result["global_step"]) == ("after step 3, on 2 ranks", 5)
        assert notes.count("Snapshots in host memory are off") == 1


def snapshot_files(process):
    """The holder, path and size of each of the job's files in memory."""
    found = []
    for child in process.children(recursive=True):
        with suppress(OSError):
            for link in Path(f"/proc/{child.pid}/fd").iterdir():
                with suppress(OSError):
                    if "memfd:swift-" in os.readlink(link):
                        found.append((child, link, link.stat().st_size))
    return found


@slow
@full
@pytest.mark.timeout(500)
@pytest.mark.parametrize("engine", [{}, {"deepspeed": "zero3"}], ids=["ddp", "zero3"])
def test_a_killed_rank_costs_only_the_steps_since_the_snapshot(tiny_model, uneven_chats, tmp_path, engine):
    flags = flags_for(tiny_model, uneven_chats, 60, nproc_per_node=2, save_only_model=True, **engine)
    swift("sft", *flags, "--output_dir=reference", "--snapshot_steps=0", cwd=tmp_path)
    command, run = Command("sft", *flags, "--snapshot_steps=4", cwd=tmp_path), tmp_path / "run"
    command.wait_for(reached(run, 17))
    os.kill(rank_pid(run, 1), signal.SIGKILL)

    assert command.finish() == 0, command.err
    assert int(command.out.partition("restart    after step ")[2].partition(",")[0]) >= 16
    assert_same_run(run, tmp_path / "reference", tolerance=0)


@slow
@full
@pytest.mark.timeout(500)
def test_a_rank_that_dies_twice_at_one_step_ends_the_job(tiny_model, uneven_chats, tmp_path):
    flags = flags_for(tiny_model, uneven_chats, 9, nproc_per_node=2, snapshot_steps=2, external_plugins=PLUGIN)
    done = swift("sft", *flags, "--callbacks=dies", cwd=tmp_path, code=1)
    assert FROM_STEP_2 in done.out
    assert "the same fault came twice at step 4" in done.err


@slow
@full
@pytest.mark.timeout(500)
def test_a_snapshot_that_cannot_be_read_does_not_end_the_job(tiny_model, uneven_chats, tmp_path):
    flags = flags_for(tiny_model, uneven_chats, 100_000, nproc_per_node=2, snapshot_steps=2, max_restarts=2)
    command, run = Command("sft", *flags, cwd=tmp_path), tmp_path / "run"
    command.wait_for(reached(run, 5))
    os.kill(rank_pid(run, 0), signal.SIGKILL)
    command.wait_for(lambda: "Restart 1" in command.err)
    for _, path, _ in snapshot_files(psutil.Process(command.process.pid)):
        os.truncate(path, 0)
    command.wait_for(lambda: "tokens/s" in command.out.partition("from the first step")[2])
    command.process.terminate()
    assert command.finish() == 143
    assert "could not start from one" in command.err


@slow
@full
def test_by_default_snapshots_are_taken_and_a_killed_driver_frees_them(tiny_model, uneven_chats, tmp_path):
    flags = flags_for(tiny_model, uneven_chats, 100_000, nproc_per_node=2, save_strategy="no")
    command = Command("sft", *flags, cwd=tmp_path)
    driver = psutil.Process(command.process.pid)
    command.wait_for(reached(tmp_path / "run", 1))
    command.wait_for(lambda: sum(size > 0 for *_, size in snapshot_files(driver)) >= 2)
    holders = {holder for holder, *_ in snapshot_files(driver)}
    driver.kill()

    deadline = time.monotonic() + 30
    while any(map(alive, holders)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(alive, holders))
