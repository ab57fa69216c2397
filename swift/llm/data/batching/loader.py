"""Rows to tensors: a rank's micro-batches for each step, built ahead of their use."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch

from swift.config.errors import first_line
from swift.llm.data.bad_rows import located
from swift.llm.data.batching.step_plan import Capacity, RowOrder, Work, deal
from swift.llm.data.media_references import MediaKind
from swift.llm.data.rows import Expanded, Sequence
from swift.llm.data.store.row_store import RowStore

logger = logging.getLogger(__name__)

T = TypeVar("T")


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
    media: Mapping[str, torch.Tensor] = field(default_factory=dict)  # the processor's outputs
    weight: float = 1.0

    def to(self, device: torch.device) -> "MicroBatch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "MicroBatch":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors: dict[str, Any] = {name: change(value) for name, value in values.items() if torch.is_tensor(value)}
        return replace(self, media={name: change(value) for name, value in self.media.items()}, **tensors)


def collate(sequences: list[Sequence], *, padded: bool) -> MicroBatch:
    lengths = tuple(len(sequence.ids) for sequence in sequences)
    width = max(lengths)
    starts = list(accumulate([width] * len(lengths) if padded else lengths, initial=0))
    ids = np.zeros(starts[-1], dtype=np.int64)
    trained = np.zeros(starts[-1], dtype=bool)
    for sequence, start, length in zip(sequences, starts, lengths, strict=False):
        ids[start : start + length] = sequence.ids
        trained[start : start + length] = sequence.trained
    input_ids = torch.from_numpy(ids).view(len(lengths) if padded else 1, -1)
    batch = MicroBatch(
        input_ids=input_ids,
        lengths=lengths,
        predictors=torch.from_numpy(np.flatnonzero(trained) - 1),
        targets=torch.from_numpy(ids[trained]),
        media=_join_media(sequences, starts, input_ids),
    )
    if padded:
        return replace(batch, attention_mask=(torch.arange(width) < torch.tensor(lengths)[:, None]).long())
    positions = torch.cat([torch.arange(length) for length in lengths])
    return replace(batch, position_ids=positions[None], boundaries=torch.tensor(starts, dtype=torch.int32))


def _join_media(sequences: list[Sequence], starts: list[int], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    joined: dict[str, torch.Tensor] = {}
    parts: dict[str, list[torch.Tensor]] = {}
    for sequence, start in zip(sequences, starts, strict=False):
        if isinstance(sequence, Expanded):
            for name, values in sequence.per_token.items():
                line = joined.setdefault(name, torch.zeros_like(input_ids)).view(-1)
                line[start : start + len(values)] = torch.from_numpy(values)
            for name, tensor in sequence.per_media.items():
                parts.setdefault(name, []).append(tensor)
    return joined | {name: _stack(tensors) for name, tensors in parts.items()}


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Along the first axis, padding the others with zeros, as processors do for unequal numbers of tiles."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    stacked, start = tensors[0].new_zeros(sum(map(len, tensors)), *shape), 0
    for tensor in tensors:
        stacked[(slice(start, start + len(tensor)), *map(slice, tensor.shape[1:]))] = tensor
        start += len(tensor)
    return stacked


def opening(sequence: Sequence, length: int) -> Sequence:
    """The first tokens of a sequence's text, all trained: real input for fillers and checks."""
    ids = np.delete(sequence.ids, list(sequence.attachment.places if sequence.attachment else ()))[:length]
    return Sequence(ids, np.arange(len(ids)) > 0)


def unchanged(value: T) -> T:
    return value


def untrained(sequence: Sequence) -> Sequence:
    return replace(sequence, trained=np.zeros_like(sequence.trained))


@dataclass(frozen=True)
class StepBatches:
    """A rank's part of a step, with the totals of all ranks."""

    step: int
    micro_batches: list[MicroBatch]
    tokens: int
    trained_tokens: int
    operations: float = 0.0


@dataclass(frozen=True)
class BatchLoader:
    store: RowStore
    order: RowOrder
    capacity: Capacity
    rank: int
    ranks: int
    threads: int
    note: Callable[[str], None]
    expand: Callable[[Sequence], Sequence] = unchanged
    locate: Callable[[MicroBatch], MicroBatch] = unchanged
    stand_ins: Mapping[MediaKind, Sequence] = field(default_factory=dict)
    """Added, untrained, to each micro-batch that lacks their kind of media, so that all ranks run the same towers."""
    work: Work = field(default_factory=Work)
    pin: bool = False
    _pin_failures: list[str] = field(default_factory=list, repr=False, compare=False)

    def load(self, step: int) -> StepBatches:
        rows = self.order.rows_of(step)
        lengths = self.store.tokens[rows].tolist()
        costs = self.work.of(self.store.tokens[rows], self.store.trained[rows])
        mine = deal(lengths, self.ranks, self.capacity, costs.tolist())[self.rank]
        batches = [self._collate(rows[batch].tolist()) for batch in mine]
        return StepBatches(step, batches, sum(lengths), int(self.store.trained[rows].sum()), float(costs.sum()))

    def worst(self) -> MicroBatch:
        """The fullest micro-batch that a step could hold, with the longest row in it."""
        most = len(self.store) if self.order.packs else self.order.rows_per_step
        rows: list[int] = []
        lengths: list[int] = []
        longest_first = np.argsort(-self.store.tokens, kind="stable")
        # The longest few, and then an even sample, whose shorter rows fill what is left.
        for row in dict.fromkeys(
            [*longest_first[:256].tolist(), *longest_first[:: len(self.store) // 256 + 1].tolist()]
        ):
            if not rows or (len(rows) < most and self.capacity.admits([*lengths, int(self.store.tokens[row])])):
                rows.append(row)
                lengths.append(int(self.store.tokens[row]))
        return self._collate(rows)

    def assemble(self, sequences: list[Sequence], kinds: Set[MediaKind] = frozenset()) -> MicroBatch:
        """`kinds` are the media that the sequences have."""
        sequences = sequences + [untrained(dummy) for kind, dummy in self.stand_ins.items() if kind not in kinds]
        batch = self.locate(collate(sequences, padded=self.capacity.padded))
        if self.pin and not self._pin_failures:
            try:
                return batch.map(torch.Tensor.pin_memory)
            except RuntimeError as error:  # Pinning changes no collective, so each rank may give it up by itself.
                self._pin_failures.append(first_line(error).rstrip("."))
                logger.warning("Batches are not pinned, which is slower: %s.", self._pin_failures[0])
        return batch

    def stream(self, steps: Iterable[int]) -> Iterator[StepBatches]:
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

    def _collate(self, rows: list[int]) -> MicroBatch:
        """Without rows, a filler."""
        sequences: list[Sequence] = []
        kinds: set[MediaKind] = set()
        for row in rows or [0]:
            self.note(f"reading {self.store.source(row)}")
            stored = self.store[row].sequences if rows else [opening(self.store[row].sequences[0], 4)]
            kinds.update(item.kind for one in stored if one.attachment for item in one.attachment.media)
            with located(self.store.source(row)):
                sequences += map(self.expand, stored)
        self.note("")
        return replace(self.assemble(sequences, kinds), weight=float(bool(rows)))
