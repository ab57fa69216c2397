"""Builds a rank's micro-batches for each step from stored rows, ahead of their use."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import torch

from swift.config.errors import first_line
from swift.llm.data.bad_rows import located
from swift.llm.data.batching.micro_batch import BatchRows, MicroBatch, StepBatches, collate, first_tokens, map_tensors
from swift.llm.data.batching.step_plan import Capacity, RowFlops, RowOrder, assign_rows
from swift.llm.data.media_references import MediaKind
from swift.llm.data.rows import Row, Sequence, StepTotals
from swift.llm.data.store.row_store import RowStore

logger = logging.getLogger(__name__)
T = TypeVar("T")


class StepSource(Protocol):
    """Where the training loop gets its steps. All ranks ask for the same steps, and get equally many micro-batches."""

    def batches(self, steps: range) -> Iterator[StepBatches]: ...


def unchanged(value: T) -> T:
    return value


@dataclass(frozen=True)
class BatchLoader:
    """The `StepSource` of rows that were tokenized before training. `note` is told which row is being read."""

    store: RowStore
    order: RowOrder
    capacity: Capacity
    data_rank: int
    data_size: int
    threads: int
    note: Callable[[str], None]
    expand: Callable[[Sequence], Sequence] = unchanged
    add_positions: Callable[[MicroBatch], MicroBatch] = unchanged
    dummy_media: Mapping[MediaKind, Sequence] = field(default_factory=dict)
    """Added, untrained, to each micro-batch that lacks their kind of media, so that all ranks run the same towers."""
    flops: RowFlops = field(default_factory=RowFlops)
    pin: bool = False
    _pin_failures: list[str] = field(default_factory=list, repr=False, compare=False)

    def batches(self, steps: Iterable[int]) -> Generator[StepBatches, None, None]:
        if not self.threads:
            yield from map(self.load, steps)
            return
        # A new thread's GPU is the first one, where pinning would make a context.
        choose_gpu = partial(torch.cuda.set_device, torch.cuda.current_device()) if self.pin else None
        with ThreadPoolExecutor(self.threads, "batches", choose_gpu) as pool:
            ahead: deque[Future[StepBatches]] = deque()
            for step in steps:
                ahead.append(pool.submit(self.load, step))
                if len(ahead) > self.threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def load(self, step: int) -> StepBatches:
        rows = self.order.rows_of(step)
        totals, costs = self.store.totals(rows), self.flops.of(self.store.tokens[rows], self.store.trained[rows])
        mine = assign_rows(self.store.tokens[rows].tolist(), self.data_size, self.capacity, costs.tolist())
        batches = [self._collate(rows[batch].tolist(), totals) for batch in mine[self.data_rank]]
        return StepBatches(step, batches, rows, totals, float(costs.sum()))

    def worst(self) -> MicroBatch:
        """The fullest micro-batch that a step could hold, with the longest row in it."""
        most = len(self.store) if self.order.packs else self.order.rows_per_step
        rows: list[int] = []
        lengths: list[int] = []
        longest_first = np.argsort(-self.store.tokens, kind="stable")
        # The longest few come first, and then an even sample, whose shorter rows fill what is left.
        for row in dict.fromkeys(
            [*longest_first[:256].tolist(), *longest_first[:: len(self.store) // 256 + 1].tolist()]
        ):
            if not rows or (len(rows) < most and self.capacity.admits([*lengths, int(self.store.tokens[row])])):
                rows.append(row)
                lengths.append(int(self.store.tokens[row]))
        return replace(self._collate(rows, self.store.totals(np.array(rows))), rows=None)

    def assemble(
        self, sequences: list[Sequence], kinds: Set[MediaKind] = frozenset(), rows: BatchRows | None = None
    ) -> MicroBatch:
        """`kinds` are the media that the sequences have."""
        lacking = (dummy for kind, dummy in self.dummy_media.items() if kind not in kinds)
        sequences = sequences + [replace(dummy, trained=np.zeros_like(dummy.trained)) for dummy in lacking]
        batch = self.add_positions(replace(collate(sequences, padded=self.capacity.padded), rows=rows))
        if self.pin and not self._pin_failures:
            try:
                return map_tensors(batch, torch.Tensor.pin_memory)
            except RuntimeError as error:  # Pinning changes no collective, so each rank may give it up by itself.
                self._pin_failures.append(first_line(error).rstrip("."))
                logger.warning("Batches are not pinned, which is slower: %s.", self._pin_failures[0])
        return batch

    def _collate(self, indices: list[int], totals: StepTotals) -> MicroBatch:
        if not indices:
            return self.assemble([first_tokens(self.store[0].sequences[0], 4)])
        rows: list[Row] = []
        kinds: set[MediaKind] = set()
        for index in indices:
            self.note(f"reading {self.store.source(index)}")
            row = self.store[index]
            kinds.update(item.kind for one in row.sequences if one.attachment for item in one.attachment.media)
            with located(row.source):
                rows.append(replace(row, sequences=tuple(map(self.expand, row.sequences))))
        self.note("")
        sequences = [sequence for row in rows for sequence in row.sequences]
        return self.assemble(sequences, kinds, BatchRows.of(rows, tuple(indices), totals))
