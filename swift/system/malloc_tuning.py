"""Tunes glibc's allocator, whose defaults suit neither loading shards nor training on CPUs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_LARGEST_MMAP_THRESHOLD = 32 * 2**20


@contextmanager
def returning_freed_tensors() -> Iterator[None]:
    """A whole weight is freed just after its shard is made. On the heap each would leave a hole: a model a rank."""
    _set(_MMAP_THRESHOLD, 2**18)
    try:
        yield
    finally:  # Once set, the thresholds no longer adapt, so they go to where adapting would end.
        _set(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        _set(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)


@contextmanager
def reusing_freed_tensors() -> Iterator[None]:
    """Each pass frees what the next one needs. Handed back, every page would be faulted in anew."""
    _set(_MMAP_MAX, 0)
    _set(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _set(_MMAP_MAX, 2**16)
        _set(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)


def _set(option: int, value: int) -> None:
    with suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).mallopt(option, value)
