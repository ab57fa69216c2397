"""Finds how a chat template ends an answer, and so at which tokens generation must stop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import Message
from swift.llm.data.chat.probes import ANSWER, CALL, CALLING, QUESTION, RESULT, SYSTEM, TOOLS, shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class StopTokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, probe: Callable[..., str]) -> None:
        """`probe` renders messages, and returns an empty string if the template refuses them."""
        self._probe, self.end_of_text = probe, str(tokenizer.eos_token or "")
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.added_tokens = tuple(token.content for token in added)
        self.special_tokens = tuple(token.content for token in added if token.special)
        # This is all that the template prints after the last answer.
        self._closing = (probe(QUESTION, ANSWER) or probe(SYSTEM, QUESTION, ANSWER)).partition(ANSWER.content)[2]
        self._stop, self._stop_of_calls = self._find_stop(), ""
        if not self._stop:  # A turn may end only in the token that opens the next, as GLM's do.
            self._stop = self._find_following(ANSWER, QUESTION)
            self._stop_of_calls = self._stop and self._find_following(CALLING, RESULT)

    @property
    def token(self) -> str | None:
        """Returns the token that ends a trained answer, or None if the template writes none."""
        return self._last_token(self._stop)

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        """Returns the tokens that end a plain answer and an answer with tool calls."""
        called = self._probe(QUESTION, replace(CALLING, tool_calls=(CALL, CALL)), tools=TOOLS)
        called = (called or self._probe(QUESTION, CALLING, tools=TOOLS)).partition("probe_call")[2]
        whole = called and self.through(called, has_calls=True)
        # A token that also ends each call would cut parallel calls short.
        of_calls = last if (last := self._last_token(whole)) and whole.count(last) == 1 else None
        return tuple(dict.fromkeys(filter(None, [self.token, of_calls])))

    def without(self, answer: str) -> str:
        """Removes the stop token from the end of an answer."""
        return answer.removesuffix(self._stop or self.end_of_text)

    def through(self, answer: str, has_calls: bool = False) -> str:
        """Cuts a rendered answer after its stop token, adding one where the template has none."""
        if has_calls and self._stop_of_calls:
            return answer.removesuffix(self._closing) + self._stop_of_calls
        # The cut is measured from the end, because the answer's own text may quote the stop token.
        if self._stop and answer.endswith(self._closing):
            return answer.removesuffix(self._closing) + self._stop
        # Some turns, such as tool calls, close with another special token.
        if answer.rstrip().endswith(self.special_tokens) and self._stop:
            return answer.rstrip()
        if not self.end_of_text:
            raise BadRowError("the answer has no stop token. Set eos_token in the model's tokenizer_config.json.")
        return answer.rstrip() if answer.rstrip().endswith(self.end_of_text) else answer + self.end_of_text

    def _last_token(self, text: str) -> str | None:
        return max((token for token in self.added_tokens if text.endswith(token)), key=len, default=None)

    def _find_stop(self) -> str:
        """Returns the closing text through its stop token, or an empty string if it has none.

        That is the end-of-text token if every answer is followed by it. Otherwise it is the first marker: Gemma's
        turns never hold that token, and Phi prints it only after the whole chat.
        """
        between_turns = self._probe(QUESTION, ANSWER, QUESTION, prompt=True).partition(ANSWER.content)[2]
        always = self._closing[: shared_length(self._closing, between_turns)]
        eos = (self.end_of_text,) if self.end_of_text else ()
        for text, tokens in (always, eos), (self._closing, self.special_tokens), (always, self.added_tokens):
            if found := [token for token in tokens if token in text]:
                first = min(found, key=lambda token: (text.index(token), -len(token)))
                return text[: text.index(first) + len(first)]
        return ""

    def _find_following(self, answer: Message, following: Message) -> str:
        """Returns what the template writes between an answer and the next message, through its first token."""
        tools = TOOLS if answer.tool_calls else ()
        finished = self._probe(QUESTION, answer, tools=tools).removesuffix(self._closing)
        # Only the answer's end is looked for, since the template may rewrite its start.
        end = finished[finished.rfind(answer.content or "probe_call") :]
        after = self._probe(QUESTION, answer, following, tools=tools).rpartition(end)[2] if finished else ""
        token = max((token for token in self.added_tokens if after.lstrip().startswith(token)), key=len, default="")
        return after[: after.index(token) + len(token)] if token and following.content in after else ""
