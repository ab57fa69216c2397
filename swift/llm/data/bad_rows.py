"""Defines the error for a row that cannot be used, and the reasons by which such rows are counted."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

from swift.config.errors import UsageError

INVALID_SYNTAX = "invalid syntax"
UNKNOWN_COLUMNS = "unknown columns"
BAD_CONTENT = "missing or malformed content"
BAD_MEDIA = "unusable image or video"
REFUSED_BY_TEMPLATE = "not expressible in the chat template"
FAILED_IN_PLUGIN = "a plug-in failed on it"


class BadRowError(Exception):
    """A row cannot be used. The message gives the cause and the remedy, and rows are counted by `reason`."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason


@contextmanager
def counted_as(reason: str) -> Iterator[None]:
    """Gives this reason to a bad row that is met in the block and has none yet."""
    try:
        yield
    except BadRowError as error:
        error.reason = error.reason or reason
        raise


@contextmanager
def located(source: str) -> Iterator[None]:
    """Reports a bad row met in the block as the user's mistake at `source`."""
    try:
        yield
    except BadRowError as error:
        raise UsageError(f"{source}: {error}") from None


def quote(value: object) -> str:
    """Shortens a piece of the user's data and escapes its control characters, for use in a message."""
    return reprlib.repr(value)
