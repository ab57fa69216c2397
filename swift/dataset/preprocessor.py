"""The base classes of row preprocessors. They differ in the names that a row's columns have in `preprocess`."""

import ast
import json
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

Cells = dict[str, Any]

_MEDIA = {"images": ("image",), "videos": ("video",), "audios": ("audio",)}
_SYSTEM = {"system": ("system_prompt",)}
_QUESTIONS = ("prompt", "question", "problem")
_ANSWERS = (
    *("answer", "answers", "answer_key", "output", "target", "targets", "solution"),
    *("text", "completion", "content"),
)


class RowPreprocessor:
    _other_names: ClassVar[Mapping[str, tuple[str, ...]]] = _MEDIA
    columns: Mapping[str, str] = {}

    def __init__(self, *, columns: Mapping[str, str] | None = None) -> None:
        self.columns = dict(columns or {})

    @cached_property
    def random_state(self) -> np.random.RandomState:
        return np.random.RandomState(42)

    def with_standard_names(self, row: Cells) -> Cells:
        """Applies `columns`. Then a column gets its standard name, unless another has a claim to that too."""
        row = renamed(row, self.columns)
        for standard, others in self._other_names.items():
            if len(found := [name for name in row if name.lower() in (standard, *others)]) == 1:
                # GRPO's rewards read `solution`, so it is kept beside its new name.
                row[standard] = row[found[0]] if found[0] == "solution" else row.pop(found[0])
        return row

    def preprocess(self, row: Cells) -> Cells | list[Cells] | None:
        """Returns a row of any layout that `--dataset` takes, a list of such rows, or None to leave this one out."""
        return row


class AutoPreprocessor(RowPreprocessor):
    """Only renames `columns`, since every known layout is recognised afterwards."""


class ResponsePreprocessor(RowPreprocessor):
    _other_names = _MEDIA | _SYSTEM | {"query": (*_QUESTIONS, "instruction", "input"), "response": _ANSWERS}

    def preprocess(self, row: Cells) -> Cells | list[Cells] | None:
        """Turns `system`, `history`, `query` and `response` into `messages`."""
        if "query" not in row and (found := [name for name in self._other_names["query"] if row.get(name)]):
            raise ValueError(f"{' and '.join(found)} could be the query. Name one with `columns`")
        response = row.pop("response", None)
        last = row.pop("query", None), response[0] if isinstance(response, list | tuple) else response
        turns = [("system", row.pop("system", None))]
        for question, answer in (*_decoded(row.pop("history", None) or []), last):
            turns += [("user", question), ("assistant", answer)]
        return row | {"messages": [{"role": role, "content": text} for role, text in turns if text is not None]}


class AlpacaPreprocessor(ResponsePreprocessor):
    _other_names = _MEDIA | _SYSTEM | {"query": _QUESTIONS, "response": _ANSWERS}

    @classmethod
    def concat_inst_input(cls, instruction: str | None, input_: str | None) -> str | None:
        return "\n".join(filter(None, (instruction, input_))) or None

    def preprocess(self, row: Cells) -> Cells | list[Cells] | None:
        """Takes the query from `instruction` and `input`, and the response from `output` where there is one."""
        query = self.concat_inst_input(row.pop("instruction", None), row.pop("input", None))
        given = {"query": query, "response": row.pop("output", None)}
        return super().preprocess(row | {name: text for name, text in given.items() if text is not None})


class MessagesPreprocessor(RowPreprocessor):
    _other_names = _MEDIA | _SYSTEM | {"messages": ("conversation", "conversations")}

    def __init__(
        self,
        *,
        role_key: str | None = None,
        content_key: str | None = None,
        user_role: str | None = None,
        assistant_role: str | None = None,
        system_role: str = "system",
        columns: Mapping[str, str] | None = None,
        repair_messages: Callable[[Any], Any] | None = None,
        inner_key: str | None = None,
    ) -> None:
        super().__init__(columns=columns)
        self._keys = {role_key or "from": "role", content_key or "value": "content"}
        self._roles = {user_role or "human": "user", system_role: "system"}
        self._roles |= dict.fromkeys([assistant_role] if assistant_role else ["gpt", "bot"], "assistant")
        self.repair_messages, self.inner_key = repair_messages, inner_key

    def preprocess(self, row: Cells) -> Cells | list[Cells] | None:
        """Gives each of `messages` a `role` and a `content`."""
        given = _decoded(row["messages"])[self.inner_key] if self.inner_key else row["messages"]
        if not (items := (self.repair_messages or _decoded)(given)) or isinstance(items, str):
            return None
        messages = [message for item in items for message in self._messages(renamed(item, self._keys))]
        if (system := row.pop("system", None)) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return row | {"messages": messages}

    def _messages(self, item: Cells) -> list[Cells]:
        if "role" in item:
            return [item | {"role": self._roles.get(item["role"], item["role"])}]
        turn = renamed(item, self._roles)
        return [{"role": role, "content": turn[role]} for role in ("user", "assistant")]


def renamed(row: Cells, renames: Mapping[str, str]) -> Cells:
    """Old names may have any letter case. A renamed column displaces one that had its new name."""
    new = {old.lower(): name for old, name in renames.items()}
    kept = {name: value for name, value in row.items() if name.lower() not in new}
    return kept | {new[name.lower()]: value for name, value in row.items() if name.lower() in new}


def _decoded(value: Any) -> Any:
    """A table keeps a list as text: as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return ast.literal_eval(value)
