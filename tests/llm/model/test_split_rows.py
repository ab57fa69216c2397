"""Ranks that split a micro-batch get the loss and the gradients that the plain model has on each row alone."""

import copy

import numpy as np
import pytest
import torch
from dense_attention import dense_varlen
from thread_ranks import on_threads
from tiny import SIZES, tiny_causal_lm

from swift.config.errors import UsageError
from swift.llm.data.batching.micro_batch import collate, share_prefixes
from swift.llm.data.rows import Sequence
from swift.llm.model.fast_path import PathCheck
from swift.llm.model.gradient_checkpointing import enable_gradient_checkpointing
from swift.llm.model.kernels import attention
from swift.llm.model.objective import ForwardPath, Objective
from swift.llm.model.sequence_parallel.support import why_not_split
from swift.llm.model.settings import LossSettings
from swift.llm.tasks.sft import Sft

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
ARCHITECTURES = {
    "qwen3_moe": EXPERTS,
    "gpt2": {"sizes": SMALL},
    "mistral": {"sliding_window": 24},
    "granite": {"logits_scaling": 4.0},
    "deepseek_v3": {"sizes": SMALL, "num_key_value_heads": 4, "intermediate_size": 48, **LATENT},
}
REFUSED = {
    "mamba": ({"sizes": SMALL}, "layers"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "conv layers"),
    "qwen3_next": ({**EXPERTS, "layer_types": ["linear_attention", "full_attention"]}, "linear_attention layers"),
    "bloom": ({"sizes": SMALL}, "cannot be replaced"),
    "gemma2": ({}, "soft cap"),
    "gpt_oss": ({"num_local_experts": 4}, "sinks"),
}


