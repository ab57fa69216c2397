"""Whole jobs that read their rows while they train."""

import base64
import io
import json
import os
import shutil
import signal
from contextlib import closing

import psutil
import pytest
from commands import ON_LOOPBACK, TORCHRUN, Command, swift
from jobs import ENGINES, assert_same_curves, assert_same_weights
from preferences import run_ours, trained_by_trl, write_preferences
from runs import assert_same_run, flags_for, losses, rank_pid, reached
from streams import DatasetHub
from tiny import write_rows, write_uneven_chats
from tiny_pooling import pooling_rows
from tiny_vision import noise
from toy_models import chat, toy_tokenizer

from swift import sft_main
from swift.config.errors import UsageError
from swift.llm.train.memory import planner
from swift.llm.train.memory.sizing import Footprint, Sizing
from swift.llm.train.planning import identity, plan
from swift.pipelines.train import stream_feed

pytestmark = pytest.mark.slow
full = pytest.mark.full
STREAMED = {"streaming": True, "shuffle_buffer_size": 6}
SHUFFLED = STREAMED | {"train_dataloader_shuffle": True, "max_steps": 9}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    files = [write_uneven_chats(folder / f"{seed}.jsonl", rows, seed) for seed, rows in enumerate((150, 20))]
    mixing = {"interleave_prob": [0.6, 0.4], "stopping_strategy": "all_exhausted"}
    return SHUFFLED | mixing | {"dataset": files, "packing": True, "packing_length": 300, "save_steps": 4}


@pytest.fixture(scope="module")
def uninterrupted(one_process, mixed):
    return one_process.run(**mixed)


def state_of(checkpoint):
    return json.loads((checkpoint / "trainer_state.json").read_text())


def test_a_stream_trains_as_transformers_does_and_starts_again_at_its_end(one_process, trainer_runs, capfd):
    assert_same_curves(one_process.run(**STREAMED), trainer_runs["lora"][1])
    assert "The data ends after step 3, so it is read again" in capfd.readouterr().err


def test_a_resume_is_exact(one_process, mixed, uninterrupted, capfd):
    checkpoint = uninterrupted.folder / "checkpoint-4"
    assert state_of(checkpoint)["stream"]["chunk"] > 0
    resumed = one_process.run(**mixed, resume_from_checkpoint=checkpoint)
    assert resumed.column("loss") == uninterrupted.column("loss")
    assert_same_weights(resumed, uninterrupted, tolerance=0)
    assert "exactly" not in capfd.readouterr().err


