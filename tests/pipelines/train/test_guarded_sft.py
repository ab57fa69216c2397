"""What the guard adds to `swift sft`: models are compared, and reports name the step and the row."""

import json
import os
import time
from unittest.mock import patch

import pytest
import torch
from jobs import shared_ranks
from tiny import tiny_causal_lm

from swift.llm.data.store.row_store import RowStore
from swift.llm.parallel.replicas import describe, first_difference
from swift.pipelines.train.worker import TrainWorker
from swift.ray import LockstepError, RayHelper


def reorder_buffers(model):
    buffers = model.model.rotary_emb._buffers
    buffers["inv_freq"] = buffers.pop("inv_freq")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.model.norm.weight.requires_grad_(False), "model.norm.weight"),
        (lambda model: model.model.norm.half(), "model.norm.weight"),
        (lambda model: model.model.norm.weight.data[3].add_(1e-6), "model.norm.weight"),
        (lambda model: model.lm_head.register_buffer("extra", torch.zeros(1)), "lm_head.extra"),
        (reorder_buffers, "inv_freq"),
    ],
    ids=["frozen", "dtype", "value", "extra", "order"],
)
def test_a_difference_is_named_by_tensor_and_rank(change, named):
    models = [tiny_causal_lm() for _ in range(3)]
    assert first_difference([describe(model) for model in models], "now") is None
    change(models[2])
    difference = first_difference([describe(model) for model in models], "now")
    assert difference.suspects == [2]
    assert named in difference.summary


@RayHelper.worker(group="default")
class FaultyWorker(TrainWorker):
    @RayHelper.function(group="default")
    def plant(self, fault):
        self.fault = fault if os.environ["RANK"] == "1" else None

    @RayHelper.function(group="default")
    def load(self, job, timeout):
        super().load(job, timeout)
        if self.fault == "frozen":
            self.trainer.model.lm_head.weight.requires_grad_(False)

    @RayHelper.function(group="default", collect="first")
    def train(self, until, seconds):
        if self.fault == "blocked" and until == 4:
            patch.object(RowStore, "__getitem__", lambda *_: time.sleep(600)).start()
        step = super().train(until, seconds)
        if self.fault == "drift" and until == 4:
            self.trainer.model.model.norm.weight.data[0] += 1e-3
        return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "phrases", "saved"),
    [
        ("drift", "mismatch", ["after step 4, first in parameter model.norm.weight"], ["checkpoint-2"]),
        pytest.param("frozen", "mismatch", ["before training", "embed_tokens.weight"], [], marks=pytest.mark.full),
        pytest.param("blocked", "stall", ["training step 3", "chats.jsonl:"], ["checkpoint-2"], marks=pytest.mark.full),
    ],
)
def test_a_fault_of_one_rank_is_named(
    tiny_model, uneven_chats, tmp_path_factory, tmp_path, fault, kind, phrases, saved
):
    with shared_ranks(3, tiny_model, uneven_chats, tmp_path_factory, FaultyWorker, stall_timeout=10) as jobs:
        jobs.worker.plant(fault)
        with pytest.raises(LockstepError) as caught:
            jobs.run(tuner_type="full", save_steps=2, output_dir=tmp_path)
    failure = json.loads((tmp_path / "failure.json").read_text())
    assert (failure["kind"], failure["suspects"]) == (kind, [1])
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == saved
