"""Reads JSON Lines, JSON arrays, and objects that span several lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from swift.config.errors import UsageError
from swift.llm.data.readers.text import CODE_FENCE, TextFile
from swift.llm.data.records import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_LARGE, Record

_DECODER = json.JSONDecoder()
_BETWEEN_ROWS = re.compile(rf"(?:[\s,\ufeff]+|{CODE_FENCE.pattern})*")
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_JOINED = re.compile(r'\}\]?\ufeff?\[?\{"')
_NEXT_OBJECT = re.compile(r"[\s,\ufeff\[\]]*(?=\{)")
_ARRAY_OF_ROWS = re.compile(r'\[\s*\{\s*"(?!(role|from|content|value)")')
_CHUNK = 2**20


def is_json(opening: str, suffix: str) -> bool:
    if _OPENS_JSON.match(opening):
        return True
    return suffix in (".json", ".jsonl", ".ndjson") and opening.lstrip().startswith(("{", "["))


def read(text: TextFile) -> Iterator[Record]:
    opening = text.head.lstrip()
    if _is_document(opening[fence.end() :] if (fence := CODE_FENCE.match(opening)) else opening):
        yield from _values(text)
        return
    for line in text.bookmarked_lines():
        row = line.text.strip().removesuffix(",")
        if not line.fault and (_JOINED.search(row) or _ARRAY_OF_ROWS.match(row)) and (rows := _joined_rows(row)):
            yield from (Record(line.source, one, within=f"row {number}") for number, one in enumerate(rows, start=1))
        elif (row and not CODE_FENCE.fullmatch(row)) or line.fault:
            yield Record(line.source, row, line.fault)


def _joined_rows(line: str) -> list[str]:
    """Returns the objects of a line on which two files meet, or nothing if the line holds anything else."""
    rows, at = [], 0
    with suppress(ValueError, RecursionError):
        while opening := _NEXT_OBJECT.match(line, at):
            at = _DECODER.raw_decode(line, opening.end())[1]
            rows.append(line[opening.end() : at])
    return [] if line[at:].strip("]\ufeff ") else rows


def _is_document(opening: str) -> bool:
    """Tells a JSON document from JSON Lines. A broken first line must not cost the lines after it."""
    first, _, rest = opening.partition("\n")
    first, second = first.strip(), rest.lstrip()
    # Inside a document, no object follows a whole line or an opening brace without a comma or a key.
    if second.startswith("{") and (first == "{" or first.endswith("]")):
        return False
    if first.startswith("[") or first == "{":
        return True
    with suppress(ValueError, RecursionError):
        return "\n" in opening[: _DECODER.raw_decode(opening)[1]]
    return False


def _values(text: TextFile) -> Iterator[Record]:
    """Streams the document, and so takes no more memory than its longest row."""
    buffer, at, line, in_array, count, earlier_line = "", 0, 1, False, 0, 0
    if text.bookmark and text.bookmark.mark:
        start, skipped, line, in_array, count, earlier_line = text.bookmark.mark
        text.seek(start)
        text.read(skipped)
    offset, kept = None, 0  # The buffer has `kept` characters, and then those from this offset of the file.

    def refill() -> bool:
        nonlocal buffer, at, offset, kept
        offset, kept = text.tell(), len(buffer) - at
        more = text.read(max(_CHUNK, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    while True:
        gap = _BETWEEN_ROWS.match(buffer, at)
        assert gap is not None
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(buffer):
            if refill():
                continue
            if in_array:
                raise UsageError(f"{text.path}:{line}: the array never ends, so the file is cut short. Copy it again.")
            return
        if buffer[at] == "[]"[in_array]:
            in_array, at = not in_array, at + 1
            continue
        if text.bookmark and offset is not None and at >= kept:
            text.bookmark.mark, offset = [offset, at - kept, line, in_array, count, earlier_line], None
        source = f"{text.path}:{line}"
        try:
            end = _DECODER.raw_decode(buffer, at)[1]
        except json.JSONDecodeError as error:
            where = f"{text.path}:{line + buffer.count(chr(10), at, error.pos)}"
            text.fault_in(buffer[at : error.pos + 1], where)
            may_be_partial = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if may_be_partial and len(buffer) - at > MAX_ROW_CHARACTERS:
                raise UsageError(f"{source}: {TOO_LARGE}") from None
            if may_be_partial and refill():
                continue
            cause = error.msg.removesuffix(" at")
            raise UsageError(f"{where}: invalid JSON ({cause}), in row {count + 1}. Fix it to read on.") from None
        except ValueError:
            raise UsageError(f"{source}: the row has a number of thousands of digits. Put it in quotes.") from None
        except RecursionError:
            raise UsageError(f"{source}: the row is nested more than {MAX_NESTING} levels deep.") from None
        row, count = buffer[at:end], count + 1
        fault = TOO_LARGE if len(row) > MAX_ROW_CHARACTERS else text.fault_in(row, source)
        # A JSON string cannot hold a raw line end, so replacing line ends changes no value.
        yield Record(source, row.replace("\n", " "), fault, f"row {count}" if line == earlier_line else "")
        earlier_line, line, at = line, line + row.count("\n"), end
