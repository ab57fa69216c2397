"""What is chosen for speed and memory, none of which may change a loss."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import assert_same_curves
from tiny import save_tiny_model, tiny_causal_lm, write_rows
from torch.utils.flop_counter import FlopCounterMode
from toy_models import chat

from swift.config.errors import UsageError
from swift.llm.data.batching.packing import pack
from swift.llm.model.flops import flops_of
from swift.llm.train.memory import planner, probe
from swift.llm.train.memory.sizing import Footprint, SizingLimits, choose_sizing

pytestmark = pytest.mark.slow

FOOTPRINT = Footprint(layers=10, layer=100, layer_pairs=0, layer_input=5, rest=20)


def chosen(run):
    args = json.loads((run.folder / "args.json").read_text())
    return args["max_tokens_per_micro_batch"], args["gradient_checkpointing"]


@given(st.integers(0, 10**7), st.integers(1, 3000))
def test_as_few_layers_are_recomputed_as_let_enough_tokens_fit(room, longest):
    sizing = choose_sizing(FOOTPRINT, room, SizingLimits(longest, efficient=500, most=4000))

    def need(tokens, recomputed):
        return tokens * ((12 - recomputed) * 100 + recomputed * 5 + 20)

    goal = max(longest, 500)
    assert sizing.checkpointed == 10 or need(goal, sizing.checkpointed) <= room
    assert sizing.checkpointed == 0 or need(goal, sizing.checkpointed - 1) > room
    assert sizing.tokens == 1 or need(sizing.tokens, sizing.checkpointed) <= room
    assert sizing.tokens == 4000 or need(sizing.tokens + 1, sizing.checkpointed) > room


@given(st.integers(0, 10**7), st.integers(1, 9000), st.booleans())
def test_what_the_user_gives_wins(room, tokens, recompute):
    sizing = choose_sizing(FOOTPRINT, room, SizingLimits(100, 500, 4000, tokens, recompute))
    assert (sizing.tokens, sizing.checkpointed) == (tokens, 10 * recompute)


@pytest.mark.full
def test_less_memory_means_smaller_passes_then_recomputing_then_a_refusal(one_process, trainer_runs, monkeypatch):
    monkeypatch.setattr(probe, "working_bytes", lambda *_: 0)
    seen = []
    for free in np.geomspace(5e7, 1e5, 40):
        monkeypatch.setattr(planner, "free_bytes", lambda _, free=free: free)
        try:
            run = one_process.run(max_tokens_per_micro_batch=None, max_steps=1, save_strategy="no")
        except UsageError as error:
            seen.append(str(error))
            break
        assert run.column("loss")[0] == pytest.approx(trainer_runs["lora"][1][0]["loss"], abs=1e-4)
        seen.append(chosen(run))
    assert seen[0] == (1024, False)
    assert any(tokens < 1024 and not recomputes for tokens, recomputes in seen[:-1])
    assert seen[-2][1]
    assert all(words in seen[-1] for words in ("chats.jsonl:", "does not fit in memory", "--max_length"))


def test_a_worst_batch_that_runs_out_of_memory_is_made_smaller(one_process, trainer_runs, monkeypatch):
    trial_pass = planner.MemoryPlanner.trial_pass

    def within_limit(self, batch):
        if batch.input_ids.numel() > 500:
            raise torch.OutOfMemoryError
        trial_pass(self, batch)

    monkeypatch.setattr(planner.MemoryPlanner, "trial_pass", within_limit)
    monkeypatch.setattr(planner, "free_bytes", lambda _: 4e7)
    run = one_process.run(max_tokens_per_micro_batch=None)
    assert 250 < chosen(run)[0] <= 520
    assert_same_curves(run, trainer_runs["lora"][1])


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not shutil.which("g++"), reason="torch needs a C++ compiler")
@pytest.mark.parametrize(
    "use_cpu", [pytest.param(True, marks=pytest.mark.full), pytest.param(False, marks=pytest.mark.gpu)]
)
def test_compiled_layers_give_the_same_losses_and_compile_nothing_after_the_start(
    one_process, trainer_runs, monkeypatch, forbid_recompiling, use_cpu
):
    fit = planner.MemoryPlanner.fit

    def then_forbid_compiling(self, once_sized):
        sizing = fit(self, once_sized)
        forbid_recompiling()
        return sizing

    monkeypatch.setattr(planner.MemoryPlanner, "fit", then_forbid_compiling)
    run = one_process.run(torch_compile=True, use_cpu=use_cpu, torch_dtype="float32")
    assert json.loads((run.folder / "args.json").read_text())["torch_compile"]
    assert_same_curves(run, trainer_runs["lora"][1])


def test_a_compiler_that_fails_is_named_and_done_without(one_process, trainer_runs, monkeypatch, caplog):
    def broken(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    assert_same_curves(one_process.run(torch_compile=True), trainer_runs["lora"][1])
    assert "not compiled, which is slower" in caplog.text


@pytest.mark.parametrize("value", [True, False])
def test_ms_swifts_speed_flags_are_answered_and_change_no_loss(one_process, trainer_runs, capfd, value):
    names = ["padding_free", "use_logits_to_keep", "use_liger_kernel", "group_by_length"]
    assert_same_curves(one_process.run(**dict.fromkeys(names, value)), trainer_runs["lora"][1])
    out, err = capfd.readouterr()
    assert (err.count("is already in effect"), "padded" in out) == (4 * value, not value)


@given(st.lists(st.integers(1, 120), min_size=1, max_size=80), st.none() | st.integers(0, 9))
def test_packs_hold_each_row_once_and_no_two_could_be_one(lengths, seed):
    lengths = np.array(lengths)
    packs = pack(lengths, 100, seed)
    members = [packs.rows_of([index]) for index in range(len(packs))]
    assert sorted(np.concatenate(members)) == list(range(len(lengths)))
    assert all(len(rows) == 1 or lengths[rows].sum() <= 100 for rows in members)
    assert len(packs) == 1 or sum(sorted(lengths[rows].sum() for rows in members)[:2]) > 100


def test_with_packing_a_step_counts_packs(one_process, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [chat("a" * 10, letter * 10) for letter in "abcdefghijkl"])
    flags = {"dataset": data, "max_steps": -1, "num_train_epochs": 1}
    packed = one_process.run(packing=True, max_length=3 * 42 + 10, gradient_accumulation_steps=2, **flags)
    assert packed.column("loss") == pytest.approx(one_process.run(**flags).column("loss"), abs=1e-5)


def test_the_estimate_of_arithmetic_is_near_torchs_count():
    model, ids = tiny_causal_lm(attn_implementation="eager"), torch.ones(1, 8, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    assert flops_of(model).of(np.array(8), np.array(8)) == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_prepared_rows_are_reused_until_anything_changes_them(one_process, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("SWIFT_CACHE", str(tmp_path / "cache"))
    model = save_tiny_model(tmp_path / "model")
    data = write_rows(tmp_path / "rows.jsonl", [chat("a", "b"), chat("c", "d"), chat("e", "f"), chat("g" * 99, "h")])

    def run(**flags):
        defaults = {"model": model, "dataset": data, "max_length": 60, "split_dataset_ratio": 0.3, "max_steps": 1}
        done = one_process.run(**defaults | flags)
        out, err = capfd.readouterr()
        assert "Dropped 1 row" in err
        assert (done.folder / "val_dataset.jsonl").exists()
        return "from the cache" in out, done.column("loss"), done.column("eval_loss")

    cached, *losses = run()
    assert not cached
    assert run(learning_rate=1e-3)[:2] == (True, losses[0])
    for flags in ({"system": "x"}, {"max_length": 61}, {"split_dataset_ratio": 0.5}, {"load_from_cache_file": False}):
        assert not run(**flags)[0]
    for ids in (tmp_path / "cache").glob("rows/*/train/ids.bin"):
        ids.write_bytes(b"cut")
    assert run() == (False, *losses)
    for path, old, new in (data, '"b"', '"z"'), (model / "chat_template.jinja", "kind", "nice"):
        path.write_text(path.read_text().replace(old, new))
        assert [run()[0], run()[0]] == [False, True]
