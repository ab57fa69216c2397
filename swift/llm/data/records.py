"""A record is one row of a file. Readers only find where it begins and ends, so that workers can decode it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from swift.llm.data.bad_rows import INVALID_SYNTAX, BadRowError

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 64
TOO_LARGE = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or remove it."
JOINED_FILES = "this is several files joined, which their format does not allow. Give them to --dataset one by one."


@dataclass(frozen=True)
class Record:
    source: str  # This is `file:line`, or `file:row` for a format that has no lines.
    text: str  # This is the row as JSON.
    fault: str | None = None  # This says why the row could not be read.
    within: str = ""  # This tells apart the rows that share a line.
    reason: str = INVALID_SYNTAX  # A row with a fault is counted by this.

    @classmethod
    def of(cls, source: str, cells: Mapping[str, object], fault: str | None = None) -> Self:
        text = json.dumps(cells, ensure_ascii=False, default=str)
        if fault or len(text) > MAX_ROW_CHARACTERS:
            return cls(source, "", fault or TOO_LARGE)
        return cls(source, text)

    def decode(self) -> object:
        if self.fault:
            raise BadRowError(self.fault, self.reason)
        try:
            return decode_json(self.text)
        except ValueError as error:
            message = f"invalid JSON ({error}). Each line must hold one whole object."
            raise BadRowError(message, INVALID_SYNTAX) from None


class FloatLiteral(float):
    """Remembers how a number was written, since an answer of 1.50 is not 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


_DECODER = json.JSONDecoder(parse_float=FloatLiteral)


def decode_json(text: str) -> Any:
    """Works like `json.loads`, but limits nesting and raises a short ValueError."""
    too_deep = f"nested more than {MAX_NESTING} levels deep"
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at column {error.pos + 1}") from None
    except RecursionError:
        raise ValueError(too_deep) from None
    if text.count("[") + text.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise ValueError(too_deep)
    return value


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth
