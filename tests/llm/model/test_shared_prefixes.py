"""Sequences that share their prefixes give the loss and gradients of separate rows through the plain model."""

import copy
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from dense_attention import dense_varlen
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prefix_trees import grow, prefix_trees
from test_forward_paths import ARCHITECTURES
from tiny import tiny_causal_lm
from weighted_task import RewardWeighted

from swift.llm.data.batching.micro_batch import collate, share_prefixes
from swift.llm.model.fast_path import PathCheck
from swift.llm.model.gradient_checkpointing import enable_gradient_checkpointing
from swift.llm.model.kernels import attention
from swift.llm.model.objective import ForwardPath, Objective
from swift.llm.model.settings import LossSettings
from swift.llm.tasks.sft import Sft
from swift.llm.train.memory import probe

# It has branches at two depths, a repeated sequence, one that continues another, and one that shares nothing.
TREE = grow([(0, 0, 50), (0, 30, 21), (1, 40, 9), (1, 51, 0), (0, 50, 12), (0, 0, 7)])


def shared_batch(sequences):
    return share_prefixes(collate(sequences, padded=False), sequences)


def gradients_of(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def plain_log_probabilities(model, sequences):
    values = []
    for sequence in sequences:
        ids, trained = torch.tensor(sequence.ids).long(), torch.tensor(sequence.trained)
        values.append(model(ids[None]).logits[0, :-1][trained[1:]].log_softmax(-1).gather(1, ids[trained, None]))
    return torch.cat(values)[:, 0]


@dataclass
class Models:
    plain: torch.nn.Module
    objective: Objective

    @classmethod
    def of(cls, name, task, kernel="sdpa"):
        model = tiny_causal_lm(name, **ARCHITECTURES[name][1]).eval()
        models = cls(copy.deepcopy(model), Objective(model, task))
        models.objective.take(ForwardPath(False, "fused", kernel))
        return models

    def assert_equal_on(self, sequences):
        expected = plain_log_probabilities(self.plain, sequences)
        ours = self.objective(shared_batch(sequences), returns="outputs")[0]
        if self.objective.task.name == "sft":
            expected, weights = -expected.sum(), 1
        else:  # Each token has its own weight, so that their order matters.
            weights = torch.linspace(-1, 1, len(expected))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(
            gradients_of((ours * weights).sum(), self.objective),
            gradients_of((expected * weights).sum(), self.plain),
            atol=1e-3,
            rtol=1e-3,
        )


cached_models = cache(Models.of)


@settings(max_examples=40)
@given(
    prefix_trees(),
    st.sampled_from(["llama", "gemma3_text"]),
    st.sampled_from([Sft(), RewardWeighted()]),
    st.sampled_from([("sdpa", 8), ("sdpa", 256), ("FA2", 256)]),
)
@example(TREE, "gemma3_text", RewardWeighted(), ("sdpa", 8))
@example(TREE, "gemma3_text", Sft(), ("FA2", 256))
def test_random_prefix_trees_give_the_loss_and_gradients_of_separate_rows(sequences, name, task, how):
    kernel, block = how
    models = cached_models(name, task, kernel)
    with (
        patch.object(attention.varlen, "varlen_attn", dense_varlen),
        patch.object(attention, "QUERIES_AT_A_TIME", block),
    ):
        models.assert_equal_on(sequences)
    assert not models.objective.failures.causes


def test_each_shared_token_runs_once_and_the_targets_keep_their_order():
    separate, shared = collate(TREE, padded=False), shared_batch(TREE)
    assert shared.input_ids.numel() == 50 + 21 + 9 + 12 + 7
    assert torch.equal(shared.input_ids[0, shared.target_positions], separate.targets)
    assert torch.equal(shared.position_ids[0, shared.predictors], separate.position_ids[0, separate.predictors])


def test_a_prefix_that_is_too_short_to_pay_is_not_shared():
    assert shared_batch(grow([(0, 0, 40), (0, 15, 9)])).paths is None


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt2", "opt", "phimoe"])
def test_other_architectures_pass_the_check_and_share_under_gradient_checkpointing(name):
    models = Models.of(name, Sft())
    assert PathCheck(models.objective, TREE[0], models.objective).share(longest=100) is None
    assert models.objective.path == ForwardPath(False, "fused", shares_prefixes=True)
    enable_gradient_checkpointing(models.objective.base, models.objective.layers, 2, False)
    for layer in models.objective.layers:
        layer.training = True  # Only a training layer is checkpointed, and its children's dropout stays off.
        layer.dropout = 0.0
    models.assert_equal_on(TREE)


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("options", "loss", "longest", "why"),
    [
        ({"attn_implementation": "eager"}, LossSettings(), 100, "rows are padded"),
        ({}, LossSettings(neftune_noise_alpha=5), 100, "NEFTune"),
        ({}, LossSettings(router_aux_loss_coef=0.1), 100, "load-balancing"),
        (DYNAMIC, LossSettings(), 2000, "rotary frequencies"),
        (DYNAMIC, LossSettings(), 100, None),
    ],
)
def test_sharing_is_off_where_it_would_change_results(options, loss, longest, why):
    objective = Objective(tiny_causal_lm("llama", **options), Sft(), settings=loss)
    check = PathCheck(objective, TREE[0], objective)
    objective.take(check.choose())
    fault = check.share(longest)
    assert why in fault if why else fault is None
    assert objective.path.shares_prefixes == (why is None)


