"""One answer in the making: it chooses each token, turns it into text, and knows when it is done."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from swift.llm.data.rows import Sequence
from swift.llm.infer.messages import Piece, Sampling, Token

_CONTEXT = 4  # A token's text may depend on those before it.
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(eq=False)
class Generation:
    prompt: Sequence
    sampling: Sampling
    adapter: str | None
    tokenizer: Any
    send: Callable[[Piece], None]
    over: bool = False
    """Finished, or no longer wanted."""
    ids: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._window: list[int] = self.prompt.ids[-_CONTEXT:].tolist()
        self._read = len(self._window)
        self._held = ""
        self._generator: torch.Generator | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def takes_the_likeliest(self) -> bool:
        how = self.sampling
        return not (how.temperature or how.presence_penalty or how.frequency_penalty) and how.repetition_penalty == 1

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        how, scores = self.sampling, logits.clone()
        if how.repetition_penalty != 1:
            seen = torch.tensor([*{*self.prompt.ids.tolist(), *self.ids}], device=scores.device)
            scores[seen] = torch.where(
                scores[seen] < 0, scores[seen] * how.repetition_penalty, scores[seen] / how.repetition_penalty
            )
        if self.ids and (how.presence_penalty or how.frequency_penalty):
            said, counts = torch.tensor([*Counter(self.ids).items()], device=scores.device).T
            scores[said] -= how.presence_penalty + how.frequency_penalty * counts
        if how.temperature < 1e-5:
            return scores.argmax()
        cut: Any = scores[None] / how.temperature
        cut = TopKLogitsWarper(how.top_k)(cut, cut) if how.top_k else cut
        cut = TopPLogitsWarper(how.top_p)(cut, cut) if how.top_p < 1 else cut
        if self._generator is None and how.seed is not None:  # Its own, so that its neighbours do not matter.
            self._generator = torch.Generator(scores.device).manual_seed(how.seed)
        return torch.argmax(cut[0].softmax(-1) / torch.empty_like(scores).exponential_(generator=self._generator))

    def add(self, token: int, logits: torch.Tensor) -> None:
        how = self.sampling
        self.ids.append(token)
        is_end = token in how.stop_token_ids and not how.ignore_eos
        reason = "stop" if is_end else "length" if len(self.ids) >= how.max_tokens else None
        self._window += [] if is_end else [token]
        text = self._held + self._new_text(flush=reason is not None)
        if stops := [(at, stop) for stop in how.stop if (at := text.find(stop)) >= 0]:
            at, stop = min(stops)
            text, reason = text[: at + len(stop) * how.include_stop_str_in_output], "stop"
        # What may be the start of a stop has to wait.
        keep = (
            0
            if reason
            else max((n for stop in how.stop for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
        )
        text, self._held = text[: len(text) - keep], text[len(text) - keep :]
        self.over |= reason is not None
        self.send(Piece(text, self._scored(token, logits), reason, len(self.ids)))

    def _new_text(self, flush: bool) -> str:
        options = {"skip_special_tokens": self.sampling.skip_special_tokens, "clean_up_tokenization_spaces": False}
        before, now = (str(self.tokenizer.decode(ids, **options)) for ids in (self._window[: self._read], self._window))
        if not flush and (len(now) <= len(before) or now.endswith("\ufffd")):  # Half of a character.
            return ""
        self._window = self._window[self._read :]
        self._read = len(self._window)
        return now[len(before) :]

    def _scored(self, token: int, logits: torch.Tensor) -> tuple[Token, ...]:
        if self.sampling.logprobs is None:
            return ()
        logprobs = logits.log_softmax(-1).nan_to_num(_LEAST_LOGPROB, neginf=_LEAST_LOGPROB)
        values, ids = logprobs.topk(self.sampling.logprobs)
        top = tuple(
            (self.tokenizer.decode([one]), value) for one, value in zip(ids.tolist(), values.tolist(), strict=True)
        )
        return (Token(self.tokenizer.decode([token]), logprobs[token].item(), top),)