def rows_of(*lengths):
    rng = np.random.default_rng(0)
    return [Sequence(rng.integers(9, 250, n).astype(np.int32), np.arange(n) >= max(1, n * 2 // 3)) for n in lengths]


def plain_loss(model, sequences):
    total = 0
    for sequence in sequences:
        ids = torch.from_numpy(sequence.ids).long()[None]
        labels = ids.masked_fill(~torch.from_numpy(sequence.trained), -100)
        total += model(ids, labels=labels, num_items_in_batch=1).loss
    return total


def split_pass(model, batch, ranks, path=None, settings=None, checkpointed=0):
    """Each rank's loss, and the mean of the ranks' gradients, which is what engines take."""
    models = [copy.deepcopy(model) for _ in range(ranks)]

    def run(group):
        objective = Objective(models[group.rank()], Sft(), settings=settings, row_group=group)
        objective.take(path or PathCheck(objective, rows_of(60)[0], objective).choose())
        enable_gradient_checkpointing(objective.base, objective.layers, checkpointed)
        (loss := objective.train()(batch)[0]).backward()
        return loss.item()

    losses, gradients = on_threads(ranks, run), [gradients_of(own) for own in models]
    return losses, {name: sum(own[name] for own in gradients) / ranks for name in gradients[0]}


def gradients_of(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_as_plain(model, sequences, ranks, batch=None, **options):
    losses, gradients = split_pass(model, batch or collate(sequences, padded=False), ranks, **options)
    (expected := plain_loss(model, sequences)).backward()
    assert losses == pytest.approx([expected.item()] * ranks, rel=1e-5)
    torch.testing.assert_close(gradients, gradients_of(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks"), [(4, 2, 2), (4, 2, 3), (4, 2, 4), (6, 3, 2), (14, 2, 4), (8, 1, 3), (2, 2, 5)]
)
def test_the_ranks_need_not_divide_the_heads_or_the_length(heads, key_heads, ranks):
    model = tiny_causal_lm(num_attention_heads=heads, num_key_value_heads=key_heads)
    assert_as_plain(model, rows_of(61, 3, 37), ranks, checkpointed=1)


@pytest.mark.parametrize("head", ["fused", "trained", "everywhere"])
def test_ranks_may_have_no_target_and_no_token(head):
    assert_as_plain(tiny_causal_lm(), rows_of(3), 4, path=ForwardPath(False, head))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_architectures(name):
    model = tiny_causal_lm(name, **ARCHITECTURES[name])
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    assert why_not_split(model, with_media=False) is None
    assert_as_plain(model, rows_of(61, 3, 37), 3)


def test_rotary_frequencies_follow_the_whole_row():
    rope = LONGROPE | {"rope_theta": 1e4, "original_max_position_embeddings": 40}
    assert_as_plain(tiny_causal_lm("llama", rope_parameters=rope), rows_of(61), 3)


def test_shared_prefixes():
    stem, *ends = rows_of(40, 9, 14)
    ids = [np.concatenate([stem.ids, end.ids]) for end in ends]
    sequences = [Sequence(own, np.arange(len(own)) >= 38) for own in ids]
    batch = share_prefixes(collate(sequences, padded=False), sequences)
    assert batch.input_ids.numel() == 63
    assert_as_plain(tiny_causal_lm(), sequences, 2, batch)


def test_the_variable_length_kernel(monkeypatch):
    calls = []
    monkeypatch.setattr(attention.varlen, "varlen_attn", lambda *a, **k: calls.append(1) or dense_varlen(*a, **k))
    monkeypatch.setattr(attention, "_one_by_one", None)
    assert_as_plain(tiny_causal_lm(), rows_of(61, 3, 37), 3, path=ForwardPath(False, "fused", "FA2"))
    assert len(calls) == 3 * SIZES["num_hidden_layers"]


def test_the_load_balancing_loss_is_that_of_the_whole_row():
    model, (row,) = tiny_causal_lm("qwen3_moe", **EXPERTS), rows_of(61)
    settings = LossSettings(router_aux_loss_coef=0.5)
    losses, gradients = split_pass(model, collate([row], padded=False), 3, settings=settings)
    balance = model(torch.from_numpy(row.ids).long()[None], output_router_logits=True).aux_loss
    (expected := plain_loss(model, [row]) + 0.5 * row.trained.sum() * balance).backward()
    assert losses == pytest.approx([expected.item()] * 3, rel=1e-5)
    torch.testing.assert_close(gradients, gradients_of(model), atol=1e-4, rtol=1e-4)


def test_neftune_scales_its_noise_by_the_whole_row():
    models, batch = [tiny_causal_lm() for _ in range(2)], collate(rows_of(100, 25), padded=False)

    def noise(group):
        model, seen = models[group.rank()], []
        objective = Objective(model, Sft(), settings=LossSettings(neftune_noise_alpha=5.0), row_group=group)
        objective.take(ForwardPath(False, "fused"))
        objective.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
        objective.train()(batch)
        ids = batch.input_ids[0].split(63)[group.rank()]
        return seen[0][: len(ids)] - model.get_input_embeddings().weight[ids]

    sizes = [row.abs().max().item() for row in torch.cat(on_threads(2, noise)).split([100, 25])]
    assert sizes == pytest.approx([5 / (100 * 32) ** 0.5, 5 / (25 * 32) ** 0.5], rel=0.02)


@pytest.mark.parametrize("name", REFUSED)
def test_tokens_that_meet_outside_plain_attention_are_found_without_weights(name):
    options, reason = REFUSED[name]
    with torch.device("meta"):
        assert reason in why_not_split(tiny_causal_lm(name, **options), with_media=False)


def test_a_model_whose_structure_hides_that_is_refused_by_its_logits():
    models = [tiny_causal_lm() for _ in range(2)]

    def check(group):
        objective = Objective(models[group.rank()], Sft(), row_group=group)
        objective.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output.cumsum(1))
        with pytest.raises(UsageError, match="cannot split the rows of Qwen3ForCausalLM: its logits would differ"):
            PathCheck(objective, rows_of(60)[0], objective).choose()

    on_threads(2, check)
