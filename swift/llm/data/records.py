"""One row of a file. A reader only finds where rows begin and end; decoding is left to whoever takes the row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from swift.llm.data.bad_rows import INVALID_SYNTAX, BadRowError

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 64
TOO_LARGE = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or remove it."
JOINED_FILES = "this is several files joined, which their format does not allow. Give them to --dataset one by one."


@dataclass(frozen=True)
class ReadOptions:
    """How the user says that the files are to be read."""

    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    source: str
    """`file:line`. Where a format has no lines, the row's number stands in."""
    text: str
    """The row as JSON."""
    fault: str | None = None
    """Why the reader could make no row of it."""
    within: str = ""
    """Which row, where many share a line."""

    @classmethod
    def of(cls, source: str, cells: Mapping[str, object]) -> Self:
        text = json.dumps(cells, ensure_ascii=False, default=str)
        return cls(source, text) if len(text) <= MAX_ROW_CHARACTERS else cls(source, "", TOO_LARGE)

    def decode(self) -> object:
        if self.fault:
            raise BadRowError(self.fault, INVALID_SYNTAX)
        try:
            return decode_json(self.text)
        except ValueError as error:
            raise BadRowError(
                f"invalid JSON ({error}). Each line must hold one whole object.", INVALID_SYNTAX
            ) from None


class FloatLiteral(float):
    """A number that remembers how it was written, since an answer of 1.50 is not 1.5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=FloatLiteral.parse)


def decode_json(text: str) -> Any:
    """Like `json.loads`, with a short ValueError for bad syntax and a limit on nesting."""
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
