"""Reads Parquet and Arrow files."""

import base64
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
from pyarrow import ipc, parquet

from swift.config.errors import UsageError
from swift.llm.data import columns
from swift.llm.data.readers.bookmark import Bookmark
from swift.llm.data.records import JOINED_FILES, Record

_ROWS_AT_ONCE = 64
_CHUNK = 2**20
_SEARCHED_BEFORE_STREAMING = 2**24  # The rest is searched for another file at the end, so that step 1 need not wait.
_STREAM_START = b"\xff\xff\xff\xff"


def read(file: BinaryIO, path: Path, start: bytes, bookmark: Bookmark | None = None) -> Iterator[Record]:
    """A mark has a row group or a batch, the number of rows before that, and the number before the mark itself."""
    group, number, skipped = bookmark.mark if bookmark and bookmark.mark else (0, 0, 0)
    before_group = number
    try:
        for index, batch in _batches(file, path, start, group, is_streamed=bookmark is not None):
            if index != group:
                group, before_group = index, number
            for at in range(max(0, skipped - number), len(batch), _ROWS_AT_ONCE):
                if bookmark:
                    bookmark.mark = [group, before_group, number + at]
                rows = batch.slice(at, _ROWS_AT_ONCE).to_pylist(maps_as_pydicts="strict")
                for own, row in enumerate(rows, start=number + at + 1):
                    cells = {name: _plain(_as_text(value, name)) for name, value in row.items()}
                    yield Record.of(f"{path}:{own}", cells)
            number += len(batch)
    except (pyarrow.ArrowException, KeyError, UnicodeError) as error:
        raise UsageError(f"{path}: the file is damaged or cut short ({error}). Copy it again.") from None


def _batches(file: BinaryIO, path: Path, start: bytes, first: int, is_streamed: bool) -> Iterator[tuple[int, Any]]:
    """Yields each batch with the index of the part of the file that it is in, from the part `first` on."""
    if start.startswith(b"PAR1"):
        # With these options a row group is read as it is needed, however large it is.
        table = parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
        _refuse_joined(file, path, b"PAR1", within=_unaccounted_bytes(file, table.metadata))
        for group in range(first, table.num_row_groups):
            yield from ((group, one) for one in table.iter_batches(_ROWS_AT_ONCE, [group], use_threads=False))
    elif start.startswith(b"ARROW1"):
        _refuse_joined(file, path, b"ARROW1", within=_SEARCHED_BEFORE_STREAMING if is_streamed else math.inf)
        reader = ipc.open_file(file)
        yield from ((index, reader.get_batch(index)) for index in range(first, reader.num_record_batches))
        if is_streamed and file.seek(0, os.SEEK_END) > _SEARCHED_BEFORE_STREAMING:
            _refuse_joined(file, path, b"ARROW1", within=math.inf)
    else:
        while file.read(4) == _STREAM_START:  # Joined streams follow one another.
            file.seek(-4, os.SEEK_CUR)
            yield from ((0, batch) for batch in ipc.open_stream(file))


def _unaccounted_bytes(file: BinaryIO, metadata: Any) -> int:
    """The footer describes only the last of several joined files, so the others fit in this size."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    data = sum(group.column(index).total_compressed_size for group in groups for index in range(group.num_columns))
    return int(file.seek(0, os.SEEK_END) - data - metadata.serialized_size)


def _refuse_joined(file: BinaryIO, path: Path, magic: bytes, within: float) -> None:
    """A file begins and ends with `magic`, which therefore comes twice where two files meet."""
    file.seek(0)
    window = b""
    while file.tell() < within and (chunk := file.read(int(min(_CHUNK, within)))):
        if 2 * magic in (window := window[-2 * len(magic) :] + chunk):
            raise UsageError(f"{path}: {JOINED_FILES}")
    file.seek(0)


def _as_text(value: Any, column: str) -> Any:
    """Some writers store text as plain bytes."""
    is_text = isinstance(value, bytes) and columns.plain(column) in columns.TEXT
    return value.decode(errors="surrogateescape") if is_text else value


def _plain(value: Any) -> Any:
    """Drops the nulls that an object has gained by sharing a column's schema, and turns bytes into a data URL."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else value