def test_a_checkpoint_from_before_streams_had_positions_keeps_its_rows(one_process, monkeypatch, tmp_path, capfd):
    for number in range(10):
        write_uneven_chats(tmp_path / f"{number}.jsonl", 30, seed=number)
    flags = SHUFFLED | {"dataset": f"{tmp_path}/*.jsonl", "max_steps": 4, "save_steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr(plan, "reads_while_training", lambda *_: False)
        patch.setattr(identity, "_SAMPLED_FILES", 10)
        earlier = one_process.run(**flags)
    shutil.copytree(earlier.folder / "checkpoint-2", tmp_path / "run" / "checkpoint-2")
    resumed = one_process.run(**flags, resume_from_checkpoint="latest", output_dir=tmp_path / "run")
    assert_same_weights(resumed, earlier, tolerance=0)
    assert "has no place in a stream" in capfd.readouterr().err
    assert state_of(resumed.checkpoint)["stream"] is None


@full
@pytest.mark.parametrize("how", ["ignore_data_skip", "other data"])
def test_a_stream_can_start_again_at_a_later_step(one_process, tmp_path, capfd, how):
    rows = write_uneven_chats(tmp_path / "rows.jsonl", 200)
    flags = STREAMED | {"dataset": rows, "learning_rate": 0, "save_steps": 4}
    first = one_process.run(**flags, max_steps=4)
    if how == "other data":
        rows.write_text(rows.read_text() + "\n")
    skip = {"ignore_data_skip": how == "ignore_data_skip"}
    again = one_process.run(**flags, **skip, max_steps=8, resume_from_checkpoint=first.checkpoint)
    assert again.column("loss") == first.column("loss") * 2
    assert ("since the data has changed" in capfd.readouterr().err) == (how == "other data")


@full
def test_epochs_are_saved_validated_and_counted(one_process, uneven_chats):
    flags = STREAMED | {"max_steps": 10**9, "max_epochs": 2, "save_strategy": "epoch", "val_dataset": uneven_chats}
    run = one_process.run(**flags, logging_steps=100)
    assert sorted(path.name for path in run.folder.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-6"]
    assert (run.column("step"), len(run.column("eval_loss"))) == ([1, 3, 6, 6], 2)
    again = one_process.run(**flags, logging_steps=100, output_dir=run.folder, resume_from_checkpoint="latest")
    assert again.result["global_step"] == 6


def test_late_bad_rows_are_listed_and_a_broken_file_ends_the_job_after_a_save(one_process, tmp_path, capfd):
    rows = [chat(f"Q{number}", "A" * 9) | {"unused": "x" * 5000} for number in range(800)]
    rows[29] = chat("Q", "A") | {"messages": [{"role": "robot", "content": "?"}]}
    write_rows(tmp_path / "a.jsonl", rows)
    (tmp_path / "b.jsonl").write_bytes(b"\x1f\x8b\x08 is no gzip file")
    with pytest.raises(UsageError, match=r"b\.jsonl: the gzip file is damaged"):
        one_process.run(
            **STREAMED | {"dataset": f"{tmp_path}/*.jsonl", "max_steps": 10**9, "output_dir": tmp_path / "run"},
            gradient_accumulation_steps=16,
            max_tokens_per_micro_batch=2000,
        )
    step, _ = losses(tmp_path / "run")[-1]
    assert state_of(tmp_path / "run" / "last-checkpoint")["global_step"] == step > 10
    assert "a.jsonl:30: message 1 has the unknown role" in capfd.readouterr().err
    (listed,) = map(json.loads, (tmp_path / "run" / "dropped_rows.jsonl").read_text().splitlines())
    assert listed["source"].endswith("a.jsonl:30")
    assert not [*(tmp_path / "run").glob(".rows*")]


@full
def test_a_row_that_comes_late_and_cannot_fit_is_named(one_process, tmp_path, monkeypatch):
    rows = [chat("Q", "A")] * 60
    rows[20], rows[45] = chat("ab " * 200, "A"), chat("ab " * 8000, "A")
    # A token takes 4,000 bytes, or 2,000 with both layers checkpointed. The first long row fits only then.
    monkeypatch.setattr(planner.MemoryPlanner, "_measure", lambda _: Footprint(2, 1000, 0, 0, 0))
    monkeypatch.setattr(planner.MemoryPlanner, "_state_bytes", lambda *_, **__: 0)
    monkeypatch.setattr(planner, "free_bytes", lambda _: 3000 * len(toy_tokenizer("chatml").encode("ab " * 200)))
    checkpointed, apply = [], planner.MemoryPlanner._apply
    monkeypatch.setattr(planner.MemoryPlanner, "_apply", lambda *two: checkpointed.append(two[1]) or apply(*two))
    flags = {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 10, "max_length": 30_000}
    flags |= {"share_prefixes": False}
    with pytest.raises(UsageError, match=r"rows\.jsonl:46 has [\d,]+ tokens, and does not fit"):
        one_process.run(**STREAMED, **flags, max_tokens_per_micro_batch=64, output_dir=tmp_path / "run")
    assert checkpointed == [Sizing(64, 0), Sizing(64, 2)]
    assert state_of(tmp_path / "run" / "last-checkpoint")["global_step"] == 7


@full
@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_preferences_equal_trl(one_process, tiny_model, tmp_path, kind, tuner):
    data = write_preferences(tmp_path / "pairs.jsonl")
    options = {"loss_type": ["sigmoid"]} if kind == "dpo" else {"desirable_weight": 1.0, "undesirable_weight": 1.0}
    run = run_ours(one_process, data, tuner, rlhf_type=kind, **STREAMED)
    assert_same_curves(run, trained_by_trl(tiny_model, data, tuner, kind, options))
    assert state_of(run.checkpoint)["stream"]


@full
def test_another_reference_scores_a_stream_and_its_validation_and_a_resume_is_exact(one_process, tiny_model, tmp_path):
    data, other = write_preferences(tmp_path / "pairs.jsonl"), one_process.run(tuner_type="full").checkpoint
    flags = {"rlhf_type": "dpo", "ref_model": other, "val_dataset": data, "save_steps": 3}
    run = run_ours(one_process, data, "full", **flags, **STREAMED)
    assert_same_curves(run, trained_by_trl(tiny_model, data, "full", "dpo", {}, other))
    computed_once = run_ours(one_process, data, "full", **flags)
    assert run.column("eval_loss") == pytest.approx(computed_once.column("eval_loss"), abs=1e-4)
    resumed = run_ours(
        one_process, data, "full", **flags, **STREAMED, resume_from_checkpoint=run.folder / "checkpoint-3"
    )
    assert_same_weights(resumed, run, tolerance=0)


@full
@pytest.mark.parametrize(("rows", "kind"), [("single", "seq_cls"), ("triplets", "embedding"), ("lists", "reranker")])
def test_pooling_tasks_train_as_on_prepared_rows(one_process, pooling, tmp_path, rows, kind):
    data = write_rows(tmp_path / "rows.jsonl", pooling_rows(rows, 40))
    flags = {"model": pooling.model("decoder"), "dataset": data, "task_type": kind}
    assert_same_curves(one_process.run(**flags, **STREAMED), one_process.run(**flags).result["log_history"])


@full
def test_images_in_the_rows_leave_the_disk_with_their_chunks(alone, tmp_path, monkeypatch):
    def picture(seed):
        noise(32, 32, seed).save(file := io.BytesIO(), "png")
        return "data:;base64," + base64.b64encode(file.getvalue()).decode()

    rows = [chat("Q", "A")] * 8 + [chat("<image>Q", "A", images=[picture(seed)]) for seed in range(700)]
    flags = {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "gradient_accumulation_steps": 2, "max_steps": 300}
    on_disk, supply = [], stream_feed.StreamFeed.supply

    def counting(*given):
        on_disk.append(len({name for _, _, names in os.walk(tmp_path / "run") for name in names if len(name) == 64}))
        return supply(*given)

    monkeypatch.setattr(stream_feed.StreamFeed, "supply", counting)
    streamed = alone.run(**flags, **STREAMED, output_dir=tmp_path / "run", lr_scheduler_type="constant")
    prepared = alone.run(**flags | {"max_steps": 12}, lr_scheduler_type="constant")
    assert streamed.column("loss")[:12] == pytest.approx(prepared.column("loss"), abs=1e-4)
    assert 0 < max(on_disk) <= 3 * 64 + 24  # Three chunks of 32 steps, and the rows that were looked ahead at.


class TestTwoRanks:
    @pytest.mark.parametrize("engine", ["ddp", pytest.param("zero3", marks=full), pytest.param("fsdp", marks=full)])
    def test_two_ranks_go_on_with_the_rows_of_one(self, two_ranks, mixed, uninterrupted, engine):
        resume = {"resume_from_checkpoint": uninterrupted.folder / "checkpoint-4"} if engine == "ddp" else {}
        run = two_ranks().run(**mixed, **resume, **ENGINES[engine])
        assert_same_curves(run, uninterrupted.result["log_history"])
        assert_same_weights(run, uninterrupted)

    @full
    @pytest.mark.parametrize(("kind", "engine"), [("dpo", "zero3"), ("kto", "fsdp")])
    def test_a_reference_in_memory_is_sharded_too(self, two_ranks, tiny_model, tmp_path, kind, engine):
        data = write_preferences(tmp_path / "pairs.jsonl")
        options = {"loss_type": ["sigmoid"]} if kind == "dpo" else {"desirable_weight": 1.0, "undesirable_weight": 1.0}
        run = run_ours(two_ranks(), data, "full", rlhf_type=kind, **STREAMED, **ENGINES[engine])
        assert_same_curves(run, trained_by_trl(tiny_model, data, "full", kind, options))

    @full
    def test_media_may_first_come_after_the_first_chunk(self, two_ranks, case, vlm, tmp_path, alone):
        flags, _ = case("qwen3_vl", "full")
        rows = [chat("Q", "A")] * 12 + list(map(json.loads, flags["dataset"].read_text().splitlines()))
        flags = flags | {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 4}
        run = two_ranks(*vlm("qwen3_vl").values()).run(**flags, **STREAMED, **ENGINES["zero3"])
        prepared = two_ranks(*vlm("qwen3_vl").values()).run(**flags, **ENGINES["zero3"])
        assert_same_curves(run, prepared.result["log_history"])


@full
@pytest.mark.timeout(500)
def test_a_restarted_stream_equals_an_undisturbed_one_bit_for_bit(tiny_model, tmp_path):
    rows = write_uneven_chats(tmp_path / "rows.jsonl", 1000)
    flags = flags_for(tiny_model, rows, 120, nproc_per_node=2, save_steps=25, **STREAMED)
    swift("sft", *flags, "--output_dir=reference", cwd=tmp_path)
    command, run = Command("sft", *flags, cwd=tmp_path), tmp_path / "run"
    command.wait_for(reached(run, 38))
    os.kill(rank_pid(run, 1), signal.SIGKILL)
    assert command.finish() == 0, command.err
    assert_same_run(run, tmp_path / "reference", tolerance=0)
    assert (run / "incidents" / "failure-1.json").exists()
    assert not [*run.glob(".*")]


@full
@pytest.mark.timeout(400)
def test_under_torchrun_a_stream_has_the_rows_of_one_process_and_resumes(tiny_model, tmp_path):
    rows = write_uneven_chats(tmp_path / "rows.jsonl", 100)
    flags, run = flags_for(tiny_model, rows, 12, lora_dropout=0, save_steps=5, **STREAMED), tmp_path / "run"
    swift("sft", *flags, "--fsdp=fsdp2", cwd=tmp_path, program=TORCHRUN, env=ON_LOOPBACK)
    sft_main([*flags, "--gradient_accumulation_steps=4", f"--output_dir={tmp_path / 'alone'}"])
    assert_same_run(run, tmp_path / "alone", 1e-4)
    again = ["--fsdp=fsdp2", "--resume_from_checkpoint=run/checkpoint-5", "--output_dir=again"]
    swift("sft", *flags, *again, cwd=tmp_path, program=TORCHRUN, env=ON_LOOPBACK)
    assert losses(tmp_path / "again") == losses(run)[5:]


@full
@pytest.mark.timeout(100)
@pytest.mark.parametrize("rows", [10, 500], ids=["in the first look", "in the first chunk"])
def test_a_hub_that_stalls_before_step_1_is_named(tiny_model, tmp_path, rows):
    data = write_rows(tmp_path / "rows", [chat(f"Q{number}", "A") | {"unused": "x" * 5000} for number in range(rows)])
    with closing(DatasetHub({f"train-{number}.jsonl": data.read_bytes() for number in (1, 2)})) as hub:
        hub.fault = lambda name, start: "hang" if name == "train-2.jsonl" else None
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
        flags = flags_for(tiny_model, "some/set", 60, streaming=True, stall_timeout=4)
        failed = swift("sft", *flags, cwd=tmp_path, env=env, code=1)
    assert "Reading some/set/train-2.jsonl has made no progress for 4 s" in failed.err


@full
def test_a_hub_that_stalls_ends_all_ranks_and_the_job_resumes(tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows", [chat(f"Q{number}", "A") | {"unused": "x" * 5000} for number in range(600)])
    with closing(DatasetHub({f"train-{number}.jsonl": rows.read_bytes() for number in (1, 2)})) as hub:
        hub.fault = lambda name, start: "hang" if name == "train-2.jsonl" else None
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
        flags = flags_for(tiny_model, "some/set", 60, 8, nproc_per_node=2, stall_timeout=15, **STREAMED)
        failed = swift("sft", *flags, cwd=tmp_path, env=env, code=1)
        assert "Reading some/set/train-2.jsonl has made no progress for 15 s" in failed.err
        assert state_of(tmp_path / "run" / "last-checkpoint")["global_step"] == losses(tmp_path / "run")[-1][0]
        hub.fault = lambda name, start: None
        swift("sft", *flags, "--resume_from_checkpoint=latest", cwd=tmp_path, env=env)
    assert [step for step, _ in losses(tmp_path / "run")] == list(range(1, 61))
    assert not list((tmp_path / "hub").glob("**/train-*"))


@full
@pytest.mark.parametrize(
    ("victim", "number", "code", "words"),
    [
        ("reader", signal.SIGKILL, 1, "rows.jsonl ended with status -9"),
        ("driver", signal.SIGTERM, 143, "stopped by SIGTERM"),
        ("driver", signal.SIGKILL, -9, ""),
    ],
)
def test_no_process_outlives_a_stream(tiny_model, tmp_path, victim, number, code, words):
    rows = write_uneven_chats(tmp_path / "rows.jsonl", 100)
    command = Command("sft", *flags_for(tiny_model, rows, 10**9, **STREAMED), cwd=tmp_path)
    command.wait_for(reached(tmp_path / "run", 10))
    driver = psutil.Process(command.process.pid)
    (reader,) = (child for child in driver.children() if "read_ahead" in " ".join(child.cmdline()))
    (reader if victim == "reader" else driver).send_signal(number)
    assert command.finish(60) == code
    assert words in command.err
    assert (tmp_path / "run" / "last-checkpoint").exists() == (code != -9)
