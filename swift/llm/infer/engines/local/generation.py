"""Tracks one answer while it is generated: it turns each token into text, and decides when to stop."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from swift.llm.data.rows import Expanded, Sequence
from swift.llm.infer.engines.local.token_masks import Matcher
from swift.llm.infer.messages import Piece, Sampling, Token

_CONTEXT = 4  # A token's text may depend on those before it.
_SEND_INTERVAL = 0.5
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(eq=False)
class Generation:
    prompt: Sequence
    sampling: Sampling
    adapter: str | None
    tokenizer: Any
    send: Callable[[Piece], None]
    done: bool = False  # The answer is finished, or its client has left.
    ids: list[int] = field(default_factory=list)
    matcher: Matcher | None = None

    def __post_init__(self) -> None:
        self._window: list[int] = self.prompt.ids[-_CONTEXT:].tolist()
        self._read = len(self._window)
        self._held = ""
        self._unsent: list[Token] = []
        self._sent_at = 0.0
        # Each answer has its own generator, so that the rest of the batch cannot change it.
        self.rng = random.Random(self.sampling.seed)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def prefill_key(self) -> object:
        """Answers with equal keys need one prefill between them. Requests with equal media get the same `prompt`."""
        prompt = id(self.prompt) if isinstance(self.prompt, Expanded) else self.prompt.ids.tobytes()
        return prompt, tuple(self.ids)

    @cached_property
    def prompt_tokens(self) -> set[int]:
        return set(self.prompt.ids.tolist())

    def add(self, token: int, logits: torch.Tensor) -> None:
        sampling = self.sampling
        self.ids.append(token)
        if self.matcher:
            self.matcher.state.consume_token(token)
        is_end = token in sampling.stop_token_ids and not sampling.ignore_eos
        reason = "stop" if is_end else "length" if len(self.ids) >= sampling.max_tokens else None
        if sampling.return_token_ids and not sampling.stop:
            return self._add_without_text(token, logits, reason)
        self._window += [] if is_end else [token]
        text = self._held + self._new_text(flush=reason is not None)
        if stops := [(at, stop) for stop in sampling.stop if (at := text.find(stop)) >= 0]:
            at, stop = min(stops)
            text, reason = text[:at] + (stop if sampling.include_stop_str_in_output else ""), "stop"
        # Text that may be the start of a stop word is held back.
        starts = (n for stop in sampling.stop for n in range(len(stop)) if text.endswith(stop[:n]))
        keep = 0 if reason else max(starts, default=0)
        text, self._held = text[: len(text) - keep], text[len(text) - keep :]
        self.done |= reason is not None
        ids = (token,) if sampling.return_token_ids else ()
        return self.send(Piece(text, self._scored(token, logits), reason, len(self.ids), ids))

    def _add_without_text(self, token: int, logits: torch.Tensor, reason: str | None) -> None:
        """A rollout needs no text. Its tokens go out several at a time, since the server's thread slows the model."""
        self._unsent.append(Token("", max(_LEAST_LOGPROB, logits.log_softmax(-1)[token].item())))
        self.done |= reason is not None
        if reason or time.monotonic() - self._sent_at > _SEND_INTERVAL:
            self.send(Piece("", tuple(self._unsent), reason, len(self.ids), tuple(self.ids[-len(self._unsent) :])))
            self._unsent, self._sent_at = [], time.monotonic()

    def _new_text(self, flush: bool) -> str:
        options = {"skip_special_tokens": self.sampling.skip_special_tokens, "clean_up_tokenization_spaces": False}
        before, now = (str(self.tokenizer.decode(ids, **options)) for ids in (self._window[: self._read], self._window))
        # The token ends in the middle of a character.
        if not flush and (len(now) <= len(before) or now.endswith("\ufffd")):
            return ""
        self._window = self._window[self._read :]
        self._read = len(self._window)
        return now[len(before) :]

    def _scored(self, token: int, logits: torch.Tensor) -> tuple[Token, ...]:
        if self.sampling.logprobs is None:
            return ()
        logprobs = logits.log_softmax(-1).nan_to_num(_LEAST_LOGPROB, neginf=_LEAST_LOGPROB)
        values, ids = logprobs.topk(self.sampling.logprobs)
        texts = (self.tokenizer.decode([one]) for one in ids.tolist())
        top = tuple(zip(texts, values.tolist(), strict=True))
        return (Token(self.tokenizer.decode([token]), logprobs[token].item(), top),)
