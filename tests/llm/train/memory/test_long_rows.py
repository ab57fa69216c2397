"""What the planner does for a row that gradient checkpointing alone does not make fit."""

import copy
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import ENGINES, assert_same_curves, cells
from thread_ranks import on_threads
from tiny import tiny_causal_lm
from torch.multiprocessing.reductions import StorageWeakRef

from swift.config.errors import SwiftError, UsageError
from swift.llm.data.batching.micro_batch import collate
from swift.llm.data.rows import Sequence
from swift.llm.model.gradient_checkpointing import enable_gradient_checkpointing, offload_checkpoints
from swift.llm.model.objective import ForwardPath, Objective
from swift.llm.tasks.sft import Sft
from swift.llm.train.job import Placement
from swift.llm.train.memory import planner, probe
from swift.llm.train.memory.sizing import Footprint, Sizing, SizingLimits, choose_sizing, split_that_fits

FOOTPRINT = Footprint(layers=10, layer=200, layer_pairs=0, layer_input=10, rest=20, mlp=160)
# A token needs 520 bytes with checkpointing, 260 with tiles too, and 160 with offloading too.
LIMITS = SizingLimits(longest=1000, efficient=500, most=4000, host_room=1e5)
LEANEST = Sizing(300, 2, mlp_tiles=8, offloads=True)


def batch_of(tokens, rows=1):
    ids = np.resize(np.arange(9, 200, dtype=np.int32), tokens)
    return collate([Sequence(ids, np.arange(tokens) > 0)] * rows, padded=False)


def objective_of(model, tiles=1, group=None):
    objective = Objective(copy.deepcopy(model), Sft(), row_group=group).train()
    objective.take(ForwardPath(False, "fused", mlp_tiles=tiles))
    return objective


def footprint_of(objective, batch):
    return probe.measure(objective, batch, lambda batch: (objective(batch)[0] * 0).backward(), torch.device("cpu"))


def gradients(objective):
    return [weight.grad for weight in objective.parameters()]


@pytest.mark.parametrize(
    ("room", "tiles", "offloads"), [(520e3, 1, False), (519e3, 8, False), (260e3, 8, False), (259e3, 8, True)]
)
def test_tiles_and_then_offloading_come_only_when_the_row_needs_them(room, tiles, offloads):
    assert choose_sizing(FOOTPRINT, room, LIMITS) == Sizing(1000, 10, tiles, offloads)


def test_neither_is_used_against_the_flags_or_beyond_the_hosts_memory():
    assert choose_sizing(FOOTPRINT, 0, SizingLimits(1000, 500, 4000, None, False, 1e9)) == Sizing(1, 0)
    assert not choose_sizing(FOOTPRINT, 0, SizingLimits(1000, 500, 4000, host_room=99e3)).offloads


@given(st.integers(1, 150_000))
def test_the_size_that_is_named_is_the_smallest_that_fits(room):
    size = split_that_fits(FOOTPRINT, room + 0.5, LIMITS, 1, list(range(2, 33)))
    assert size == next((size for size in range(2, 33) if 160e3 / size <= room + 0.5), None)


