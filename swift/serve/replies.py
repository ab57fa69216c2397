"""Formats answers as OpenAI's API does, whole or in chunks."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from swift.llm.infer.constraints.grammars import Grammar
from swift.llm.infer.messages import Answer, Piece, Prompt, Token, as_openai_logprobs
from swift.llm.infer.parsing.reply import Reply, ReplyParser

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Replies:
    """Formats the replies of `/v1/completions`."""

    prefix, whole_type, chunk_type = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, logprobs: bool) -> None:
        self.head: Json = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.prompts: Sequence[Prompt] = ()
        self.grammar: Grammar | None = None
        self._logprobs = logprobs
        self._offsets: dict[int, int] = {}

    def whole(self, answers: Sequence[Answer], usage: Json) -> Json:
        pieces = (Piece(answer.text, tuple(answer.tokens), answer.finish_reason) for answer in answers)
        choices = [self.choice(*pair) for pair in enumerate(pieces)]
        return self.head | {"object": self.whole_type, "choices": choices, "usage": usage}

    def chunk(self, choices: list[Json], **more: Any) -> Json:
        return self.head | {"object": self.chunk_type, "choices": choices, **more}

    def choice(self, index: int, piece: Piece) -> Json:
        scored = self._scored(index, piece.tokens) if self._logprobs else None
        return {"index": index, "text": piece.text, "logprobs": scored, "finish_reason": piece.finish_reason}

    def deltas(self, index: int, piece: Piece) -> list[Json]:
        return [self.choice(index, piece)] if piece.text or piece.tokens or piece.finish_reason else []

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
    prefix, whole_type, chunk_type = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: str, logprobs: bool, parser_for: Callable[..., ReplyParser], most_calls: int | None
    ) -> None:
        super().__init__(model, logprobs)
        self._parser_for, self._most_calls = parser_for, most_calls
        self._parsers: dict[int, ReplyParser] = {}

    def choice(self, index: int, piece: Piece) -> Json:
        return self._choice(index, piece, self._parse(index, piece))

    def deltas(self, index: int, piece: Piece) -> list[Json]:
        """Choices begin in the order of their indices, since OpenAI's client lists them as they first appear."""
        openings = [(earlier, Piece("", (), None)) for earlier in range(len(self._parsers), index)]
        return [delta for pair in (*openings, (index, piece)) if (delta := self._delta(*pair))]

    def _delta(self, index: int, piece: Piece) -> Json | None:
        is_first, reply = index not in self._parsers, self._parse(index, piece)
        if not (is_first or reply or piece.tokens or piece.finish_reason):
            return None
        choice = self._choice(index, piece, reply)
        delta = choice.pop("message")
        if not is_first:
            del delta["role"]
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        return choice | {"delta": delta}

    def _parse(self, index: int, piece: Piece) -> Reply:
        if index not in self._parsers:
            self._parsers[index] = self._parser_for(self.prompts[0], grammar=self.grammar)
        return self._parsers[index].feed(piece.text, is_last=piece.finish_reason is not None)

    def _choice(self, index: int, piece: Piece, reply: Reply) -> Json:
        reason = "tool_calls" if reply.calls and piece.finish_reason == "stop" else piece.finish_reason
        scored = as_openai_logprobs(piece.tokens) if self._logprobs else None
        message = reply.as_openai(self._most_calls)
        return {"index": index, "message": message, "logprobs": scored, "finish_reason": reason}


def error_body(message: str, status: int, code: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
