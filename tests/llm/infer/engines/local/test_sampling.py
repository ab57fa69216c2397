"""The choice of tokens, against transformers' own processors."""

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from swift.llm.data.rows import Sequence
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.sampling import choose
from swift.llm.infer.messages import Sampling

PROMPT = Sequence(np.array([0, 1, 1], np.int32), np.zeros(3, bool))
DRAWS = 4000


def answer(said=(), **settings):
    return Generation(PROMPT, Sampling(9, **settings), None, None, print, ids=list(said))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.7, 20, 0.8), (1.0, 0, 0.5), (4.0, 0, 0.9), (1.0, 9999, 1e-9)]
)
def test_samples_follow_the_distribution_that_transformers_would_draw_from(temperature, top_k, top_p):
    logits, seen = -torch.arange(1.0, 601.0).log()[None] * 1.5, torch.tensor([[0, 1, 1, 3]])
    expected = logits.clone()
    for step in (
        RepetitionPenaltyLogitsProcessor(1.3),
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 600),
        TopPLogitsWarper(top_p),
    ):
        expected = step(seen, expected)
    expected = expected.softmax(-1)[0]
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": 1.3}

    tokens = choose(logits.repeat(DRAWS, 1), [answer([3], seed=seed, **settings) for seed in range(DRAWS)])

    assert expected[tokens].all()
    # Kolmogorov and Smirnov's bound, for one false alarm in a thousand.
    assert (tokens.bincount(minlength=600) / DRAWS - expected).cumsum(0).abs().max() < 1.95 / DRAWS**0.5


def test_rounding_that_reorders_the_likeliest_tokens_seldom_changes_a_sample():
    noise = torch.randn(2, 200, 50, generator=torch.Generator().manual_seed(0)) * 1e-6
    logits = torch.tensor([-9.0] * 25 + [1.0] * 5 + [-9.0] * 20)
    first, second = (
        choose(logits + one, [answer(temperature=1, top_k=9, seed=n) for n in range(200)]) for one in noise
    )
    assert first.tolist() == second.tolist()
    assert {*first.tolist()} == {*range(25, 30)}


def test_each_row_gets_what_it_would_get_alone():
    kinds = [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.6}, {"temperature": 2.0, "top_k": 5}]
    settings = [{"seed": row, "repetition_penalty": 1 + row % 3, **kinds[row % 4]} for row in range(40)]
    logits = torch.randn(40, 2000, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 6, 40)[:, None]
    before = logits.clone()
    together = choose(logits, [answer([5], **one) for one in settings])
    assert together.tolist() == [choose(logits[[row]], [answer([5], **settings[row])]).item() for row in range(40)]
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 2),
        ({"frequency_penalty": 0.3}, 3),
        ({"presence_penalty": 0.3}, 2),
        ({"presence_penalty": 2.0}, 0),
        ({"presence_penalty": 2.0, "repetition_penalty": 2.0}, 4),
    ],
)
def test_openais_penalties_count_the_answer_and_not_the_prompt(settings, token):
    logits = torch.tensor([[2.0, 1.0, 3.0, 2.8, 1.5]])
    assert choose(logits, [answer([2, 2, 3], **settings)]).item() == token
