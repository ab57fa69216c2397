"""Chooses the next token of many answers at once."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.token_masks import masked

_MIN_TEMPERATURE = 1e-5
_SHORTLIST = 256  # The top-p nucleus mostly fits in this many tokens, which spares sorting the vocabulary.
_BLOCK = 256
_AT_ONCE = 32  # This many rows are sampled at once, since a sort needs several times the memory of its input.
_STRIDE, _MIXING = 0x9E3779B97F4A7C15 - 2**64, ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def choose(logits: Tensor, members: Sequence[Generation]) -> Tensor:
    """Returns a token for each row of `logits`, which are not changed."""
    scores = _penalized(logits, members)
    if biases := [(row, *pair) for row, member in enumerate(members) for pair in member.sampling.logit_bias]:
        rows, ids, amounts = (torch.tensor(column, device=logits.device) for column in zip(*biases, strict=True))
        scores = scores.index_put((rows, ids), amounts.to(scores), accumulate=True)
    if any(matchers := [None if member.done else member.matcher for member in members]):
        scores = masked(scores, matchers)
    tokens = scores.argmax(-1)
    by_settings: defaultdict[tuple[float, int, float], list[int]] = defaultdict(list)
    for row, member in enumerate(members):
        if not member.done and (sampling := member.sampling).temperature >= _MIN_TEMPERATURE:
            by_settings[sampling.temperature, sampling.top_k, sampling.top_p].append(row)
    for settings, alike in by_settings.items():
        for start in range(0, len(alike), _AT_ONCE):
            part = alike[start : start + _AT_ONCE]
            tokens[part] = _draw(scores[part], [members[row] for row in part], *settings)
    return tokens


def _penalized(logits: Tensor, members: Sequence[Generation]) -> Tensor:
    rows, ids, factors, penalties = list[int](), list[int](), list[float](), list[float]()
    for row, member in enumerate(members):
        sampling = member.sampling
        has_penalty = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        if member.done or not has_penalty:
            continue
        generated = Counter(member.ids)
        prompt_only = member.prompt_tokens - generated.keys() if sampling.repetition_penalty != 1 else set()
        ids += [*generated, *prompt_only]
        penalties += [sampling.presence_penalty + sampling.frequency_penalty * count for count in generated.values()]
        penalties += [0] * len(prompt_only)
        rows += [row] * (len(generated) + len(prompt_only))
        factors += [sampling.repetition_penalty] * (len(generated) + len(prompt_only))
    if not rows:
        return logits
    places = tuple(torch.tensor([rows, ids], device=logits.device))
    seen, (factor, penalty) = logits[places], logits.new_tensor([factors, penalties])
    return logits.index_put(places, torch.where(seen < 0, seen * factor, seen / factor) - penalty)


def _draw(scores: Tensor, members: list[Generation], temperature: float, top_k: int, top_p: float) -> Tensor:
    """Takes the argmax of probability over exponential noise, which a rounding error hardly ever changes."""
    every_id = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    scores, ids = scores.topk(top_k) if 0 < top_k < scores.shape[1] else (scores, every_id)
    probabilities = (scores / temperature).softmax(-1)
    if top_p < 1:
        probabilities.masked_fill_(probabilities < _least_in_nucleus(probabilities, top_p), 0)
    # The faster way gives other tokens for the same seed, which only rollouts may.
    if scores.shape[1] > _BLOCK and ids is every_id and all(member.sampling.return_token_ids for member in members):
        return _draw_by_blocks(probabilities, members)
    winners = (probabilities / _exponential_noise(members, ids)).argmax(-1, keepdim=True)
    return ids.gather(1, winners)[:, 0]


def _draw_by_blocks(probabilities: Tensor, members: list[Generation]) -> Tensor:
    """Draws a block of the vocabulary by its total, and then a token in it, which needs far less noise."""

    def winners(weights: Tensor) -> Tensor:
        places = torch.arange(weights.shape[1], device=weights.device).expand_as(weights)
        return (weights / _exponential_noise(members, places)).argmax(-1)

    blocks = F.pad(probabilities, (0, -probabilities.shape[1] % _BLOCK)).view(len(members), -1, _BLOCK)
    chosen = winners(blocks.sum(-1))
    return chosen * _BLOCK + winners(blocks[torch.arange(len(members)), chosen])


def _exponential_noise(members: list[Generation], ids: Tensor) -> Tensor:
    """Hashes each token's id with SplitMix64, so that its noise does not depend on the other candidates."""
    bits = ids * _STRIDE + ids.new_tensor([[member.rng.getrandbits(63)] for member in members])
    for shift, factor in _MIXING:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    # The factor keeps rounding from reaching 1.
    uniform = bits.bitwise_and_(2**63 - 1).float().mul_(2**-63 * (1 - 2**-23))
    return uniform.neg_().log1p_().neg_()


def _least_in_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    best = probabilities.topk(min(_SHORTLIST, probabilities.shape[1])).values
    if best.sum(-1).min() < top_p:
        best = probabilities.sort(descending=True).values
    last = (best.cumsum(-1) < top_p).sum(-1, keepdim=True)
    return best.gather(1, last.clamp(max=best.shape[1] - 1))
