"""An answer, split into its content, its reasoning and its tool calls."""

import json
import uuid
from dataclasses import dataclass
from typing import Any, Protocol

from swift.llm.infer.parsing.calls import Call


@dataclass(frozen=True)
class Reply:
    """A whole answer, or what is new in a stream. Calls come with its end."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def __add__(self, other: "Reply") -> "Reply":
        return Reply(self.content + other.content, self.reasoning + other.reasoning, self.calls + other.calls)

    def as_openai(self, most_calls: int | None = None) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = list(map(_as_openai, self.calls[:most_calls]))
        return message


class ReplyParser(Protocol):
    def feed(self, text: str, is_last: bool) -> Reply:
        """Returns what has become certain. However the text is cut into pieces, the results add up to one reply."""


def _as_openai(call: Call) -> dict[str, Any]:
    written = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": written}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
