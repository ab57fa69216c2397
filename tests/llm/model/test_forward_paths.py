"""Whichever path is chosen for an architecture, it gives the model's own loss and gradients."""

import copy

import numpy as np
import pytest
import torch
from dense_attention import dense_varlen
from tiny import SIZES, tiny_causal_lm

from swift.llm.data.batching.micro_batch import collate
from swift.llm.data.rows import Sequence
from swift.llm.model.fast_path import PathCheck
from swift.llm.model.kernels import attention, head
from swift.llm.model.objective import ForwardPath, Objective
from swift.llm.tasks.sft import Sft

FUSED, OWN_LOGITS, PADDED = ForwardPath(False, "fused"), ForwardPath(False, "trained"), ForwardPath(True, "fused")
NO_HEAD_DIM = {name: size for name, size in SIZES.items() if name != "head_dim"}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The window is longer than the start-up check's sequences, and shorter than the rows.
WINDOW = {"sliding_window": 24}
ARCHITECTURES = {
    "llama": (FUSED, {}),
    "qwen3_moe": (FUSED, EXPERTS),
    "gpt2": (FUSED, {"sizes": SMALL}),
    "gpt_neox": (FUSED, {"sizes": SMALL}),
    "opt": (FUSED, {"sizes": SMALL, "ffn_dim": 32, "word_embed_proj_dim": 32}),
    "phi": (FUSED, {"sizes": NO_HEAD_DIM}),  # its head has a bias
    "mistral": (FUSED, WINDOW),
    "qwen2": (FUSED, {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}),
    "phimoe": (FUSED, {**WINDOW, "num_local_experts": 4, "router_jitter_noise": 0.0}),  # its window is only in the mask
    "gemma3_text": (FUSED, {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "granite": (OWN_LOGITS, {"logits_scaling": 4.0}),
    "cohere": (OWN_LOGITS, {"sizes": NO_HEAD_DIM}),
    "gemma2": (ForwardPath(True, "trained"), {**WINDOW, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"}),
    "gpt_oss": (PADDED, {**WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2}),  # attention sinks
    "bloom": (PADDED, {"sizes": SMALL}),  # ALiBi
    "lfm2": (PADDED, {"layer_types": ["conv", "full_attention"]}),
    "mamba": (PADDED, {"sizes": SMALL}),
}


def random_sequences():
    rng = np.random.default_rng(0)
    return [Sequence(rng.integers(9, 250, n).astype(np.int32), np.arange(n) >= n // 2) for n in (60, 3, 37)]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_chosen_path_equals_each_row_alone_through_the_plain_model(name, monkeypatch):
    monkeypatch.setitem(head._LOGITS_PER_CHUNK, "cpu", 5000)
    expected_path, options = ARCHITECTURES[name]
    model, sequences = tiny_causal_lm(name, **options).eval(), random_sequences()
    plain, objective = copy.deepcopy(model), Objective(model, Sft())

    path = PathCheck(objective, sequences[0], objective).choose()
    objective.take(path)
    loss, right = objective(collate(sequences, padded=path.padded), returns="outputs")
    loss.backward()

    expected_loss, expected_right = 0, 0
    for sequence in sequences:
        ids, trained = torch.tensor(sequence.ids).long(), torch.tensor(sequence.trained)
        logits = plain(ids[None]).logits[0, :-1][trained[1:]]
        expected_loss += torch.nn.functional.cross_entropy(logits, ids[trained], reduction="sum")
        expected_right += (logits.argmax(-1) == ids[trained]).sum()
    expected_loss.backward()

    assert path == expected_path
    assert (loss.item(), right) == (pytest.approx(expected_loss.item(), rel=1e-5), expected_right)
    gradients = [{name: parameter.grad for name, parameter in each.named_parameters()} for each in (model, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_model_that_ignores_positions_is_padded(caplog):
    model = tiny_causal_lm("gpt2", sizes=SMALL)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True)
    objective = Objective(model, Sft())
    sample = random_sequences()[0]
    assert PathCheck(objective, sample, objective).choose().padded
    assert "its logits would differ" in caplog.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_variable_length_kernel_gives_the_plain_loss(name, device, monkeypatch):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    if device == "cpu":
        monkeypatch.setattr(attention.varlen, "varlen_attn", dense_varlen)
    assert attention.kernel_agrees(torch.device(device), dtype, 8)
    objective = Objective(tiny_causal_lm(name, **ARCHITECTURES[name][1]).to(device, dtype), Sft())
    expected = objective(collate(random_sequences(), padded=True).to(device))[0].item()
    objective.take(ForwardPath(False, "fused", "FA2"))
    assert objective(collate(random_sequences(), padded=False).to(device))[0].item() == pytest.approx(
        expected, tolerance
    )


def test_a_kernel_that_fails_the_check_gives_way_to_sdpa(monkeypatch):
    monkeypatch.setattr(attention.varlen, "varlen_attn", lambda query, *_, **__: query)
    assert not attention.kernel_agrees(torch.device("cpu"), torch.float32, 8)
    objective = Objective(tiny_causal_lm(), Sft())
    assert PathCheck(objective, random_sequences()[0], objective).choose("FA2") == FUSED
