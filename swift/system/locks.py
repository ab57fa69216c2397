"""Locks that end with their process.

This calls `flock` itself, since a job locks its output folder or its result file, as jobs of earlier releases do.
filelock locks only files of its own, cannot test a lock without taking it, and leaves those files behind.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def take_lock(descriptor: int, shared: bool = False) -> bool:
    """Returns False if another process holds the lock. On a file system without locks it always succeeds."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_locked(path: Path) -> bool:
    with suppress(OSError), opened(path) as descriptor:
        return not take_lock(descriptor, shared=True)
    return False


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Locks a folder, or else a lock file that exists only meanwhile. Raises BlockingIOError if the lock is held."""
    is_folder = path.is_dir()
    with opened(path, os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT) as descriptor:
        if not take_lock(descriptor):
            raise BlockingIOError(f"{path} is locked")
        try:
            yield
        finally:
            if not is_folder:
                path.unlink(missing_ok=True)


@contextmanager
def opened(path: Path, mode: int = os.O_RDONLY) -> Iterator[int]:
    """Yields a descriptor. Unlike `open`, it also opens folders."""
    descriptor = os.open(path, mode, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
