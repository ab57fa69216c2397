"""Tunes glibc's allocator, whose defaults suit neither loading shards nor training on CPUs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_LARGEST_MMAP_THRESHOLD = 32 * 2**20


@contextmanager
def returning_freed_tensors() -> Iterator[None]:
    """Maps large blocks separately. On the heap, each weight that is freed after sharding would leave a hole."""
    _set(_MMAP_THRESHOLD, 2**18)
    try:
        yield
    finally:  # Thresholds that were set no longer adapt, so they are left at their upper limits.
        _set(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        _set(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)


@contextmanager
def reusing_freed_tensors() -> Iterator[None]:
    """Keeps freed memory for the next micro-batch, which would otherwise fault every page in again."""
    _set(_MMAP_MAX, 0)
    _set(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _set(_MMAP_MAX, 2**16)
        _set(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)


def _set(option: int, value: int) -> None:
    with suppress(AttributeError):  # Other C libraries have no mallopt.
        ctypes.CDLL(None).mallopt(option, value)
