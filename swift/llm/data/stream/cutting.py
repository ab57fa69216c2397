"""Decides how many rows make the next chunk, and in which order and packs its steps take them."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from swift.llm.data.batching.packing import Packs, pack
from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.settings import StreamSettings
from swift.llm.data.stream.position import StreamPosition

# The ranks pause for a moment between chunks, so an epoch's chunks double until they have this many steps or tokens.
_ENOUGH_STEPS = 32
_ENOUGH_TOKENS = 4_000_000


@dataclass
class Cutter:
    """Cuts one chunk, of whole steps unless it ends the epoch. `lengths` gives the tokens of each row that is left."""

    settings: StreamSettings
    position: StreamPosition
    lengths: Iterator[int]
    _seen: list[int] = field(default_factory=list)
    _tokens: int = 0
    _units: float = 0.0  # The rows that were seen count for this many rows of a step, or would fill this many packs.

    def cut(self) -> tuple[NDArray[np.int64], RowOrder]:
        """Returns the indices of the rows to store, in order, and the steps over that store."""
        rows, packs = self._arrange(self._count())
        units, random = len(packs) if packs else len(rows), self._random(1)
        if packs:
            shuffled = np.arange(units) if random is None else random.permutation(units)
            bounds = np.concatenate([[0], np.diff(packs.bounds)[shuffled].cumsum()])
            rows, packs = rows[packs.rows_of(shuffled)], Packs(np.arange(len(rows)), bounds)
        order = RowOrder(units, self.settings.rows_per_step, self.settings.data_seed, packs=packs)
        left_out = units % self.position.batch if len(rows) == len(self._seen) else 0
        restart = (self.position.step - 1) // (self.settings.steps_per_rollout or 1)
        return rows, replace(order, restart=restart, left_out=left_out)

    def _count(self) -> int:
        settings, per_step = self.settings, self.settings.rows_per_step
        least = per_step * min(2 ** min(self.position.chunk, _ENOUGH_STEPS), _ENOUGH_STEPS)
        while len(self._seen) < settings.shuffle_buffer_size or (self._units < least and self._tokens < _ENOUGH_TOKENS):
            if not self._see():
                return len(self._seen)
        fewest = len(self._seen)
        units = math.ceil(self._units_in(fewest) / per_step) * per_step
        # Less than a step's rows at the end of an epoch join this chunk.
        while self._units < units + per_step:
            if not self._see():
                return len(self._seen)
        if not settings.packing_length:
            return units
        # The longest run of rows that fits in these packs leaves no row over that a resume would have to know of.
        return fewest + bisect_right(range(fewest, len(self._seen)), units, key=self._units_in) - 1

    def _see(self) -> bool:
        for length in islice(self.lengths, 1):
            self._seen.append(length)
            self._tokens += length
            self._units += min(1.0, length / (self.settings.packing_length or length))
            return True
        return False

    def _units_in(self, count: int) -> int:
        packs = self._arrange(count)[1]
        return len(packs) if packs else count

    def _arrange(self, count: int) -> tuple[NDArray[np.int64], Packs | None]:
        rows = np.arange(count)
        if count and (random := self._random(0)) is not None:
            buffers = np.array_split(rows, max(1, count // self.settings.shuffle_buffer_size))
            rows = np.concatenate([random.permutation(buffer) for buffer in buffers])
        limit = self.settings.packing_length
        return rows, pack(np.array(self._seen[:count])[rows], limit, None) if limit and count else None

    def _random(self, purpose: int) -> np.random.RandomState | None:
        settings, position = self.settings, self.position
        if not (settings.dataset_shuffle or settings.train_dataloader_shuffle):
            return None
        epoch = position.epoch if settings.train_dataloader_shuffle else 0
        # RandomState's stream is frozen across NumPy releases, and a resume depends on it.
        return np.random.RandomState([settings.data_seed % 2**32, epoch, position.chunk, 2 + purpose])
