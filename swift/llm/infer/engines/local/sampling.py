"""Chooses the next token of many answers at once."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from swift.llm.infer.engines.local.generation import Generation

_COLDEST = 1e-5
_SHORTLIST = 256  # Mostly holds the whole nucleus, which spares sorting the vocabulary.
_AT_ONCE = 32  # Rows. A sort needs several times the room of its input.
_STRIDE, _MIXING = 0x9E3779B97F4A7C15 - 2**64, ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def choose(logits: torch.Tensor, members: Sequence[Generation]) -> torch.Tensor:
    """A token for each row of `logits`, which are left as they are."""
    scores = _penalized(logits, members)
    tokens = scores.argmax(-1)
    alike: defaultdict[tuple[float, int, float], list[int]] = defaultdict(list)
    for row, member in enumerate(members):
        if not member.over and (how := member.sampling).temperature >= _COLDEST:
            alike[how.temperature, how.top_k, how.top_p].append(row)
    for settings, rows in alike.items():
        for start in range(0, len(rows), _AT_ONCE):
            part = rows[start : start + _AT_ONCE]
            tokens[part] = _draw(scores[part], [members[row] for row in part], *settings)
    return tokens


def _penalized(logits: torch.Tensor, members: Sequence[Generation]) -> torch.Tensor:
    rows, ids, factors, fines = list[int](), list[int](), list[float](), list[float]()
    for row, member in enumerate(members):
        how = member.sampling
        if member.over or not (how.repetition_penalty != 1 or how.presence_penalty or how.frequency_penalty):
            continue
        said = Counter(member.ids)
        unsaid = member.prompt_tokens - said.keys() if how.repetition_penalty != 1 else set()
        ids += [*said, *unsaid]
        fines += [how.presence_penalty + how.frequency_penalty * count for count in said.values()] + [0] * len(unsaid)
        rows += [row] * (len(said) + len(unsaid))
        factors += [how.repetition_penalty] * (len(said) + len(unsaid))
    if not rows:
        return logits
    places = tuple(torch.tensor([rows, ids], device=logits.device))
    seen, (factor, fine) = logits[places], logits.new_tensor([factors, fines])
    return logits.index_put(places, torch.where(seen < 0, seen * factor, seen / factor) - fine)


def _draw(
    scores: torch.Tensor, members: list[Generation], temperature: float, top_k: int, top_p: float
) -> torch.Tensor:
    """By a race of exponential clocks, whose winner a rounding error in the scores hardly ever changes."""
    every_id = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    scores, ids = scores.topk(top_k) if 0 < top_k < scores.shape[1] else (scores, every_id)
    chances = (scores / temperature).softmax(-1)
    if top_p < 1:
        chances.masked_fill_(chances < _least_in_nucleus(chances, top_p), 0)
    winners = (chances / _clocks(members, ids)).argmax(-1, keepdim=True)
    return ids.gather(1, winners)[:, 0]


def _clocks(members: list[Generation], ids: torch.Tensor) -> torch.Tensor:
    """A hash (SplitMix64) of each token's id, so that it keeps its clock whichever others are in the race."""
    bits = ids * _STRIDE + ids.new_tensor([[member.dice.getrandbits(63)] for member in members])
    for shift, factor in _MIXING:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    uniform = bits.bitwise_and_(2**63 - 1).float().mul_(2**-63 * (1 - 2**-23))  # Rounding may not reach 1.
    return uniform.neg_().log1p_().neg_()


def _least_in_nucleus(chances: torch.Tensor, top_p: float) -> torch.Tensor:
    best = chances.topk(min(_SHORTLIST, chances.shape[1])).values
    if best.sum(-1).min() < top_p:
        best = chances.sort(descending=True).values
    last = (best.cumsum(-1) < top_p).sum(-1, keepdim=True)
    return best.gather(1, last.clamp(max=best.shape[1] - 1))