def test_a_model_that_counts_its_own_positions_fails_the_check():
    """Rotary attention sees only distances, so such a model is right on separate rows."""
    model = tiny_causal_lm("llama")
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True)
    objective = Objective(model, Sft())
    check = PathCheck(objective, TREE[0], objective)
    objective.take(check.choose())
    assert check.share(100) == "its logits would differ"
    assert objective.path == ForwardPath(False, "fused")


def test_a_kernel_that_aligns_its_mask_to_the_upper_left_is_refused(monkeypatch):
    def upper_left(query, key, value, starts, key_starts, *longest, **options):
        kept = torch.cat([torch.arange(at, at + n) for at, n in zip(key_starts[:-1], starts.diff(), strict=True)])
        return dense_varlen(query, key[kept], value[kept], starts, starts, *longest, **options)

    monkeypatch.setattr(attention.varlen, "varlen_attn", upper_left)
    assert not attention.kernel_agrees(torch.device("cpu"), torch.float32, 8)


def test_the_planner_counts_the_memory_of_gathered_keys():
    objective, cpu = Models.of("llama", Sft()).objective, torch.device("cpu")

    def measure(batch):
        return probe.measure(objective, batch, lambda batch: objective(batch)[0].backward(), cpu)

    footprint = measure(collate(grow([(0, 0, 29)]), padded=False))
    sequences = grow([(0, 0, 601), *[(0, 590, 3)] * 30])
    batch = shared_batch(sequences)
    tokens, keys = batch.input_ids.numel(), sum(map(len, sequences))
    needed = measure(batch).layer * tokens
    key_cost = footprint.key_cost(*probe.key_bytes(objective, cpu))
    assert footprint.layer * tokens < needed <= footprint.layer * (tokens + key_cost * keys)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("kernel", ["sdpa", "FA2"])
def test_on_a_gpu(name, kernel):
    sequences = grow([(0, 0, 400), (0, 301, 333), (1, 350, 9), (0, 0, 7)])
    models = Models.of(name, Sft(), kernel)
    expected = -plain_log_probabilities(models.plain, sequences).sum()
    objective = models.objective.to("cuda", torch.bfloat16)
    loss = objective(shared_batch(sequences).to(torch.device("cuda")), returns="outputs")[0]
    pairs = (loss, objective), (expected, models.plain)
    ours, plain = (np.concatenate([one.float().cpu().flatten() for one in gradients_of(*pair)]) for pair in pairs)
    assert not objective.failures.causes
    assert loss.item() == pytest.approx(expected.item(), rel=2e-2)
    assert np.linalg.norm(ours - plain) < 0.1 * np.linalg.norm(plain)
