"""A rank writes its part of a checkpoint in the background, from a copy in host memory."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from swift.llm.checkpoint.format import cannot_save, hand_in
from swift.llm.checkpoint.integrity import FileFacts


@dataclass(frozen=True)
class RankCopy:
    """It shares nothing with the training that goes on, and writing it issues no collective."""

    writers: Sequence[Callable[[Path], None]]
    state: Mapping[str, Any]  # These are the fields of `TrainerState` that only ranks know.


@dataclass(frozen=True)
class SavedFiles:
    """A rank's report to the driver: its files are on disk."""

    staging: str
    rank: int
    files: Mapping[str, FileFacts]
    state: Mapping[str, Any]


class BackgroundWriter:
    def __init__(self, rank: int, report: Callable[[SavedFiles], None]) -> None:
        self._rank, self._report = rank, report
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, copy: RankCopy, staging: Path) -> None:
        self._thread = threading.Thread(target=self._write, args=(copy, staging), name="saving", daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Raises any error that the writing thread met."""
        if self._thread is not None:
            self._thread.join(seconds)
        if self._error is not None:
            raise self._error

    def _write(self, copy: RankCopy, staging: Path) -> None:
        try:
            # A folder of its own tells this rank's files from those that others are still writing.
            (own := staging / f".rank-{self._rank}").mkdir()
            for write in copy.writers:
                write(own)
            self._report(SavedFiles(staging.name, self._rank, hand_in(own, staging), copy.state))
        except (OSError, SafetensorError) as error:
            self._error = cannot_save(staging, error)
        except Exception as error:
            self._error = error
