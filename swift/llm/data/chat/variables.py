"""Fills in self-cognition's {{NAME}} and {{AUTHOR}}, and counts the template variables that inference defaults to."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from swift.llm.data.chat.conversation import Conversation, Json

_MOST_VALUES = 1000  # A variable may hold each row's own documents.
_PLACEHOLDERS = {"{{NAME}}": "model_name", "{{AUTHOR}}": "model_author"}
_CHINESE = re.compile("[\u4e00-\u9fff]")


class VariableCounts:
    def __init__(self) -> None:
        self._answers = 0
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, of_each_answer: Iterable[Json], copies: int = 1) -> None:
        for variables in of_each_answer:
            self._answers += copies
            for name, value in variables.items():
                key = name, json.dumps(value, default=str)
                if key in self._counts or len(self._counts) < _MOST_VALUES:
                    self._counts[key] += copies

    def defaults(self) -> Json:
        """Returns the values that more than half of the answers had."""
        return {name: json.loads(value) for (name, value), count in self._counts.items() if 2 * count > self._answers}

    def notice(self) -> str | None:
        """Returns a warning if some answers are prompted to reason and others are not."""
        count = max(self._counts["enable_thinking", "true"], self._counts["enable_thinking", "false"])
        if count in (0, self._answers):
            return None
        usual = self.defaults().get("enable_thinking")
        default = "the template's default" if usual is None else json.dumps(usual)
        return f"The answers differ in enable_thinking. Inference will use {default} unless --enable_thinking is given."


@dataclass(frozen=True)
class SelfCognition:
    """Each field lists the Chinese form first and the English form last."""

    model_name: tuple[str, ...] = ()
    model_author: tuple[str, ...] = ()

    def fill(self, conversation: Conversation) -> tuple[Conversation, set[str]]:
        """Returns the filled conversation, and the flags that it has a placeholder for."""
        wanted = _placeholders_in(conversation)
        for mark, form in self._forms(conversation, wanted).items():
            filled = (replace(one, content=one.content.replace(mark, form)) for one in conversation.messages)
            conversation = replace(conversation, messages=tuple(filled))
        return conversation, set(wanted.values())

    def fill_json(self, text: str, conversation: Conversation) -> str:
        """Fills the row that `conversation` was read from."""
        for mark, form in self._forms(conversation, _placeholders_in(conversation)).items():
            text = text.replace(mark, json.dumps(form, ensure_ascii=False)[1:-1])
        return text

    def _forms(self, conversation: Conversation, wanted: dict[str, str]) -> dict[str, str]:
        is_chinese = wanted and any(_CHINESE.search(message.content) for message in conversation.messages)
        return {mark: forms[0 if is_chinese else -1] for mark, flag in wanted.items() if (forms := getattr(self, flag))}


def _placeholders_in(conversation: Conversation) -> dict[str, str]:
    texts = "".join(message.content for message in conversation.messages)
    return {mark: flag for mark, flag in _PLACEHOLDERS.items() if mark in texts}
