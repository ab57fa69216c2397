"""Bytes -> lines. An encoding is known from a byte order mark, or is UTF-8, or is given. It is never guessed."""

import io
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from swift.config.errors import UsageError
from swift.llm.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Record

logger = logging.getLogger(__name__)

CODE_FENCE = re.compile(r"```\w*\s*")
"""Markdown's, which stays around data that was copied from a chat."""

_OPENING = 2**20
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
_SURELY_UTF_8 = 16  # Characters beyond ASCII. Other encodings form a few valid ones by chance.


class TextLine(NamedTuple):
    source: str
    text: str
    fault: str | None = None
    after_bom: bool = False

    @property
    def number(self) -> str:
        return self.source.rpartition(":")[2]

    def as_record(self, cells: Mapping[str, object]) -> Record:
        return Record(self.source, "", self.fault) if self.fault else Record.of(self.source, cells)


class TextFile:
    """Only CR and LF end a line. Bad bytes pass as surrogates, so that they are reported with their line."""

    def __init__(self, file: BinaryIO, path: Path, encoding: str | None) -> None:
        self.path, sample = path, file.read(_OPENING)
        file.seek(0)
        self._encoding: str = json.detect_encoding(sample)
        # A file that is plainly UTF-8 has only damaged rows. In any other, no row can be trusted.
        self._is_sure = self._encoding != "utf-8"
        if not self._is_sure:
            decoded = sample.decode(errors="surrogateescape")
            good, bad = len(_BEYOND_ASCII.findall(decoded)), len(_BAD_BYTE.findall(decoded))
            self._is_sure = good > 4 * bad
            if encoding and not (good >= _SURELY_UTF_8 and bad <= 3):
                self._encoding, self._is_sure = encoding, False
            elif encoding and not encoding.lower().startswith("utf"):
                logger.warning("%s is UTF-8, so --encoding %s is not applied to it.", path, encoding)
        self.stream = io.TextIOWrapper(file, self._encoding, "surrogateescape")
        self.opening = self.read(_OPENING).lstrip("\ufeff")
        self.stream.seek(0)

    def read(self, size: int) -> str:
        try:
            return self.stream.read(size)
        except UnicodeError as error:
            raise self._undecodable(error) from None

    def lines(self) -> Iterator[TextLine]:
        try:
            for number, text in enumerate(iter(self._next_line, ""), start=1):
                source = f"{self.path}:{number}"
                if len(text) <= MAX_ROW_CHARACTERS:
                    # Files joined with `cat` have byte order marks in the middle too.
                    yield TextLine(source, text.lstrip("\ufeff"), self.fault_in(text, source), text[0] == "\ufeff")
                    continue
                while text and not text.endswith("\n"):
                    text = self._next_line()
                yield TextLine(source, "", TOO_LARGE)
        except UnicodeError as error:
            raise self._undecodable(error) from None

    def fault_in(self, text: str, source: str) -> str | None:
        if text.isascii() or not (found := _BAD_BYTE.search(text)):
            return None
        encoding = self._encoding.removesuffix("-sig").upper()
        fault = (
            f"byte 0x{ord(found[0]) & 0xFF:02x} at column {found.start() + 1} is not {encoding}. "
            "Save the file as UTF-8, or name its encoding, as in --encoding gbk or --encoding cp1252."
        )
        is_cut_off = found.start() >= len(text) - 3 and not text.endswith("\n") and text.startswith("{")
        if not self._is_sure and not is_cut_off:
            raise UsageError(f"{source}: {fault}")
        return fault

    def _next_line(self) -> str:
        return self.stream.readline(MAX_ROW_CHARACTERS + 1)

    def _undecodable(self, error: UnicodeError) -> UsageError:
        reason = getattr(error, "reason", error)
        return UsageError(f"{self.path}: the file is not valid {self._encoding} ({reason}). Check --encoding.")
