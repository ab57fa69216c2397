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
from swift.llm.data.records import JOINED_FILES, Record

_ROWS_AT_ONCE = 64
_CHUNK = 2**20
_STREAM_START = b"\xff\xff\xff\xff"


def read(file: BinaryIO, path: Path, start: bytes) -> Iterator[Record]:
    try:
        batches = _batches(file, path, start)
        slices = (batch.slice(at, _ROWS_AT_ONCE) for batch in batches for at in range(0, len(batch), _ROWS_AT_ONCE))
        rows = (row for piece in slices for row in piece.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, start=1):
            yield Record.of(f"{path}:{number}", {name: _plain(_as_text(value, name)) for name, value in row.items()})
    except (pyarrow.ArrowException, KeyError, UnicodeError) as error:
        raise UsageError(f"{path}: the file is damaged or cut short ({error}). Copy it again.") from None


def _batches(file: BinaryIO, path: Path, start: bytes) -> Iterator[Any]:
    if start.startswith(b"PAR1"):
        table = parquet.ParquetFile(file)
        _refuse_joined(file, path, b"PAR1", within=_unaccounted_bytes(file, table.metadata))
        yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    elif start.startswith(b"ARROW1"):
        _refuse_joined(file, path, b"ARROW1", within=math.inf)
        reader = ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        while file.read(4) == _STREAM_START:  # Joined streams follow one another.
            file.seek(-4, os.SEEK_CUR)
            yield from ipc.open_stream(file)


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
