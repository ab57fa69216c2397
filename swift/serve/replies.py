"""Answers in OpenAI's shapes, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence, Set
from typing import Any

from swift.llm.infer.messages import Answer, Piece, Token, as_openai_logprobs
from swift.llm.infer.tool_calls import split_tool_calls

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Replies:
    """For `/v1/completions`."""

    prefix, of_whole, of_chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, logprobs: bool) -> None:
        self.head: Json = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._logprobs = logprobs
        self._offsets: dict[int, int] = {}

    def whole(self, answers: Sequence[Answer], usage: Json) -> Json:
        pieces = (Piece(answer.text, tuple(answer.tokens), answer.finish_reason) for answer in answers)
        return self.head | {
            "object": self.of_whole,
            "choices": [self.choice(*pair) for pair in enumerate(pieces)],
            "usage": usage,
        }

    def chunk(self, choices: list[Json], **more: Any) -> Json:
        return self.head | {"object": self.of_chunk, "choices": choices, **more}

    def choice(self, index: int, piece: Piece) -> Json:
        scored = self._scored(index, piece.tokens) if self._logprobs else None
        return {"index": index, "text": piece.text, "logprobs": scored, "finish_reason": piece.finish_reason}

    def delta(self, index: int, piece: Piece) -> Json | None:
        return self.choice(index, piece) if piece.text or piece.tokens or piece.finish_reason else None

    def _scored(self, index: int, tokens: Sequence[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(offset := self._offsets.get(index, 0))
            self._offsets[index] = offset + len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [dict(token.top) for token in tokens],
            "text_offset": offsets,
        }


class ChatReplies(Replies):
    prefix, of_whole, of_chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, logprobs: bool, tools: Set[str], most_calls: int | None) -> None:
        super().__init__(model, logprobs)
        self._tools, self._most_calls = tools, most_calls
        self._held: dict[int, str] = {}

    def choice(self, index: int, piece: Piece) -> Json:
        text, calls = (
            split_tool_calls(piece.text, self._tools) if self._tools and piece.finish_reason else (piece.text, [])
        )
        message: Json = {"role": "assistant", "content": text}
        message |= {"content": text or None, "tool_calls": calls[: self._most_calls]} if calls else {}
        reason = "tool_calls" if calls and piece.finish_reason == "stop" else piece.finish_reason
        scored = as_openai_logprobs(piece.tokens) if self._logprobs else None
        return {"index": index, "message": message, "logprobs": scored, "finish_reason": reason}

    def delta(self, index: int, piece: Piece) -> Json | None:
        """Text that may turn out to be a tool call waits for the end."""
        is_first, text = index not in self._held, self._held.get(index, "") + piece.text
        cut = _start_of_a_call(text) if self._tools and not piece.finish_reason else len(text)
        self._held[index] = text[cut:]
        if not (is_first or cut or piece.tokens or piece.finish_reason):
            return None
        choice = self.choice(index, Piece(text[:cut], piece.tokens, piece.finish_reason))
        delta = choice.pop("message")
        if not is_first:
            del delta["role"]
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        return choice | {"delta": delta}


def error_body(message: str, status: int, code: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _start_of_a_call(text: str) -> int:
    """With the white space before it."""
    for at in range(len(text)):
        rest = text[at:].lstrip()
        if any(
            rest.startswith(mark) or mark.startswith(rest)
            for mark in ("<tool_call>", "Action:", '{"', "<|python_tag|>")
        ):
            return at
    return len(text)
