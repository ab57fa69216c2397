"""Lets a reader start in the middle of a file, where an earlier one has been."""

from dataclasses import dataclass
from typing import Any

Mark = list[Any]
"""Where to go on in a file, in its reader's own terms. Checkpoints keep marks as JSON, so their meaning is frozen."""


@dataclass
class Bookmark:
    """A reader starts at `mark`, and now and then moves it to just before the record that it yields next.

    A reader that cannot seek leaves it at None, which is the file's start.
    """

    mark: Mark | None = None
