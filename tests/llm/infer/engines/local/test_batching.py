"""The transformers engine's own loop, against `generate` on one prompt at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_causal_lm
from toy_models import toy_tokenizer

from swift.llm.data.rows import Sequence
from swift.llm.infer.engines.local import scheduler
from swift.llm.infer.engines.local.decode_batch import DecodeBatch
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.messages import Answer, Sampling

TOKENIZER = toy_tokenizer("chatml")
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
ARCHITECTURES = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {"sizes": SMALL},
    "bloom": {"sizes": SMALL},
    "mistral": {"sliding_window": 12},
    "gemma3_text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"sizes": SMALL},
}


def generation(ids, **settings):
    answer = Answer()
    made = Generation(
        Sequence(np.array(ids, np.int32), np.zeros(len(ids), bool)), Sampling(**settings), None, TOKENIZER, answer.add
    )
    made.answer = answer
    return made


def run(model, members, room=10**6):
    """They arrive a few steps apart."""
    engine = scheduler.Scheduler(model.eval(), room)
    for number, member in enumerate(members):
        engine.add(member)
        for _ in range(number % 3):
            engine.step()
    while engine.busy:
        engine.step()
    return members


@pytest.mark.parametrize(("name", "room"), [*((name, 10**6) for name in ARCHITECTURES), ("qwen3", 100)])
def test_answers_that_come_and_go_equal_those_of_generate(name, room):
    model, rng = tiny_causal_lm(name, **ARCHITECTURES[name]), np.random.default_rng(0)
    sizes = [(30, 3), (2, 70), (17, 9), (40, 1), (5, 20), (9, 6), (1, 4)]
    members = [
        generation(rng.integers(9, 250, prompt), max_tokens=new, repetition_penalty=1 + new % 2 / 2)
        for prompt, new in sizes
    ]
    for member in run(model, members, room):
        ids, how = torch.tensor(member.prompt.ids).long()[None], member.sampling
        options = {"max_new_tokens": how.max_tokens, "repetition_penalty": how.repetition_penalty, "eos_token_id": None}
        assert member.ids == model.generate(ids, do_sample=False, **options)[0, ids.shape[1] :].tolist()


def test_answers_that_outgrow_the_cache_wait_and_go_on(monkeypatch):
    monkeypatch.setattr(scheduler, "_EXPECTED_TOKENS", 0)
    model, evicted, evict = tiny_causal_lm(), [], DecodeBatch.evict
    monkeypatch.setattr(DecodeBatch, "evict", lambda self: evicted.append(1) or evict(self))
    roomy, tight = (
        run(model, [generation([20 + n] * 5, max_tokens=30) for n in range(5)], room) for room in (10**6, 60)
    )
    assert [member.ids for member in tight] == [member.ids for member in roomy]
    assert evicted


def test_a_finished_answer_never_passes_the_models_last_position():
    model = tiny_causal_lm("gpt2", SMALL, max_position_embeddings=64)
    members = [generation([20] * length, max_tokens=64 - length) for length in [1] * 12 + [62]]
    assert all(member.length == 64 for member in run(model, members))


def test_a_seed_gives_the_same_sample_in_any_company_and_within_the_cut():
    model, settings = tiny_causal_lm(), {"max_tokens": 12, "temperature": 1.5, "top_k": 3, "logprobs": 3}
    (alone,) = run(model, [generation([20, 21], seed=1, **settings)])
    other, same = run(model, [generation([20, 21], seed=seed, **settings) for seed in (2, 1)])
    assert alone.ids == same.ids != other.ids
    expected = model(torch.tensor([[20, 21, *alone.ids[:-1]]])).logits[0, 1:].log_softmax(-1)
    assert [token.logprob for token in alone.answer.tokens] == pytest.approx(
        expected[range(12), alone.ids].tolist(), abs=1e-4
    )
    assert all(token in top for token, top in zip(alone.ids, expected.topk(3).indices.tolist(), strict=True))


@given(st.text("ab好🙂 ", min_size=1, max_size=12), st.text("ab好", min_size=1, max_size=3), st.booleans())
def test_pieces_are_whole_characters_and_end_at_the_stop(text, stop, keep):
    ids = TOKENIZER.encode(text, add_special_tokens=False)
    member = generation([20], max_tokens=len(ids), stop=(stop,), include_stop_str_in_output=keep)
    for token in ids:
        if not member.done:
            member.add(token, torch.zeros(1))
    before, found, _ = text.partition(stop)
    assert (member.answer.text, member.answer.finish_reason) == (before + found * keep, "stop" if found else "length")
