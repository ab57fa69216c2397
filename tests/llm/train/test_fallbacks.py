"""An optimisation that raises is given up with one line, on all ranks together, and changes no loss."""

import itertools
import json
import os
import traceback
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import ENGINES, assert_same_curves, shared_ranks
from tiny import tiny_causal_lm

from swift.config.errors import SwiftError, UsageError
from swift.llm.data.batching.micro_batch import collate
from swift.llm.data.rows import Sequence
from swift.llm.model.fast_path import PathCheck
from swift.llm.model.kernels import attention, head
from swift.llm.model.objective import Objective
from swift.llm.tasks.sft import Sft
from swift.llm.train import trainer
from swift.llm.train.loop import Loop
from swift.llm.train.memory import probe
from swift.pipelines.train.worker import TrainWorker
from swift.ray import RayHelper

pytestmark = pytest.mark.slow

RECOMPUTING = pytest.mark.parametrize("recompute", [pytest.param(False, marks=pytest.mark.full), True])


def failing_after(calls, function, text="launch failed"):
    count = itertools.count()

    def call(*args, **kwargs):
        if next(count) >= calls:
            raise RuntimeError(text)
        return function(*args, **kwargs)

    return call


def lines_with(caplog, words):
    return [text for text in caplog.messages if words in text]


def inductor(fails):
    """Builds no code, and runs each graph as it is until `fails(is_backward)` holds."""

    def build(graph, _, is_backward=False, **__):
        def run(inputs):
            if fails(is_backward):
                raise RuntimeError("launch failed")
            return graph(*inputs)

        return run

    return build


def fails_in_training(in_backward):
    """Holds from the second graph of that pass in step 1 on, however many graphs ran at the start."""
    calls = itertools.count()

    def fails(is_backward):
        is_training = any(frame.f_code is Loop.train.__code__ for frame, _ in traceback.walk_stack(None))
        return is_training and is_backward == in_backward and next(calls) >= 1

    return fails


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch._dynamo.reset()


@RECOMPUTING
def test_compiled_layers_that_fail_after_the_start_run_uncompiled(
    one_process, trainer_runs, monkeypatch, caplog, recompute
):
    monkeypatch.setattr(trainer, "should_compile", lambda *_: True)
    limits = iter([99, 6, 99])  # Only the second layer fails, in a pass in which the first has run compiled.
    monkeypatch.setattr(torch, "compile", lambda function, **_: failing_after(next(limits), function))
    run = one_process.run(gradient_checkpointing=recompute)
    assert json.loads((run.folder / "args.json").read_text())["torch_compile"]
    assert_same_curves(run, trainer_runs["lora"][1])
    assert lines_with(caplog, "compiled") == ["The layers are not compiled, which is slower: launch failed."]


@pytest.mark.full
@pytest.mark.parametrize(("recompute", "in_backward"), [(False, False), (True, True)])
def test_a_graph_that_fails_as_it_runs_is_finished_operator_by_operator(
    one_process, trainer_runs, monkeypatch, caplog, recompute, in_backward
):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", inductor(fails_in_training(in_backward)))
    # Attention on each row by itself breaks the graph, and then torch leaves a recomputed layer uncompiled.
    run = one_process.run(torch_compile=True, gradient_checkpointing=recompute, padding_free=not recompute)
    assert json.loads((run.folder / "args.json").read_text())["torch_compile"]
    assert_same_curves(run, trainer_runs["lora"][1])
    assert len(lines_with(caplog, "not compiled, which is slower: launch failed")) == 1


@RECOMPUTING
def test_an_attention_kernel_that_fails_after_the_start_gives_way_to_sdpa(
    one_process, trainer_runs, monkeypatch, caplog, recompute
):
    def kernel(query, key, value, layout, window, scale):
        if max(layout.lengths) > 200:
            raise RuntimeError("too long")
        # The factor makes autograd save other tensors than sdpa does, as the real kernel would.
        return attention._one_by_one(query, key, value, layout, window, 0.0, scale) * torch.ones(1)

    monkeypatch.setattr(trainer, "best_kernel", lambda *_: "FA2")
    monkeypatch.setattr(attention, "_all_at_once", kernel)
    assert_same_curves(one_process.run(gradient_checkpointing=recompute), trainer_runs["lora"][1])
    assert len(lines_with(caplog, "kernel is no longer used, which is slower: too long")) == 1


def test_a_fused_head_that_fails_gives_way_to_whole_logits(one_process, trainer_runs, monkeypatch, caplog):
    monkeypatch.setattr(head, "score_with_gradient", failing_after(4, head.score_with_gradient))
    assert_same_curves(one_process.run(), trainer_runs["lora"][1])
    assert len(lines_with(caplog, "no longer fused")) == 1


def test_fused_adamw_that_fails_is_an_error_only_if_it_was_asked_for(one_process, trainer_runs, monkeypatch, caplog):
    monkeypatch.setattr(torch, "_fused_adamw_", failing_after(0, None))
    assert_same_curves(one_process.run(), trainer_runs["lora"][1])
    assert len(lines_with(caplog, "AdamW is not fused")) == 1
    with pytest.raises(UsageError, match=r"launch failed. Use --optim adamw_torch"):
        one_process.run(optim="adamw_torch_fused")


