"""What can be wrong with one row."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

from swift.config.errors import UsageError


class BadRowError(Exception):
    """A row cannot be used. The message gives the cause and the remedy; `located` adds the place."""


@contextmanager
def located(source: str) -> Iterator[None]:
    """Reports a bad row met in the block as the user's mistake at `source`."""
    try:
        yield
    except BadRowError as error:
        raise UsageError(f"{source}: {error}") from None


def quote(value: object) -> str:
    """A piece of the user's data, short and with control characters escaped, for use in a message."""
    return reprlib.repr(value)
