"""What `--dataset` names: a file, and how many of its rows to take and to hold out."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from swift.config.errors import UsageError
from swift.llm.data.records import Record, read_records

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pick:
    """A record and its use: some copies for training, or one held out for validation."""

    record: Record
    copies: int = 1
    held_out: bool = False


@dataclass(frozen=True)
class Source:
    path: Path
    sample: int | None = None

    @classmethod
    def parse(cls, spec: str) -> Self:
        """Reads `path` or `path#N`. An existing file wins, so a name may contain `#`."""
        name, sample = os.path.expanduser(spec), None
        if not os.path.exists(name) and "#" in name:
            stem, _, count = name.rpartition("#")
            if re.fullmatch(r"0*[1-9][0-9]{0,11}", count):
                name, sample = stem, int(count)
            elif os.path.exists(stem):
                raise UsageError(f"{spec}: what follows # must be a number of rows above 0, as in {stem}#500.")
        if not os.path.exists(name):
            where = "" if os.path.isabs(name) else f" in {Path.cwd()}"
            raise UsageError(f"{name}: no such data file{where}. Give the path of a JSONL file.")
        if not os.path.isfile(name):
            # A pipe could block for ever, and cannot be read twice.
            kind = "a folder" if os.path.isdir(name) else "a pipe or a device"
            raise UsageError(f"{name}: this is {kind}. Give the path of a JSONL file.")
        return cls(Path(name), sample)

    def picks(self, held_out_ratio: float, seed: int) -> Iterator[Pick]:
        """The records in use, in file order."""
        if self.sample is None and not held_out_ratio:
            yield from map(Pick, read_records(self.path))
            return
        size = sum(1 for _ in read_records(self.path))
        if size == 0:
            return
        wanted = self.sample or size
        if wanted > size:
            logger.warning("%s has %d rows and %d were asked for, so rows are repeated.", self.path, size, wanted)
        copies, held_out = draw(size, wanted, held_out_ratio, seed)
        for record, count, held in zip(read_records(self.path), copies, held_out, strict=False):
            if count:
                yield Pick(record, int(count), bool(held))


def draw(size: int, wanted: int, held_out_ratio: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each of `size` rows, how many copies to take for `wanted` in all, and whether it is held out.

    Rows are held out before any are repeated, so that no validation row is also trained on.
    """
    distinct = min(size, wanted)
    # Rounded first, because 100 * 0.29 is a little under 29.
    share = int(round(distinct * held_out_ratio, 6))
    held_count = min(max(share, 1), distinct - 1) if held_out_ratio else 0
    # RandomState's stream is frozen, so a run resumed under another NumPy draws the same rows.
    held, kept = np.split(np.random.RandomState(seed % 2**32).permutation(size), [held_count])
    whole, remainder = divmod(wanted - held_count, len(kept))

    copies = np.ones(size, np.int64)
    copies[kept] = whole
    copies[kept[:remainder]] += 1
    held_out = np.zeros(size, np.bool_)
    held_out[held] = True
    return copies, held_out
