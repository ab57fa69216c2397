"""Resolves an entry of `--dataset` to its files, and samples and holds out their rows."""

import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from swift.config.errors import UsageError
from swift.llm.data.readers import read_records
from swift.llm.data.readers.locations import HubFile, locate
from swift.llm.data.records import Record
from swift.llm.data.settings import ReaderSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """A record is trained on `copies` times per epoch, or is held out for validation."""

    record: Record
    copies: int = 1
    held_out: bool = False


@dataclass(frozen=True)
class DataSource:
    name: str
    files: tuple[Path | HubFile, ...]
    settings: ReaderSettings
    sample: int | None = None

    @classmethod
    def parse(cls, spec: str, settings: ReaderSettings) -> Self:
        """Reads `name` or `name#N`. An existing file wins, so a name may contain `#`."""
        name, sample = spec, None
        if not os.path.exists(os.path.expanduser(name)) and "#" in name:
            stem, _, count = name.rpartition("#")
            if re.fullmatch(r"0*[1-9][0-9]{0,11}", count):
                name, sample = stem, int(count)
            elif os.path.exists(os.path.expanduser(stem)):
                raise UsageError(f"{spec}: what follows # must be a number of rows above 0, as in {stem}#500.")
        return cls(name, tuple(locate(name, settings)), settings, sample)

    def paths(self) -> Iterator[Path]:
        """A hub's file is downloaded only when it is reached."""
        return (file if isinstance(file, Path) else file.fetch() for file in self.files)

    def records(self) -> Iterator[Record]:
        for path in self.paths():
            yield from read_records(path, self.settings.encoding, self.settings.columns)

    def selections(self, held_out_ratio: float, seed: int) -> Iterator[Selection]:
        """Yields the sampled records in file order."""
        if self.sample is None and not held_out_ratio:
            yield from map(Selection, self.records())
            return
        size = sum(1 for _ in self.records())
        if size == 0:
            return
        wanted = self.sample or size
        if wanted > size:
            logger.warning("%s has %d rows and %d were asked for, so rows are repeated.", self.name, size, wanted)
        copies, held_out = draw(size, wanted, held_out_ratio, seed)
        for record, count, held in zip(self.records(), copies, held_out, strict=False):
            if count:
                yield Selection(record, int(count), bool(held))

    def stream(self, held_out_ratio: float) -> Iterator[Selection]:
        """Needs no count of the rows: `#N` takes the first N, and held-out rows are evenly spaced."""
        for index, record in enumerate(islice(self.records(), self.sample)):
            held_out = math.ceil(index * held_out_ratio) > math.ceil(max(0, index - 1) * held_out_ratio)
            yield Selection(record, held_out=held_out)


def draw(size: int, wanted: int, held_out_ratio: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the number of copies of each of `size` rows, `wanted` in all, and whether each is held out.

    Rows are held out before any are repeated, so that no validation row is also trained on.
    """
    distinct = min(size, wanted)
    # The product is rounded first, because 100 * 0.29 is a little under 29.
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
