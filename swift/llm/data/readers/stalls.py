"""Notices that the reading of a stream has stalled, and names the file."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from swift.config.errors import SwiftError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_ITEMS_FOR_A_THREAD = 64


@dataclass
class ReadingActivity:
    """What is being read. `beats` rises for as long as the work goes on."""

    file: str = ""
    beats: int = 0
    is_abandoned: bool = False

    def beat(self, file: str) -> None:
        if self.is_abandoned:
            raise SwiftError(f"Nothing waits for {file} any more.")
        self.file, self.beats = file, self.beats + 1

    def stall(self, timeout: float) -> SwiftError:
        return SwiftError(
            f"Reading {self.file or 'the data'} has made no progress for {timeout:g} s. "
            "If it is only slow, raise --stall_timeout."
        )


def watched(work: Callable[[], T], activity: ReadingActivity, timeout: float) -> T:
    """A blocked read cannot be interrupted, so `work` runs in a thread. After a stall that ends at its next beat."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="reading", daemon=True).start()
    seen, since = None, time.monotonic()
    try:
        while not wait([result], _POLL_SECONDS).done:
            # Imports count as progress, since they take seconds before the first row is read.
            if (now := activity.beats + len(sys.modules)) != seen:
                seen, since = now, time.monotonic()
            if time.monotonic() - since > timeout:
                raise activity.stall(timeout)
    finally:
        activity.is_abandoned = not result.done()
    return result.result()


def each_watched(items: Iterator[T], activity: ReadingActivity, timeout: float) -> Iterator[T]:
    """Only the time that the items take to come is watched. An error comes after the items that were read before it."""
    batch: list[T] = []

    def fill() -> None:
        for item in islice(items, _ITEMS_FOR_A_THREAD):
            batch.append(item)
            activity.beat(activity.file)

    while True:
        try:
            watched(fill, activity, timeout)
        except Exception:
            yield from batch.copy()
            raise
        yield from batch
        if len(batch) < _ITEMS_FOR_A_THREAD:
            return
        batch.clear()
