"""Reads files into records. A file's content decides its format, and its name only breaks ties."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from swift.config.errors import UsageError
from swift.llm.data.columns import Renames
from swift.llm.data.readers import delimited, json_rows
from swift.llm.data.readers.bookmark import Bookmark
from swift.llm.data.readers.text import TextFile
from swift.llm.data.records import Record

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx", ".txt")
_BUFFER = 2**16
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old Excel file, or one with a password. Save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}


def suffix_of(name: str | Path) -> str:
    return Path(str(name).lower().removesuffix(".gz")).suffix


def read_records(
    path: Path,
    encoding: str | None = None,
    renames: Renames | None = None,
    opened: io.RawIOBase | None = None,
    bookmark: Bookmark | None = None,
) -> Iterator[Record]:
    """Yields the rows of a file in order. Empty rows are skipped, but count in the line numbers.

    With a file that is `opened` already, `path` is only its name.
    """
    try:
        with io.BufferedReader(opened or io.FileIO(path), _BUFFER) as file:
            content = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if _start(file).startswith(b"\x1f\x8b") else file
            yield from _read(content, path, encoding, renames or {}, bookmark)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path}: the gzip file is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror or error}.") from None


def _read(
    file: BinaryIO, path: Path, encoding: str | None, renames: Renames, bookmark: Bookmark | None
) -> Iterator[Record]:
    start = _start(file)
    if kind := next((kind for magic, kind in _UNREADABLE.items() if start.startswith(magic)), None):
        raise UsageError(f"{path}: the file is {kind}.")
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from swift.llm.data.readers import columnar

        return columnar.read(file, path, start, bookmark)
    if start.startswith(b"PK\x03\x04"):
        from swift.llm.data.readers import sheets

        return sheets.read(file, path, renames)
    text, suffix = TextFile(file, path, encoding, bookmark), suffix_of(path)
    if json_rows.is_json(text.head, suffix):
        return json_rows.read(text)
    if dialect := delimited.find_dialect(text.head, suffix, renames):
        return delimited.read(text, dialect, renames)
    if suffix in (".txt", ".text", ".md"):
        lines = (line for line in text.bookmarked_lines() if line.fault or line.text.strip())
        return (Record.of(line.source, {"text": line.text.rstrip("\n")}, line.fault) for line in lines)
    return json_rows.read(text)


def _start(file: BinaryIO) -> bytes:
    start = file.read(32)
    file.seek(0)
    return start