def test_memory_that_cannot_be_pinned_is_used_as_it_is(one_process, trainer_runs, monkeypatch, caplog):
    loader = trainer.BatchLoader
    monkeypatch.setattr(trainer, "BatchLoader", lambda *args, **kwargs: loader(*args, **kwargs | {"pin": True}))
    monkeypatch.setattr(torch.Tensor, "pin_memory", failing_after(3, torch.clone))
    assert_same_curves(one_process.run(dataloader_num_workers=0), trainer_runs["lora"][1])
    assert len(lines_with(caplog, "not pinned")) == 1


def test_a_sizing_probe_that_fails_leaves_the_most_careful_choice(one_process, trainer_runs, monkeypatch, caplog):
    monkeypatch.setattr(probe, "measure", failing_after(0, None))
    run = one_process.run(max_tokens_per_micro_batch=None)
    assert_same_curves(run, trainer_runs["lora"][1])
    assert json.loads((run.folder / "args.json").read_text())["gradient_checkpointing"]
    assert len(lines_with(caplog, "could not be measured")) == 1


def row(length):
    return Sequence(np.resize(np.arange(9, 200, dtype=np.int32), length), np.arange(length) > 0)


def linear_attention_model():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
    kinds = {"layer_types": ["linear_attention", "full_attention"]}
    return tiny_causal_lm("qwen3_5_text", **heads, **kinds, linear_value_head_dim=8)


@pytest.mark.parametrize(
    ("build", "left_out"),
    [(linear_attention_model, {"Qwen3_5GatedDeltaNet"}), (lambda: tiny_causal_lm("mistral", sliding_window=40), set())],
)
def test_only_modules_that_loop_over_the_length_are_left_uncompiled(build, left_out, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    check = PathCheck(objective := Objective(build(), Sft()), row(60), objective)
    objective.take(check.choose())
    check.compile(lambda: None, can_retry=True)
    assert objective.path.compiled
    assert {type(module).__name__ for module in objective.uncompiled} == left_out


@pytest.mark.full
def test_linear_attention_compiles_no_graph_for_a_new_length(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", inductor(lambda _: False))
    check = PathCheck(objective := Objective(linear_attention_model(), Sft()), row(60), objective)
    objective.take(check.choose())

    def train(length):
        objective.train()(collate([row(length)], padded=True))[0].backward()
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    check.compile(lambda: train(101), can_retry=True)
    assert objective.path.compiled
    assert len({train(length) for length in (101, 150, 230, 300)}) == 1


@RayHelper.worker(group="default")
class FaultyWorker(TrainWorker):
    """Compiles unasked, as a long job on GPUs does, with a compiler that fails on rank 1 alone."""

    @RayHelper.function(group="default")
    def break_compiler(self, how, cache):
        from torch._inductor import compile_fx, config

        patch.stopall()
        torch._dynamo.reset()
        patch.object(trainer, "should_compile", lambda *_: True).start()
        is_faulty = os.environ["RANK"] == "1"
        if how == "missing" and is_faulty:
            patch.dict(os.environ, PATH=cache, TORCHINDUCTOR_CACHE_DIR=cache).start()
            patch.object(config.cpp, "cxx", (None, "g++")).start()
        else:
            fails = fails_in_training(how == "backward") if is_faulty else lambda _: False
            patch.object(compile_fx, "compile_fx_inner", inductor(fails)).start()

    @RayHelper.function(group="default")
    def unload(self):
        self.ended = self.trainer.objective.path.compiled, dist.group.WORLD._get_sequence_number_for_group()
        super().unload()

    @RayHelper.function(group="default")
    def how_it_ended(self):
        return self.ended


@pytest.mark.full
@pytest.mark.timeout(600)
def test_zero_reduces_in_one_order_while_only_one_rank_runs_compiled(
    trainer_runs, tiny_model, uneven_chats, tmp_path_factory
):
    with shared_ranks(2, tiny_model, uneven_chats, tmp_path_factory, FaultyWorker, stall_timeout=120) as jobs:
        for stage in 2, 1:
            jobs.worker.break_compiler("forward", None)
            run = jobs.run(deepspeed={"zero_optimization": {"stage": stage, "overlap_comm": True}})
            assert_same_curves(run, trainer_runs["lora"][1])


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_compiler_that_fails_on_one_rank_is_given_up_on_all(
    trainer_runs, tiny_model, uneven_chats, tmp_path_factory, capfd
):
    cache = str(tmp_path_factory.mktemp("no-compiler"))
    with shared_ranks(2, tiny_model, uneven_chats, tmp_path_factory, FaultyWorker, stall_timeout=120) as jobs:
        for how, engine in ("missing", "fsdp"), ("missing", "zero1"), ("backward", "zero2"), ("backward", "fsdp"):
            jobs.worker.break_compiler(how, cache)
            assert_same_curves(jobs.run(**ENGINES[engine]), trainer_runs["lora"][1])
            first, second = jobs.worker.how_it_ended()
            assert (first, first[0]) == (second, False)
            (line,) = [line for line in capfd.readouterr().err.splitlines() if "not compiled" in line]
            assert ("compiler" if how == "missing" else "launch failed") in line
        jobs.worker.break_compiler("missing", cache)
        with pytest.raises(SwiftError, match=r"(?s)Compiling failed.*--torch_compile false"):
            jobs.run(torch_compile=True, **ENGINES["fsdp"])
