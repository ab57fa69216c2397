"""Holds answers to their grammars, by ruling out every token that cannot come next."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

_MOST_KEPT = 32


@dataclass(frozen=True)
class Matcher:
    """Follows one answer through its grammar. After a fault it allows only the end of the text."""

    state: LLMatcher
    vocabulary: int


class Matchers:
    """Compiles grammars for one tokenizer. It may be used from several threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._vocabulary = cache(lambda: from_tokenizer(tokenizer))
        self._compiled, self._indexing = lru_cache(_MOST_KEPT)(self._compile), threading.Lock()

    def new(self, grammar: str) -> Matcher:
        """Raises ValueError if the grammar or the tokenizer cannot be used."""
        return Matcher(self._compiled(grammar).deep_copy(), self._vocabulary().vocab_size)

    def _compile(self, grammar: str) -> LLMatcher:
        with self._indexing:
            vocabulary: LLTokenizer = self._vocabulary()
        if (matcher := LLMatcher(vocabulary, grammar, log_level=0)).is_error():
            raise ValueError(matcher.get_error().partition("\n")[0])
        return matcher


def masked(scores: torch.Tensor, matchers: Sequence[Matcher | None]) -> torch.Tensor:
    """A row without a matcher is free. The others also lose the tokens that the model has and its tokenizer lacks."""
    bitmask = allocate_token_bitmask(len(matchers), max(one.vocabulary for one in matchers if one))
    fill_next_token_bitmask_par(_threads(), [(one.state, row) for row, one in enumerate(matchers) if one], bitmask)
    packed = torch.from_numpy(bitmask).view(torch.uint8).to(scores.device)
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=scores.device)
    allowed = (packed[..., None] & bits).flatten(1)
    ruled_out = F.pad(allowed, (0, scores.shape[1] - allowed.shape[1])).logical_not()
    ruled_out[[row for row, one in enumerate(matchers) if one is None]] = False
    return scores.masked_fill(ruled_out, -torch.inf)


@cache
def _threads() -> LLExecutor:
    return LLExecutor(torch.get_num_threads())
