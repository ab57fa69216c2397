"""Writes tools and their calls as plain text, for a chat template that has no place for them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from swift.llm.data.chat.conversation import Conversation, Json, Message


@dataclass(frozen=True)
class ToolFormat:
    name: str
    offer: str
    call: str
    result: str

    def apply(self, conversation: Conversation) -> Conversation:
        messages: list[Message] = []
        for before, message in zip((None, *conversation.messages), conversation.messages, strict=False):
            if message.role == "tool":
                message = Message("user", self.result.format(message.content), media=message.media)
                if before is not None and before.role == "tool":
                    first = messages.pop()
                    message = Message("user", f"{first.content}\n{message.content}", media=first.media + message.media)
            elif message.tool_calls:
                texts = [message.content, *map(self._write, message.tool_calls)]
                *ends, _ = (len("\n".join(filter(None, texts[: part + 1]))) for part in range(len(texts)))
                message = replace(message, content="\n".join(filter(None, texts)), tool_calls=(), part_ends=(*ends,))
            messages.append(message)
        return replace(conversation, messages=self._offered(messages, conversation.tools), tools=())

    def _write(self, call: Json) -> str:
        function = call["function"]
        return self.call.format(json=_dump(function), name=function["name"], arguments=_dump(function["arguments"]))

    def _offered(self, messages: list[Message], tools: Sequence[Json]) -> tuple[Message, ...]:
        if not tools:
            return tuple(messages)
        offer = self.offer.format("\n".join(map(_dump, tools)))
        if messages and messages[0].role == "system":
            return replace(messages[0], content=f"{messages[0].content}\n\n{offer}"), *messages[1:]
        return Message("system", offer), *messages


HERMES = ToolFormat(
    "hermes",
    "These tools are at hand:\n<tools>\n{}\n</tools>\n\nTo use one, write its name and arguments like this:\n"
    '<tool_call>\n{{"name": NAME, "arguments": OBJECT}}\n</tool_call>',
    "<tool_call>\n{json}\n</tool_call>",
    "<tool_response>\n{}\n</tool_response>",
)
REACT = ToolFormat(
    "react",
    "These tools are at hand:\n{}\n\nTo use one, write these two lines. Its result follows as an Observation.\n"
    "Action: NAME\nAction Input: OBJECT",
    "Action: {name}\nAction Input: {arguments}",
    "Observation: {}",
)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
