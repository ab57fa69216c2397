"""Files -> records. A reader only finds where rows begin and end; decoding is left to whoever takes the row."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from swift.config.errors import UsageError
from swift.llm.data.faults import BadRowError

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 64

_ONE_OBJECT_A_LINE = 'Each line must hold one whole JSON object, such as {"messages": [...]}.'
_OTHER_FORMATS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE): "UTF-16 or UTF-32 text",
    (b"\x1f\x8b",): "compressed with gzip",
    (b"PAR1",): "a Parquet file",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file",
    (b"PK\x03\x04",): "a spreadsheet or a zip archive",
}


@dataclass(frozen=True)
class Record:
    """One row of a file, as a line of JSON."""

    source: str
    text: str

    def decode(self) -> object:
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            byte = ord(self.text[error.start]) & 0xFF
            raise BadRowError(
                f"byte 0x{byte:02x} at column {error.start + 1} is not UTF-8. Save the file as UTF-8."
            ) from None
        try:
            return decode_json(self.text)
        except ValueError as error:
            raise BadRowError(f"invalid JSON ({error}). {_ONE_OBJECT_A_LINE}") from None


def read_records(path: Path) -> Iterator[Record]:
    """The rows of a JSONL file, in order. Blank lines are skipped but keep their numbers."""
    try:
        _refuse_other_formats(path)
        # Bad bytes pass as surrogates, so that they are reported with their line.
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise UsageError(
                        f"{path}:{number}: the line is longer than {MAX_ROW_CHARACTERS:,} characters. "
                        + _ONE_OBJECT_A_LINE
                    )
                # Files joined with `cat` have byte order marks in the middle too.
                if text := line.lstrip("\ufeff").rstrip():
                    yield Record(f"{path}:{number}", text)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None


def decode_json(text: str) -> object:
    """Like `json.loads`, with a short ValueError for bad syntax and a limit on nesting."""
    too_deep = f"nested more than {MAX_NESTING} levels deep"
    try:
        value = json.loads(text)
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


def _refuse_other_formats(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(8)
    for signatures, kind in _OTHER_FORMATS.items():
        if start.startswith(signatures):
            raise UsageError(f"{path}:1: the file is {kind}. Save it as JSONL in UTF-8.")
