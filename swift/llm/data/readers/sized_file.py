"""Reads a local or a hub's file piece by piece, and notices if it ends before its size."""

import io
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from swift.config.errors import SwiftError, UsageError
from swift.llm import hub

_BLOCK = 2**21
_KEPT_BLOCKS = 8  # Parquet's columns are read in turns, each from its own part of the file.


class SizedFile(io.RawIOBase):
    """`path` is what messages call the file. `on_read` is told of each read, as a sign of life."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size, self._at = path, size, 0
        self.on_read: Callable[[], None] = lambda: None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if not (wanted := min(len(buffer), max(0, self.size - self._at))):
            return 0
        self.on_read()
        if not (data := self._read(self._at, wanted)):
            raise SwiftError(
                f"{self.path} had {self.size:,} bytes, and now ends before byte {self._at + 1:,}. "
                "Leave a file as it is while it is streamed."
            )
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _read(self, start: int, most: int) -> bytes:
        raise NotImplementedError


class LocalFile(SizedFile):
    def __init__(self, path: Path) -> None:
        self._file: io.FileIO | None = None
        try:
            self._file = io.FileIO(path)
        except OSError as error:
            raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
        super().__init__(path, os.fstat(self._file.fileno()).st_size)

    def _read(self, start: int, most: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), most, start)

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


class RemoteFile(SizedFile):
    """Nothing is written to disk."""

    def __init__(self, repository: hub.Repository, name: str, size: int) -> None:
        super().__init__(Path(repository.id, name), size)

        def block(number: int) -> bytes:
            part = repository.read(name, number * _BLOCK, min(size, (number + 1) * _BLOCK))
            if part is None or part.file_size != size:
                raise SwiftError(f"{repository.id}/{name} has changed on the hub while it was streamed.")
            return part.data

        self._block = lru_cache(_KEPT_BLOCKS)(block)

    def _read(self, start: int, most: int) -> bytes:
        number, offset = divmod(start, _BLOCK)
        return self._block(number)[offset : offset + most]

    def close(self) -> None:
        self._block.cache_clear()
        super().close()