@pytest.mark.parametrize("tokens", [3, 101])
def test_tiled_mlps_change_no_gradient(tokens):
    model, widths = tiny_causal_lm(), []
    plain, tiled = objective_of(model), objective_of(model, tiles=8)
    enable_gradient_checkpointing(tiled.base, tiled.layers, 2)
    tiled.layers[0].mlp.up_proj.register_forward_hook(lambda _, inputs, output: widths.append(output.shape[1]))
    for objective in plain, tiled:
        objective(batch_of(tokens))[0].backward()
    assert max(widths) == -(-tokens // 8)
    torch.testing.assert_close(gradients(tiled), gradients(plain), atol=1e-4, rtol=1e-4)


def test_the_footprint_knows_what_tiles_and_splitting_save():
    model = tiny_causal_lm(intermediate_size=256, num_key_value_heads=4)
    whole, tiled = (footprint_of(objective_of(model, tiles), batch_of(29)) for tiles in (1, 8))
    # In the backward pass, one tile's activations come on top of what the forward pass has kept.
    assert whole.under(Sizing(1, 2, 8)).layer == pytest.approx(tiled.layer + whole.mlp / 8, rel=0.02)
    for split in on_threads(4, lambda group: footprint_of(objective_of(model, group=group), batch_of(28, rows=4))):
        assert split.per_token(29, 2) == pytest.approx(whole.split(4).per_token(29, 2), rel=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloading_frees_each_layers_input_and_changes_no_gradient(device):
    model, found = tiny_causal_lm().to(device), []
    for offloads in False, True:
        objective, inputs = objective_of(model), []
        enable_gradient_checkpointing(objective.base, objective.layers, 2)
        offload_checkpoints(objective.layers if offloads else [])
        for layer in objective.layers:
            layer.register_forward_pre_hook(lambda _, a, own=inputs: own.append(StorageWeakRef(a[0].untyped_storage())))
        loss = objective(batch_of(101).to(torch.device(device)))[0]
        assert [storage.expired() for storage in inputs] == [offloads] * 2
        loss.backward()
        found.append(gradients(objective))
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_a_row_that_cannot_fit_gets_a_size_and_one_that_fits_in_tiles_trains(
    one_process, trainer_runs, monkeypatch, capfd
):
    monkeypatch.setattr(probe, "working_bytes", lambda *_: 0)
    flags, measured, measure = {"max_tokens_per_micro_batch": None, "share_prefixes": False}, [], probe.measure
    monkeypatch.setattr(probe, "measure", lambda *args: measured.append(measure(*args)) or measured[-1])

    def with_free_memory(size):
        monkeypatch.setattr(planner, "free_bytes", lambda _: size)

    with_free_memory(0)
    with pytest.raises(UsageError, match="does not fit in memory") as refusal:
        one_process.run(**flags)
    assert "--sequence_parallel_size" not in str(refusal.value)
    longest = int(re.search(r"has (\d+) tokens", str(refusal.value))[1])
    plain, tiled = (measured[0].need(Sizing(1, 2, tiles), longest) for tiles in (1, 8))
    monkeypatch.setattr(planner.MemoryPlanner, "_state_bytes", lambda *_, **__: 0)

    with_free_memory(tiled / 2)
    with pytest.raises(UsageError, match="split each row with --sequence_parallel_size 3 on a multiple of 3 devices"):
        one_process.run(**flags)
    with_free_memory((plain + tiled) / 2 / 0.85)
    assert_same_curves(one_process.run(**flags), trainer_runs["lora"][1])
    assert "MLPs in 8 tiles" in " ".join(capfd.readouterr().out.split())


@pytest.mark.slow
class TestTwoRanks:
    @pytest.mark.parametrize(
        ("engine", "tuner", "size"),
        cells(["ddp", "zero2", "zero3", "fsdp"], ["lora", "full"], [1, 2], quick=[("zero2", "full", 2)]),
    )
    def test_tiles_and_offloading_on_every_engine(self, two_ranks, trainer_runs, capfd, engine, tuner, size):
        (jobs := two_ranks()).worker.force_sizing(LEANEST)
        try:
            run = jobs.run(tuner_type=tuner, sequence_parallel_size=size, **ENGINES[engine])
        finally:
            jobs.worker.force_sizing(None)
        assert_same_curves(run, trainer_runs[tuner][1])
        assert "offloaded to host memory; MLPs in 8 tiles" in " ".join(capfd.readouterr().out.split())

    @pytest.mark.full
    @pytest.mark.ends_ranks
    def test_a_rank_that_runs_out_of_memory_on_a_split_row_says_so_while_the_other_waits(self, two_ranks):
        (jobs := two_ranks()).worker.run_out_of_memory_on_rank_one()
        with pytest.raises(SwiftError, match="does not fit in memory"):
            jobs.run(sequence_parallel_size=2)


@pytest.mark.parametrize(("on_gpu", "micro_batch", "fits"), [(False, 64, True), (True, 64, False), (True, 900, True)])
def test_a_streams_late_row_may_take_a_gpus_margin_only_if_a_trial_pass_covered_it(on_gpu, micro_batch, fits):
    @dataclass
    class Plan:
        data: object = None
        train: object = None
        validation: object = None
        placement = Placement(1, on_gpu)

    late = planner.MemoryPlanner(Plan(Plan()), None, None, None, None)
    late._limits, late._refusal = lambda: replace(LIMITS, longest=900), lambda *_: "refused"
    # With every layer checkpointed, the row needs 468,000 bytes.
    late._fitted = FOOTPRINT, 500e3, 425e3, Sizing(micro_batch, 10), 50
    assert late.admit(None) == (None if fits else "refused")


def test_a_restart_with_a_little_less_memory_keeps_its_sizing():
    limits = SizingLimits(longest=100, efficient=4000, most=4000, host_room=1e9)
    first = choose_sizing(FOOTPRINT, 520_000, limits)
    assert first == Sizing(1000, 10)
    assert choose_sizing(FOOTPRINT, 510_000, replace(limits, given_tokens=first.tokens)) == first
