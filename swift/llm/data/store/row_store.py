"""Tokenized rows on disk: written as a stream, read through memory maps.

A store is a folder of flat arrays that names no path of its own, so it can be moved. Exports keep stores, so a
change to the arrays needs a new format version in `readers/exported.py`.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np
from numpy.typing import NDArray

from swift.llm.data.media_references import Media, MediaKind
from swift.llm.data.readers.exported import RECORDS
from swift.llm.data.records import Record
from swift.llm.data.rows import Attachment, Row, Sequence, StepTotals

_HEADER = "store.json"
_ARRAYS: dict[str, np.dtype[Any]] = {
    "ids": np.dtype("<i4"),
    "trained": np.dtype("?"),
    # These lie at the same places as their tokens. Sequences without weights leave zeros, or nothing at the end.
    "weights": np.dtype("<f4"),
    "attachments": np.dtype("u1"),
    "columns": np.dtype("u1"),
    "column_bytes": np.dtype("<i8"),  # Each row has a start and a stop in `columns`.
    "targets": np.dtype("<f4"),
    "trained_by_role": np.dtype("<i8"),
    # A sequence is a range of tokens, and a range of the attachments' JSON.
    "sequences": np.dtype([(field, "<i8") for field in ("start", "stop", "first_byte", "end_byte", "role")]),
    # A row is a range of sequences, with the totals that planning needs without touching a token.
    "rows": np.dtype([(field, "<i8") for field in ("start", "stop", "tokens", "trained", "file", "line")]),
    "record_starts": np.dtype("<i8"),  # This is the first row of each record, if the store keeps its records.
}


class RowStore:
    """A read-only list of rows. It pickles as its path, so handing it to a rank copies nothing."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        header = json.loads((self.path / _HEADER).read_bytes())
        self._files: list[str] = header["files"]
        self._ids = self._map("ids")
        self._trained = self._map("trained")
        self._weights = self._map("weights")
        self._record_starts = self._map("record_starts")
        self._sequences = self._map("sequences")
        self._attachments = self._map("attachments")
        self._rows = self._map("rows")
        self._columns, self._column_bytes = self._map("columns"), self._map("column_bytes").reshape(-1, 2)

        self.fingerprint: str = header["fingerprint"]
        """A hash of the tokens and labels in order, whatever files they came from."""
        self.kinds: frozenset[MediaKind] = frozenset(header["kinds"])  # The rows have these kinds of media.
        self.tokens: NDArray[np.int64] = self._rows["tokens"]  # This counts each row's tokens.
        self.trained: NDArray[np.int64] = self._rows["trained"]  # This counts each row's trained tokens.
        self.targets = self._map("targets").reshape(len(self), header["targets"])
        self._trained_by_role = self._map("trained_by_role").reshape(len(self), header["roles"])
        self.roles: int = header["roles"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        row = self._rows[index]
        entries = self._sequences[row["start"] : row["stop"]]
        sequences = tuple(
            self._sequence(slice(start, stop), first, end) for start, stop, first, end, _ in entries.tolist()
        )
        roles, targets = tuple(entries["role"].tolist()), tuple(self.targets[index].tolist())
        columns = self._columns[slice(*self._column_bytes[index])].tobytes().decode()
        return Row(sequences, self.source(index), roles, targets, columns)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (self.path,)

    def totals(self, rows: NDArray[np.int64]) -> StepTotals:
        by_role, sums = self._trained_by_role[rows].sum(0).tolist(), self.targets[rows].sum(0).tolist()
        return StepTotals(len(rows), int(self.tokens[rows].sum()), tuple(by_role), tuple(sums))

    def source(self, index: int) -> str:
        row = self._rows[index]
        return f"{self._files[row['file']]}:{row['line']}"

    @property
    def longest_sequence(self) -> int:
        """This does not count the tokens that placeholders of media grow into."""
        return int((self._sequences["stop"] - self._sequences["start"]).max())

    def records(self) -> Iterator[Record]:
        """The JSON that the rows were made from, after any preprocessor. Validation and exported stores keep it."""
        with (self.path / RECORDS).open(encoding="utf-8", newline="\n") as lines:
            for start, line in zip(self._record_starts.tolist(), lines, strict=True):
                yield Record(self.source(start), line.removesuffix("\n"))

    def rows_of_record(self, number: int) -> list[Row]:
        starts = self._record_starts
        stop = starts[number + 1] if number + 1 < len(starts) else len(self)
        return [self[index] for index in range(starts[number], stop)]

    def _sequence(self, tokens: slice, first_byte: int, end_byte: int) -> Sequence:
        """The arrays are copied, because torch warns about read-only memory."""
        weights = self._weights[tokens] if len(self._weights) and self._weights[tokens].any() else None
        attachment = self._attachment(first_byte, end_byte)
        return Sequence(self._ids[tokens].copy(), self._trained[tokens].copy(), attachment, weights)

    def _attachment(self, start: int, stop: int) -> Attachment | None:
        if start == stop:
            return None
        saved = json.loads(self._attachments[start:stop].tobytes())
        media = tuple(
            Media(item["kind"], tuple(str(self.path / source) for source in item["sources"]), item["in_frames"])
            for item in saved["media"]
        )
        places, cut = tuple(saved["places"]), tuple(saved["cut"])
        return Attachment(saved["text"], media, places, saved["extra_tokens"], cut, saved["tail"], saved["replaced"])

    def _map(self, name: str) -> NDArray[Any]:
        file = self.path / f"{name}.bin"
        if file.stat().st_size == 0:  # An empty file cannot be mapped.
            return np.empty(0, _ARRAYS[name])
        return np.asarray(np.memmap(file, _ARRAYS[name], mode="r"))


class RowList(RowStore):
    """A few rows in memory, for code that plans batches from a store."""

    def __init__(self, rows: list[Row], like: RowStore) -> None:
        self.path, self.kinds, self.roles, self._held = like.path, like.kinds, like.roles, rows
        self.tokens = np.array([sum(map(len, row.sequences)) for row in rows])
        self._trained_by_role = np.array([row.trained_by_role(like.roles) for row in rows])
        self.trained = self._trained_by_role.sum(1)
        self.targets = np.array([row.targets for row in rows], np.float32)

    def __len__(self) -> int:
        return len(self._held)

    def __getitem__(self, index: int) -> Row:
        return self._held[index]

    def source(self, index: int) -> str:
        return self._held[index].source


class RowWriter:
    """Appends rows to a new store. The header is written last, so a store that was cut short cannot be opened."""

    def __init__(self, path: Path, copies_media: bool = False, roles: int = 1) -> None:
        """A row that has fewer than `roles` roles lacks the last ones."""
        path.mkdir(parents=True)
        self._path, self._copies_media, self._roles = path, copies_media, roles
        with ExitStack() as stack:
            self._arrays = {name: stack.enter_context((path / f"{name}.bin").open("wb")) for name in _ARRAYS}
            self._records: TextIO = stack.enter_context(
                (path / RECORDS).open("w", encoding="utf-8", errors="backslashreplace")
            )
            self._open_files = stack.pop_all()
        self._files: dict[str, int] = {}
        self._media_folders: dict[Path, int] = {}
        self._hash = hashlib.sha256()
        self._kinds: set[MediaKind] = set()
        self._tokens = self._sequences = self._rows = 0
        self._shape: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._open_files.close()
        if error is None:
            header = {"files": list(self._files), "fingerprint": self._hash.hexdigest(), "kinds": sorted(self._kinds)}
            (self._path / _HEADER).write_text(json.dumps({"roles": 1, "targets": 0} | self._shape | header))

    def keep_record(self, record: Record) -> None:
        """Call it before appending the record's rows."""
        self._write("record_starts", self._rows)
        self._records.write(record.text.replace("\r", " ").replace("\n", " ") + "\n")  # JSON's strings hold neither.

    def append(self, row: Row) -> None:
        shape = {"roles": max(self._roles, max(row.roles) + 1), "targets": len(row.targets)}
        if shape != (self._shape or shape):
            raise ValueError(f"{row.source}: a task must encode all rows alike, and gave {shape} after {self._shape}.")
        self._shape, first_sequence = shape, self._sequences
        for sequence, role in zip(row.sequences, row.roles, strict=True):
            tokens = self._tokens, self._tokens + len(sequence.ids)
            self._hash.update(self._write("sequences", (*tokens, *self._attach(sequence.attachment), role))[:16])
            self._hash.update(self._write("ids", sequence.ids))
            self._hash.update(self._write("trained", sequence.trained))
            if sequence.weights is not None:
                self._arrays["weights"].seek(self._tokens * _ARRAYS["weights"].itemsize)
                self._hash.update(self._write("weights", sequence.weights))
            self._tokens += len(sequence.ids)
            self._sequences += 1
        self._hash.update(self._sequences.to_bytes(8, "little") + bytes(row.roles).lstrip(b"\0"))
        self._hash.update(self._write("targets", row.targets))
        self._hash.update(columns := row.columns.encode())
        start = self._arrays["columns"].tell()
        self._write("column_bytes", (start, start + self._arrays["columns"].write(columns)))

        file, _, line = row.source.rpartition(":")
        file_index = self._files.setdefault(file, len(self._files))
        trained = row.trained_by_role(shape["roles"])
        self._write("trained_by_role", trained)
        length = sum(map(len, row.sequences))
        self._write("rows", (first_sequence, self._sequences, length, trained.sum(), file_index, int(line)))
        self._rows += 1

    def _attach(self, attached: Attachment | None) -> tuple[int, int]:
        if attached is None:
            return 0, 0
        self._kinds.update(item.kind for item in attached.media)
        # Only the names are hashed, so that data which has moved is still the same data.
        names = [Path(source).name for item in attached.media for source in item.sources]
        self._hash.update(json.dumps([names, attached.extra_tokens, attached.cut]).encode())
        if self._copies_media:
            media = (replace(item, sources=tuple(map(self._copy, item.sources))) for item in attached.media)
            attached = replace(attached, media=tuple(media))
        start = self._arrays["attachments"].tell()
        return start, start + self._arrays["attachments"].write(json.dumps(asdict(attached)).encode())

    def _copy(self, source: str) -> str:
        """Returns the copy's path within the store. It keeps its name, which the fingerprint has."""
        folder = self._media_folders.setdefault(Path(source).parent, len(self._media_folders))
        if not (copy := self._path / "media" / str(folder) / Path(source).name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        return str(copy.relative_to(self._path))

    def _write(self, name: str, values: object) -> bytes:
        data = np.asarray(values, _ARRAYS[name]).tobytes()
        self._arrays[name].write(data)
        return data
