"""Builds a rank's micro-batches for each step from stored rows, ahead of their use."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from swift.config.errors import first_line
from swift.llm.data.bad_rows import located
from swift.llm.data.batching.micro_batch import (
    BatchRows,
    MicroBatch,
    StepBatches,
    StepTexts,
    collate,
    first_tokens,
    map_tensors,
    share_prefixes,
)
from swift.llm.data.batching.shared_plan import SharedRows
from swift.llm.data.batching.step_plan import Capacity, RowFlops, RowOrder, assign_rows
from swift.llm.data.media_references import Media, MediaKind
from swift.llm.data.rows import Row, Sequence, StepTotals
from swift.llm.data.store.row_store import RowList, RowStore

logger = logging.getLogger(__name__)
T = TypeVar("T")

_ROWS_TO_MEASURE = 4096  # Reading more of the longest rows would delay the start.


class StepSource(Protocol):
    """Where the training loop gets its steps. All ranks ask for the same steps, and get equally many micro-batches."""

    def batches(self, steps: range) -> Iterator[StepBatches]: ...


def unchanged(value: T, *_: object) -> T:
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
    expand: Callable[..., Sequence] = unchanged
    """Takes the arguments of `MediaProcessor.expand`."""
    add_positions: Callable[[MicroBatch], MicroBatch] = unchanged
    dummy_media: Mapping[MediaKind, Sequence] = field(default_factory=dict)
    """Added, untrained, to each micro-batch that lacks their kind of media, so that all ranks run the same towers."""
    flops: RowFlops = field(default_factory=RowFlops)
    pin: bool = False
    draw: Callable[[Row, np.random.Generator], Row] | None = None
    """Chooses anew at each step which of a row's sequences are trained."""
    lists_texts: bool = False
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
        if self.draw:
            seeds = ([self.order.seed, step, row] for row in rows.tolist())
            drawn = list(map(self.draw, self._read(rows), map(np.random.default_rng, seeds)))
            return replace(self, store=RowList(drawn, self.store)).of_rows(step, np.arange(len(rows)))
        batches = self.of_rows(step, rows)
        return replace(batches, texts=StepTexts.of(self._read(rows))) if self.lists_texts else batches

    def of_rows(self, step: int, rows: NDArray[np.int64]) -> StepBatches:
        totals, costs = self.store.totals(rows), self.flops.of(self.store.tokens[rows], self.store.trained[rows])
        if self.capacity.key_cost is not None and (shared := self._shared(rows)).pays(self.capacity):
            return self._load_shared(step, rows, shared)
        mine = assign_rows(self.store.tokens[rows].tolist(), self.data_size, self.capacity, costs.tolist())
        batches = [self._collate(rows[batch].tolist(), totals) for batch in mine[self.data_rank]]
        own = sum(float(costs[batch].sum()) for batch in mine[self.data_rank])
        return StepBatches(step, batches, rows, totals, float(costs.sum()), own_flops=own)

    def _load_shared(self, step: int, rows: NDArray[np.int64], shared: SharedRows) -> StepBatches:
        totals, by_rank = self.store.totals(rows), shared.assign(self.data_size, self.capacity)
        batches = [
            self._collate(rows[sorted(group.rows)].tolist(), totals, group.shares(self.capacity))
            for group in by_rank[self.data_rank]
        ]
        saved = sum(group.saved_tokens for own in by_rank for group in own if group.shares(self.capacity))
        flops = [
            sum(group.flops - (group.saved_flops if group.shares(self.capacity) else 0) for group in own)
            for own in by_rank
        ]
        return StepBatches(step, batches, rows, totals, sum(flops), saved, own_flops=flops[self.data_rank])

    def _shared(self, rows: Iterable[int]) -> SharedRows:
        return SharedRows(self._read(rows), self.flops)

    def _read(self, indices: Iterable[int]) -> list[Row]:
        rows = []
        for index in indices:
            self.note(f"reading {self.store.source(index)}")
            rows.append(self.store[index])
        self.note("")
        return rows

    def largest_row(self) -> tuple[int, int]:
        """The row that needs the most memory by itself, and at least that need, as a number of tokens."""
        tokens = self.store.tokens
        if self.capacity.key_cost is None:
            return int(tokens.argmax()), int(tokens.max())
        largest, most = 0, 0
        for number, row in enumerate(np.argsort(-tokens, kind="stable")[: _ROWS_TO_MEASURE + 1].tolist()):
            if tokens[row] <= most:
                break
            if number == _ROWS_TO_MEASURE:  # No later row needs more than this one would without sharing.
                return largest, int(tokens[row])
            if (size := math.ceil(self._shared([row]).group([0]).size(self.capacity))) > most:
                largest, most = row, size
        return largest, most

    def worst(self) -> list[MicroBatch]:
        """The fullest micro-batches that a step could hold, without and with shared prefixes."""
        most = len(self.store) if self.order.packs else self.order.rows_per_step
        tokens, (largest, size) = self.store.tokens, self.largest_row()
        longest_first = np.argsort(-tokens, kind="stable")
        plain: list[int] = []
        # Any longer row runs only with its prefixes shared.
        for row in _sample(longest_first[tokens[longest_first] <= max(size, self.capacity.tokens)]):
            if not plain or (len(plain) < most and self.capacity.admits(tokens[[*plain, row]].tolist())):
                plain.append(row)
        worst = [(plain, False)] if plain else []
        if self.capacity.key_cost is not None:
            candidates = list(dict.fromkeys([largest, *_sample(longest_first)]))
            shared = self._shared(candidates)
            group = shared.group([0])
            for number in range(1, len(candidates)):
                if len(group.rows) < most and (joined := shared.group([number], group)).fits(self.capacity):
                    group = joined
            if group.shares(self.capacity):
                worst.append(([candidates[number] for number in group.rows], True))
        return [
            replace(self._collate(rows, self.store.totals(np.array(rows)), shares), rows=None) for rows, shares in worst
        ]

    def assemble(
        self,
        sequences: list[Sequence],
        kinds: Set[MediaKind] = frozenset(),
        rows: BatchRows | None = None,
        shares: bool = False,
    ) -> MicroBatch:
        """`kinds` are the media that the sequences have."""
        lacking = (dummy for kind, dummy in self.dummy_media.items() if kind not in kinds)
        sequences = sequences + [replace(dummy, trained=np.zeros_like(dummy.trained)) for dummy in lacking]
        batch = self.add_positions(replace(collate(sequences, padded=self.capacity.padded), rows=rows))
        if shares:
            batch = share_prefixes(batch, sequences)
        if self.pin and not self._pin_failures:
            try:
                return map_tensors(batch, torch.Tensor.pin_memory)
            except RuntimeError as error:  # Pinning changes no collective, so each rank may give it up by itself.
                self._pin_failures.append(first_line(error).rstrip("."))
                logger.warning("Batches are not pinned, which is slower: %s.", self._pin_failures[0])
        return batch

    def _collate(self, indices: list[int], totals: StepTotals, shares: bool = False) -> MicroBatch:
        if not indices:
            return self.assemble([first_tokens(self._read([0])[0].sequences[0], 4)])
        stored = self._read(indices)
        uses = Counter(one.attachment.media for row in stored for one in row.sequences if one.attachment)
        decoded: dict[tuple[Media, ...], Any] = {}

        def expand(sequence: Sequence) -> Sequence:
            is_repeated = sequence.attachment and uses[sequence.attachment.media] > 1
            return self.expand(sequence, decoded if is_repeated else None)

        rows: list[Row] = []
        for row in stored:
            self.note(f"reading {row.source}")
            with located(row.source):
                rows.append(replace(row, sequences=tuple(map(expand, row.sequences))))
        self.note("")
        sequences = [sequence for row in rows for sequence in row.sequences]
        kinds = {item.kind for media in uses for item in media}
        own = BatchRows.of(rows, tuple(indices), totals)
        return self.assemble(
            sequences, kinds, replace(own, texts=StepTexts.of(stored)) if self.lists_texts else own, shares
        )


def _sample(longest_first: NDArray[np.int64]) -> list[int]:
    """The longest few rows, and then an even sample, whose shorter rows fill what is left of a micro-batch."""
    even = longest_first[:: len(longest_first) // 256 + 1]
    return list(dict.fromkeys([*longest_first[:256].tolist(), *even.tolist()]))
