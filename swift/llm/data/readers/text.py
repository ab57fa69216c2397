"""Decodes a data file and numbers its lines."""

import io
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

from swift.config.errors import UsageError
from swift.llm.data.readers.bookmark import Bookmark, Mark
from swift.llm.data.records import MAX_ROW_CHARACTERS, TOO_LARGE

logger = logging.getLogger(__name__)

BOM = "\ufeff"
CODE_FENCE = re.compile(r"```\w*\s*")  # Data that was copied from a chat keeps its Markdown fence.

_HEAD_SIZE = 2**20
_LINES_BETWEEN_MARKS = 251  # With a prime, rows of several lines each do not all begin between the marks.
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


class TextLine(NamedTuple):
    source: str
    text: str
    fault: str | None = None
    after_bom: bool = False
    mark: Mark | None = None  # `lines` can start at this line.

    @property
    def number(self) -> str:
        return self.source.rpartition(":")[2]


class TextFile:
    """Only CR and LF end a line. Bad bytes become surrogates, so that they can be reported with their line."""

    def __init__(self, file: BinaryIO, path: Path, encoding: str | None, bookmark: Bookmark | None = None) -> None:
        self.path, self.bookmark, start = path, bookmark, file.read(_HEAD_SIZE)
        file.seek(0)
        self._given = encoding if encoding and _flag_applies(encoding, start, path) else None
        self._encoding = self._given or json.detect_encoding(start)
        self._stream = io.TextIOWrapper(file, self._encoding, "surrogateescape")
        self.head = self.read(_HEAD_SIZE).lstrip(BOM)
        self._stream.seek(0)

    def read(self, size: int, one_line: bool = False) -> str:
        try:
            return self._stream.readline(size) if one_line else self._stream.read(size)
        except UnicodeError as error:
            cause = getattr(error, "reason", error)
            message = f"{self.path}: the file is not valid {self._encoding} ({cause}). Check --encoding."
            raise UsageError(message) from None

    def tell(self) -> int | None:
        """Returns None where no bookmark is kept, or the decoder's state is too large for an offset."""
        with suppress(OverflowError):
            return self._stream.tell() if self.bookmark else None
        return None

    def seek(self, offset: int) -> None:
        self._stream.seek(offset)

    def bookmarked_lines(self) -> Iterator[TextLine]:
        """Starts at the bookmark and moves it along, for a format in which no row spans lines."""
        for line in self.lines(self.bookmark.mark if self.bookmark else None):
            if self.bookmark and line.mark:
                self.bookmark.mark = line.mark
            yield line

    def lines(self, start: Mark | None = None) -> Iterator[TextLine]:
        if start:
            self.seek(start[0])
        pieces, mark = iter(lambda: self.read(MAX_ROW_CHARACTERS + 1, one_line=True), ""), None
        for number, text in enumerate(pieces, start=start[1] if start else 1):
            source = f"{self.path}:{number}"
            if len(text) <= MAX_ROW_CHARACTERS:
                # Files joined with `cat` have byte order marks in the middle too.
                yield TextLine(source, text.lstrip(BOM), self.fault_in(text, source), text[0] == BOM, mark)
            else:
                while not text.endswith("\n"):
                    text = next(pieces, "\n")
                yield TextLine(source, "", TOO_LARGE)
            offset = None if number % _LINES_BETWEEN_MARKS else self.tell()
            mark = None if offset is None else [offset, number + 1]

    def fault_in(self, text: str, source: str) -> str | None:
        """A bad byte costs one row of a damaged file. It stops the job if the whole file may be misread."""
        if text.isascii() or not (found := _BAD_BYTE.search(text)):
            return None
        encoding = self._encoding.removesuffix("-sig").upper()
        fault = (
            f"byte 0x{ord(found[0]) & 0xFF:02x} at column {found.start() + 1} is not {encoding}. "
            "Save the file as UTF-8, or name its encoding, as in --encoding gbk or --encoding cp1252."
        )
        is_cut_off = found.start() >= len(text) - 3 and not text.endswith("\n") and text.startswith("{")
        if self._may_be_misread and not is_cut_off:
            raise UsageError(f"{source}: {fault}")
        return fault

    @cached_property
    def _may_be_misread(self) -> bool:
        good, bad = len(_NON_ASCII.findall(self.head)), len(_BAD_BYTE.findall(self.head))
        return self._given is not None or (self._encoding == "utf-8" and good <= 4 * bad)


def _flag_applies(encoding: str, start: bytes, path: Path) -> bool:
    """One --encoding serves all of a job's files, so it must leave the Unicode ones among them alone."""
    if json.detect_encoding(start) != "utf-8":
        return False
    text = start.decode(errors="surrogateescape")
    # Other encodings form a few valid UTF-8 characters by chance.
    is_utf8 = len(_NON_ASCII.findall(text)) >= 16 and len(_BAD_BYTE.findall(text)) <= 3
    if is_utf8 and not encoding.lower().startswith("utf"):
        logger.warning("%s is UTF-8, so --encoding %s is not applied to it.", path, encoding)
    return not is_utf8
