"""Counts the template variables that training used, which become the defaults of inference."""

import json
from collections import Counter
from collections.abc import Iterable

from swift.llm.data.chat.conversation import Json

_MOST_VALUES = 1000  # A variable may hold each row's own documents.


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
