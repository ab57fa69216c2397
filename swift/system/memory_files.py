"""Files that exist only in memory. They have no name in any folder, so the kernel frees them when their holder ends."""

import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO


@dataclass(frozen=True)
class MemoryFile:
    """Any process of the holder's user and machine can open it."""

    path: str
    name: str  # No other file ever has this name, so equal `MemoryFile`s are the same file.

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with open(self.path, "r+b") as file:
            # Once the holder has ended, its process id may have passed to another program.
            if self.name not in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                raise FileNotFoundError(f"The process that held {self.name} has ended")
            yield file


class MemoryFileHolder:
    def __init__(self) -> None:
        self._held: dict[object, tuple[int, MemoryFile]] = {}

    def hold(self, keys: Sequence[object]) -> list[MemoryFile]:
        """Returns a file for each key, which is empty if the key is new. The files of all other keys are freed."""
        if sys.platform != "linux":
            raise OSError("only Linux has files in memory")
        for key in self._held.keys() - set(keys):
            os.close(self._held.pop(key)[0])
        for key in set(keys) - self._held.keys():
            descriptor = os.memfd_create(name := f"swift-{uuid.uuid4().hex}")
            self._held[key] = descriptor, MemoryFile(f"/proc/{os.getpid()}/fd/{descriptor}", name)
        return [self._held[key][1] for key in keys]
