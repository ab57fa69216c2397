"""Reads the texts and the label of a pooling model's row, in ms-swift's layout or in sentence-transformers'."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from swift.llm.data import columns
from swift.llm.data.bad_rows import UNKNOWN_COLUMNS, BadRowError, quote
from swift.llm.data.chat.conversation import Conversation, Message
from swift.llm.data.store.examples import Parse
from swift.llm.data.values import Json, as_list, as_text, decode_nested, is_missing

_NEGATIVE = re.compile(r"negative_messages|(hard_)?negatives?(_?\d+)?|neg|rejected_response")
_OF_THE_FIRST = (*columns.SYSTEM, "image", "images", "video", "videos", "tools", "chat_template_kwargs")
_TRUTHS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class PooledRow:
    """`expected` names the layouts that the task reads, for the message about a row that has none of them."""

    row: Json
    parse: Parse
    expected: str

    @cached_property
    def _cells(self) -> dict[str, Any]:
        return {columns.plain(name): value for name, value in self.row.items()}

    def first(self) -> Conversation:
        """The text, the anchor or the query."""
        if (name := self._filled((*columns.CHAT, *columns.FIRST_TEXT, "content"))) is None:
            if not self._filled(("image", "images", "video", "videos")):
                raise self._lacks((*columns.CHAT, *columns.FIRST_TEXT), "text")
            asked: Json = {"messages": [{"role": "user", "content": ""}]}
        elif name in columns.CHAT:
            asked = {"messages": self._cells[name]}
        elif name == "instruction":
            asked = {name: self._cells[name], "input": self._cells.get("input")}
        else:
            asked = {"query": self._text(self._cells[name], name)}
        conversation = self.parse({**{key: self._cells[key] for key in _OF_THE_FIRST if key in self._cells}, **asked})
        if not any(one.content.strip() for one in conversation.messages if one.role != "system"):
            raise BadRowError(f'the text in "{name}" is empty. Fill it in, or remove the row.')
        return conversation

    def positives(self, required: bool = True) -> list[Conversation]:
        """The positive documents, or the second text of a pair."""
        is_asked = self._filled(("anchor", "query", "question"))
        name = self._filled((*columns.SECOND_TEXT, "text") if is_asked else columns.SECOND_TEXT)
        if not (found := self._documents(name, "positive") if name else []) and required:
            raise self._lacks(columns.SECOND_TEXT, "positive document")
        return found

    def negatives(self) -> list[Conversation]:
        names = [name for name in self._cells if _NEGATIVE.fullmatch(name) and self._filled((name,))]
        return [document for name in names for document in self._documents(name, "negative")]

    def label(self) -> Any:
        if (name := next((name for name in columns.LABEL if name in self._cells), None)) is None:
            raise self._lacks(columns.LABEL, "label")
        return self._cells[name]

    def score(self, low: float, high: float = 1) -> float | None:
        """The label of a pair, if it has one, as a number from `low` to `high`."""
        if (name := self._filled(columns.SCORE)) is None:
            is_positive = (self._filled(columns.SECOND_TEXT) or "").startswith("pos") or self.negatives()
            if self._cells.keys() & columns.SCORE and not is_positive:  # Otherwise the pair would count as a match.
                raise self._lacks(columns.SCORE, "label")
            return None
        if (number := as_number(self._cells[name])) is None or not low <= number <= high:
            remedy = " Scale the column, as by dividing it by 5." if number and number > 1 else ""
            raise BadRowError(
                f'"{name}" is {quote(self._cells[name])}, and must be a number from {low:g} to 1.{remedy}'
            )
        return number

    def _filled(self, names: tuple[str, ...]) -> str | None:
        def is_blank(value: object) -> bool:
            return is_missing(value) or (isinstance(value, str) and value.strip() in ("", "[]"))

        return next((name for name in names if not is_blank(self._cells.get(name))), None)

    def _lacks(self, names: tuple[str, ...], what: str) -> BadRowError:
        if empty := next((name for name in names if name in self._cells), None):
            return BadRowError(f'the row has no {what}: "{empty}" is empty. Fill it in, or remove the row.')
        found = ", ".join(map(quote, list(self.row)[:12])) or "none"
        remedy = f"""To rename one: --columns '{{"yours": "{what.split()[0]}"}}'."""
        text = f"the row has no {what}. Columns found: {found}. Expected: {self.expected}. {remedy}"
        return BadRowError(text, UNKNOWN_COLUMNS)

    def _documents(self, name: str, side: str) -> list[Conversation]:
        value = self._cells[name]
        if name.endswith("_messages"):
            items = as_list(value, f'"{name}"')
            items = [items] if all(isinstance(item, dict) for item in items) else items
            chats = [_asked_by_a_user(as_list(item, f'an item of "{name}"')) for item in items]
        else:
            texts = (self._text(text, name) for text in as_several(value))
            chats = [[{"role": "user", "content": text}] for text in texts if text.strip()]
        rows: list[dict[str, Any]] = [{"messages": chat} for chat in chats if chat]
        for kind in ("images", "videos"):
            media = as_list(self._cells.get(f"{side}_{kind}"), f'"{side}_{kind}"')
            if media and len(media) != len(rows):
                raise BadRowError(
                    f'"{side}_{kind}" has {len(media)} lists, and needs one for each of {len(rows)} texts.'
                )
            for row, own in zip(rows, media, strict=False):
                row[kind] = own
        return list(map(self.parse, rows))

    def _text(self, value: object, name: str) -> str:
        return as_text(value, f'"{name}"')


def paired(first: Conversation, second: Conversation) -> Conversation:
    """The second text becomes the answer to the first."""
    parts = [message for message in second.messages if message.role != "system"]
    media = tuple(item for message in parts for item in message.media)
    answer = Message("assistant", "\n".join(message.content for message in parts), media=media)
    return replace(first, messages=(*first.messages, answer))


def as_several(value: object) -> list[Any]:
    """A table keeps a list as text. Any other text that begins with a bracket stays one item."""
    if isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]"):
        with suppress(BadRowError):
            value = decode_nested(value, "")
    return value if isinstance(value, list) else [value]


def as_number(value: object) -> float | None:
    """A spreadsheet may write a decimal comma."""
    text = str(value).strip().lower()
    with suppress(ValueError):
        number = (
            _TRUTHS[text] if text in _TRUTHS else float(re.sub(r"^(?![1-9]\d*,\d{3}$)(-?\d+),(\d+)$", r"\1.\2", text))
        )
        return number if math.isfinite(number) and "_" not in text else None
    return None


def _asked_by_a_user(messages: list[Any]) -> list[Any]:
    """A reranker's document is an assistant's message, and only a user's may have images."""
    is_answer = all(isinstance(one, dict) and one.get("role") in ("assistant", "system") for one in messages)
    return [one | {"role": "user"} if is_answer and one["role"] == "assistant" else one for one in messages]
