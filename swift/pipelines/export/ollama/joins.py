"""Learns a chat template as a table of the text that it writes between two pieces of a chat.

Ollama runs Go templates, not Jinja. A table is simple enough to be written as one, whatever the Jinja does.
"""

import json
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import Conversation, Json, Message
from swift.llm.data.chat.probes import CALL
from swift.llm.data.chat.renderer import Renderer

_ROLES = ("system", "user", "assistant")
_ARGUMENTS = {"probe_key": "ProbeValue"}

# Each word is a piece: a message's text, a tool that is offered, or a call. Of two chats that disagree, the first wins.
_CHATS = {
    "a question": "user",
    "a system prompt": "system user",
    "several rounds": "user assistant user assistant user",
    "a system prompt and several rounds": "system user assistant user",
}
_RARE_CHATS = ("assistant user", "system assistant user", "user system user", "user assistant system user", "system")
_TOOL_CHATS = (
    "offer offer user",
    "system offer user",
    "offer user call tool",
    "offer user assistant call tool call tool assistant user",
)
_RARE_TOOL_CHATS = ("offer user call call tool tool user", "offer user call user")


@dataclass(frozen=True)
class Joins:
    """`table["user>assistant"]` stands between a question and its answer. A chat runs from `start` to `end`."""

    table: dict[str, str]
    trimmed: tuple[str, ...]  # The template strips white space from the text of these roles.
    system_goes_last: bool
    inexact: tuple[str, ...]  # The table does not reproduce these kinds of chat.

    @property
    def has_tools(self) -> bool:
        return "start>offer" in self.table

    @classmethod
    def learn(cls, renderer: Renderer, variables: Json) -> Self:
        probe, table = _Probe(renderer, variables), dict[str, str]()
        inexact = tuple(about for about, chat in _CHATS.items() if not _extend(table, probe.joins(chat)))
        if "user>end" not in table:
            raise UsageError("The chat template does not print a question as it is, so Ollama cannot be given it.")
        with_tools = dict(table)
        if all(_extend(with_tools, probe.joins(chat)) for chat in _TOOL_CHATS):
            table = with_tools
        for chat in (*_RARE_CHATS, *(_RARE_TOOL_CHATS if table is with_tools else ())):
            _extend(table, probe.joins(chat))
        # Jinja can refuse roles in an unusual order. Go cannot, so they are marked as in the usual one.
        for last in ("start", *_ROLES):
            for role, usual in (
                ("user", "assistant>user"),
                ("assistant", "user>assistant"),
                ("system", "assistant>user"),
            ):
                if last != role:
                    table.setdefault(f"{last}>{role}", table.get(usual, ""))
        return cls(table, tuple(filter(probe.trims, _ROLES)), probe.system_goes_last, inexact)


@dataclass(frozen=True)
class _Probe:
    renderer: Renderer
    variables: Json

    @property
    def system_goes_last(self) -> bool:
        return not self.renderer.raw and self.renderer.template.system_place == "last"

    def joins(self, chat: str) -> list[tuple[str, str]] | None:
        """Returns None if the template refuses the chat, or changes or reorders its pieces."""
        conversation, pieces = _build(chat.split())
        if self.system_goes_last and pieces[0][0] == "system":
            pieces.insert(-1, pieces.pop(0))
        rest, between = self._render(conversation), []
        for _, text in pieces:
            before, found, rest = rest.partition(text)
            if not found:
                return None
            between.append(before)
        if "probe" in "".join([*between, rest]).lower():  # It also prints a piece twice, or a call's id.
            return None
        kinds = pairwise(["start", *(kind for kind, _ in pieces), "end"])
        return list(zip(map(">".join, kinds), [*between, rest], strict=True))

    def trims(self, role: str) -> bool:
        conversation, _ = _build(["system", "user", "assistant", "user"])
        padded = [replace(one, content="ProbeText\t ") if one.role == role else one for one in conversation.messages]
        text = self._render(replace(conversation, messages=tuple(padded)))
        return "ProbeText" in text and "ProbeText\t" not in text

    def _render(self, conversation: Conversation) -> str:
        try:
            return self.renderer.prompt(replace(conversation, template_options=self.variables)).text
        except BadRowError:
            return ""


def _extend(table: dict[str, str], joins: list[tuple[str, str]] | None) -> bool:
    """Adds the joins that the table lacks, and tells whether it now reproduces their chat."""
    agree = [table.setdefault(key, text) == text for key, text in joins or ()]
    return bool(agree) and all(agree)


def _build(kinds: list[str]) -> tuple[Conversation, list[tuple[str, str]]]:
    """Returns a conversation, and the kind and text of each piece. A call is two pieces, its name and its arguments."""
    messages: list[Message] = []
    tools, pieces = list[Json](), list[tuple[str, str]]()
    for number, kind in enumerate(kinds):
        text = f"Probe{number}"
        if kind == "offer":
            parameters = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "Probe."}}}
            function = {"name": text, "description": "Probes.", "parameters": parameters}
            tools.append({"type": "function", "function": function})
            pieces.append((kind, json.dumps(tools[-1])))
        elif kind == "call":
            answer = messages.pop() if messages[-1].role == "assistant" else Message("assistant", "")
            call = CALL | {"function": {"name": text, "arguments": _ARGUMENTS}}
            messages.append(replace(answer, tool_calls=(*answer.tool_calls, call)))
            pieces += [("name", text), ("arguments", json.dumps(_ARGUMENTS))]
        else:
            messages.append(Message(kind, text))
            pieces.append((kind, text))
    return Conversation(tuple(messages), tuple(tools)), pieces
