"""What the transformers engine does for rollouts: one prefill for a group, and tokens drawn by blocks."""

import numpy as np
import pytest
import torch
from tiny import tiny_causal_lm

from swift.llm.data.rows import Sequence
from swift.llm.infer.engines.local.attention import use_grouped_decoding
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.sampling import choose
from swift.llm.infer.engines.local.scheduler import Scheduler
from swift.llm.infer.messages import Answer, Sampling

PROMPT = Sequence(np.arange(10, 30, dtype=np.int32), np.zeros(20, bool))


def member(seed, send=None, **settings):
    return Generation(PROMPT, Sampling(4, 0.5, seed=seed, return_token_ids=True, **settings), None, None, send)


def test_a_group_is_prefilled_once_and_reports_the_models_probabilities():
    model, shapes, answers = tiny_causal_lm().eval(), [], [Answer() for _ in range(3)]
    scheduler = Scheduler(model, 10_000)
    for seed, answer in enumerate(answers):
        scheduler.add(member(seed, answer.add))
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        while scheduler.busy:
            scheduler.step()

    assert shapes == [(1, 20), (3, 1), (3, 1), (3, 1)]
    for answer in answers:
        expected = model(torch.tensor([PROMPT.ids.tolist() + answer.ids])).logits[0, 19:-1].log_softmax(-1)
        assert [token.logprob for token in answer.tokens] == pytest.approx(
            expected[range(4), answer.ids].tolist(), abs=1e-4
        )


def test_tokens_come_by_their_probabilities_and_never_if_they_are_banned():
    shares, logits = {3: 0.1, 200: 0.2, 300: 0.3, 699: 0.4}, torch.full((4000, 700), -50.0)
    logits[:, [*shares, 5]] = 0.5 * torch.tensor([*shares.values(), 0.5]).log()
    tokens = choose(logits, [member(seed, logit_bias=((5, -100.0),)) for seed in range(len(logits))])
    assert {token: (tokens == token).float().mean().item() for token in shares} == pytest.approx(shares, abs=0.025)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_moe"])
def test_grouped_decoding_gives_the_probabilities_of_plain_attention(family):
    def answers(model):
        scheduler, found = Scheduler(model, 10_000), [Answer(), Answer()]
        for answer, length in zip(found, (20, 7), strict=True):
            (one := member(0, answer.add)).prompt = Sequence(PROMPT.ids[:length], PROMPT.trained[:length])
            scheduler.add(one)
        while scheduler.busy:
            scheduler.step()
        return [token.logprob for answer in found for token in answer.tokens]

    expected = answers(
        model := tiny_causal_lm(family, sliding_window=10, num_experts=8, moe_intermediate_size=8).eval()
    )
    use_grouped_decoding(model)
    assert model.config._attn_implementation != "sdpa"
    assert answers(model) == pytest.approx(expected, abs=1e-4)
