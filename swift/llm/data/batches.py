"""Rows to tensors: a rank's micro-batches for each step, built ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from swift.llm.data.plan import Capacity, RowOrder, deal
from swift.llm.data.rows import Sequence
from swift.llm.data.store import RowStore


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass: sequences end to end in a single line, or padded on the right with one line each."""

    input_ids: torch.Tensor
    lengths: tuple[int, ...]
    predictors: torch.Tensor  # flat positions whose next token is trained
    targets: torch.Tensor
    attention_mask: torch.Tensor | None = None  # padded only
    position_ids: torch.Tensor | None = None  # end to end only
    boundaries: torch.Tensor | None = None  # end to end only: where each sequence starts, and the total
    weight: float = 1.0

    def to(self, device: torch.device) -> "MicroBatch":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors: dict[str, Any] = {name: value for name, value in values.items() if torch.is_tensor(value)}
        return replace(self, **{name: value.to(device, non_blocking=True) for name, value in tensors.items()})


def collate(sequences: list[Sequence], *, padded: bool) -> MicroBatch:
    lengths = tuple(len(sequence.ids) for sequence in sequences)
    width = max(lengths)
    starts = list(accumulate([width] * len(lengths) if padded else lengths, initial=0))
    ids = np.zeros(starts[-1], dtype=np.int64)
    trained = np.zeros(starts[-1], dtype=bool)
    for sequence, start, length in zip(sequences, starts, lengths, strict=False):
        ids[start : start + length] = sequence.ids
        trained[start : start + length] = sequence.trained
    batch = MicroBatch(
        input_ids=torch.from_numpy(ids).view(len(lengths) if padded else 1, -1),
        lengths=lengths,
        predictors=torch.from_numpy(np.flatnonzero(trained) - 1),
        targets=torch.from_numpy(ids[trained]),
    )
    if padded:
        return replace(batch, attention_mask=(torch.arange(width) < torch.tensor(lengths)[:, None]).long())
    positions = torch.cat([torch.arange(length) for length in lengths])
    return replace(batch, position_ids=positions[None], boundaries=torch.tensor(starts, dtype=torch.int32))


def opening(sequence: Sequence, length: int) -> Sequence:
    """The first tokens of a sequence, all trained: real input for fillers and checks."""
    ids = sequence.ids[:length]
    return Sequence(ids, np.arange(len(ids)) > 0)


@dataclass(frozen=True)
class StepBatches:
    """A rank's part of a step, with the totals of all ranks."""

    step: int
    micro_batches: list[MicroBatch]
    tokens: int
    trained_tokens: int


@dataclass(frozen=True)
class BatchLoader:
    store: RowStore
    order: RowOrder
    capacity: Capacity
    rank: int
    ranks: int
    threads: int
    note: Callable[[str], None]

    def load(self, step: int) -> StepBatches:
        rows = self.order.rows_of(step)
        lengths = self.store.tokens[rows].tolist()
        mine = deal(lengths, self.ranks, self.capacity)[self.rank]
        batches = [self._collate(rows[batch]) if batch else self._filler() for batch in mine]
        return StepBatches(step, batches, sum(lengths), int(self.store.trained[rows].sum()))

    def stream(self, steps: Iterable[int]) -> Iterator[StepBatches]:
        if not self.threads:
            yield from map(self.load, steps)
            return
        with ThreadPoolExecutor(self.threads, thread_name_prefix="batches") as pool:
            ahead: deque[Future[StepBatches]] = deque()
            for step in steps:
                ahead.append(pool.submit(self.load, step))
                if len(ahead) > self.threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _collate(self, rows: Iterable[int]) -> MicroBatch:
        sequences: list[Sequence] = []
        for row in map(int, rows):
            sequences += self._read(row)
        return collate(sequences, padded=self.capacity.padded)

    def _read(self, row: int) -> tuple[Sequence, ...]:
        self.note(f"reading {self.store.source(row)}")
        sequences = self.store[row].sequences
        self.note("")
        return sequences

    def _filler(self) -> MicroBatch:
        return replace(collate([opening(self._read(0)[0], 4)], padded=self.capacity.padded), weight=0.0)
