"""The tensors of one forward pass, and how sequences are collated into them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import accumulate
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from swift.llm.data.batching.prefix_tree import PrefixTree, media_start
from swift.llm.data.rows import Expanded, Row, Sequence, StepTotals

T = TypeVar("T")


@dataclass(frozen=True)
class StepTexts:
    """All the sequences of a step, on all ranks, in the order of its rows."""

    rows: torch.Tensor  # These are their rows' places in the step.
    roles: torch.Tensor
    identities: torch.Tensor  # Sequences with the same tokens and media have the same number, counted from 0.
    targets: torch.Tensor  # This has a line for each row.

    @classmethod
    def of(cls, rows: list[Row]) -> Self:
        numbers: dict[object, int] = {}
        keys = ((one.ids.tobytes(), one.attachment and one.attachment.media) for row in rows for one in row.sequences)
        return cls(
            torch.tensor([number for number, row in enumerate(rows) for _ in row.roles]),
            torch.tensor([role for row in rows for role in row.roles]),
            torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys]),
            torch.tensor([row.targets for row in rows]),
        )


@dataclass(frozen=True)
class BatchRows:
    """The rows of a micro-batch, as a task's loss sees them."""

    indices: tuple[int, ...]
    """Their places in the row store."""
    targets: torch.Tensor
    """Each row's `Example.targets`, with shape (rows, targets)."""
    owners: torch.Tensor
    """For each trained token, its row x the number of roles + its role."""
    step: StepTotals
    reference: torch.Tensor = field(default_factory=torch.Tensor)
    from_step: torch.Tensor = field(default_factory=torch.Tensor)
    """Only a `ReferenceTask` gets these two. Each has a line for each row."""
    per_token: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Values of each trained token that the task's `StepSource` adds."""
    texts: StepTexts | None = None  # These are the micro-batch's own, for a task that gets the step's.

    @classmethod
    def of(cls, rows: list[Row], indices: tuple[int, ...], step: StepTotals) -> Self:
        roles = len(step.trained_by_role)
        owners = [number * roles + role for number, row in enumerate(rows) for role in row.roles]
        counts = [np.count_nonzero(sequence.trained) for row in rows for sequence in row.sequences]
        return cls(indices, torch.tensor([row.targets for row in rows]), torch.tensor(np.repeat(owners, counts)), step)

    def sum(self, per_token: torch.Tensor) -> torch.Tensor:
        """Sums a value of each trained token, to shape (rows, roles)."""
        totals = per_token.new_zeros(len(self.indices), len(self.step.trained_by_role), dtype=torch.float64)
        # A GPU adds in any order, which float64 hides.
        return totals.flatten().index_add(0, self.owners, per_token.double()).view_as(totals).float()

    @property
    def trained(self) -> torch.Tensor:
        """The number of trained tokens, with shape (rows, roles)."""
        return self.sum(torch.ones_like(self.owners))

    @property
    def token_numbers(self) -> torch.Tensor:
        """For each trained token, how many come before it in its row and role."""
        return torch.arange(len(self.owners), device=self.owners.device) - torch.searchsorted(self.owners, self.owners)


@dataclass(frozen=True)
class KeyPaths:
    """The tokens that each segment of a micro-batch attends to: its shared prefix, and then its own."""

    positions: torch.Tensor
    """Their flat positions, one path after the other."""
    lengths: tuple[int, ...]
    boundaries: torch.Tensor


@dataclass(frozen=True)
class MicroBatch:
    """Padding-free sequences lie in one line of `input_ids`. Padded ones have a line each, padded on the right.

    With shared prefixes, the line holds only each sequence's segment: its tokens after those that it shares.
    `lengths` and `boundaries` then describe the segments, and several predictors may name the same position.
    """

    input_ids: torch.Tensor
    lengths: tuple[int, ...]
    predictors: torch.Tensor
    """The flat positions whose next token is trained."""
    targets: torch.Tensor
    target_positions: torch.Tensor
    """The flat positions of the trained tokens themselves, where a reward model reads its scores."""
    attention_mask: torch.Tensor | None = None
    """Only a padded batch has one. Only a padding-free batch has the next two."""
    position_ids: torch.Tensor | None = None
    boundaries: torch.Tensor | None = None
    """Where each sequence starts, and then the total length."""
    media: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The processor's outputs, by the model's names for them."""
    rows: BatchRows | None = None
    """None for a filler, which only keeps this rank in step with the others, and for a start-up check."""
    paths: KeyPaths | None = None
    """Only a batch with shared prefixes has them."""
    target_weights: torch.Tensor | None = None
    """The weight of each target's loss, unless all are 1."""

    criterion: Callable[[torch.Tensor], torch.Tensor] | None = None
    """It turns the pooled outputs into a loss, in place of the task's own."""

    @property
    def weight(self) -> float:
        return float(self.rows is not None)

    def to(self, device: torch.device) -> Self:
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=True))


@dataclass(frozen=True)
class StepBatches:
    """A rank's part of a step, with the totals and FLOPs of all ranks."""

    step: int
    micro_batches: list[MicroBatch]
    rows: NDArray[np.int64]
    """The places in the row store of all the step's rows."""
    totals: StepTotals
    flops: float = 0.0
    shared_tokens: int = 0
    """How many of the rows' tokens are not computed, since they are shared."""
    texts: StepTexts | None = None  # Only a task whose loss sees the whole step has these.
    own_flops: float = 0.0  # This is the part of `flops` that this rank's rows take.

    def places_of(self, rows: BatchRows) -> list[int]:
        """Where a micro-batch's rows stand among those of the step."""
        order = np.argsort(self.rows)
        return list(order[np.searchsorted(self.rows, rows.indices, sorter=order)].tolist())


def map_tensors(value: T, change: Callable[[torch.Tensor], torch.Tensor]) -> T:
    result: Any = value
    if torch.is_tensor(result):
        result = change(result)
    elif isinstance(result, Mapping):
        result = {name: map_tensors(item, change) for name, item in result.items()}
    elif is_dataclass(result) and not isinstance(result, type):
        result = replace(result, **{one.name: map_tensors(getattr(result, one.name), change) for one in fields(result)})
    return cast(T, result)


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
        target_positions=torch.from_numpy(np.flatnonzero(trained)),
        media=_join_media(sequences, starts, input_ids),
        target_weights=_target_weights(sequences),
    )
    if padded:
        return replace(batch, attention_mask=(torch.arange(width) < torch.tensor(lengths)[:, None]).long())
    positions = torch.cat([torch.arange(length) for length in lengths])
    return replace(batch, position_ids=positions[None], boundaries=_boundaries(lengths))


def share_prefixes(batch: MicroBatch, sequences: list[Sequence]) -> MicroBatch:
    """Takes the repeated prefixes out of the padding-free batch of `sequences`. The targets keep their order."""
    tree = PrefixTree.of(sequences)
    if not any(tree.shared):
        return batch
    starts = list(accumulate(batch.lengths, initial=0))
    moved_to = np.empty(starts[-1], np.int64)
    segments, paths, with_own_media = [], [], []
    path, total = moved_to[:0], 0
    for index, shared in zip(tree.order, tree.shared, strict=True):
        segment = np.arange(starts[index] + shared, starts[index + 1])
        path = np.concatenate([path[:shared], np.arange(total, total + len(segment))])
        moved_to[starts[index] : starts[index + 1]] = path
        total += len(segment)
        if len(segment):  # A sequence that repeats another adds nothing.
            segments.append(segment)
            paths.append(path)
        if shared <= media_start(sequences[index]):
            with_own_media.append(sequences[index])
    kept, new_place = torch.from_numpy(np.concatenate(segments)), torch.from_numpy(moved_to)
    lengths, path_lengths = tuple(map(len, segments)), tuple(map(len, paths))
    per_media = _stack_media(with_own_media)
    assert batch.position_ids is not None
    return replace(
        batch,
        input_ids=batch.input_ids[:, kept],
        lengths=lengths,
        predictors=new_place[batch.predictors],
        target_positions=new_place[batch.target_positions],
        position_ids=batch.position_ids[..., kept],
        boundaries=_boundaries(lengths),
        media={name: line[:, kept] for name, line in batch.media.items() if name not in per_media} | per_media,
        paths=KeyPaths(torch.from_numpy(np.concatenate(paths)), path_lengths, _boundaries(path_lengths)),
    )


def _target_weights(sequences: list[Sequence]) -> torch.Tensor | None:
    if all(sequence.weights is None for sequence in sequences):
        return None
    return torch.from_numpy(np.concatenate([sequence.loss_weights[sequence.trained] for sequence in sequences]))


def _boundaries(lengths: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)


def _join_media(sequences: list[Sequence], starts: list[int], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    joined: dict[str, torch.Tensor] = {}
    for sequence, start in zip(sequences, starts, strict=False):
        if isinstance(sequence, Expanded):
            for name, values in sequence.per_token.items():
                line = joined.setdefault(name, torch.zeros_like(input_ids)).view(-1)
                line[start : start + len(values)] = torch.from_numpy(values)
    return joined | _stack_media(sequences)


def _stack_media(sequences: list[Sequence]) -> dict[str, torch.Tensor]:
    parts: dict[str, list[torch.Tensor]] = {}
    for sequence in sequences:
        if isinstance(sequence, Expanded):
            for name, tensor in sequence.per_media.items():
                parts.setdefault(name, []).append(tensor)
    return {name: _stack(tensors) for name, tensors in parts.items()}


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Joins along the first axis and pads the others with zeros, as processors do for unequal numbers of tiles."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    stacked, start = tensors[0].new_zeros(sum(map(len, tensors)), *shape), 0
    for tensor in tensors:
        stacked[(slice(start, start + len(tensor)), *map(slice, tensor.shape[1:]))] = tensor
        start += len(tensor)
    return stacked


def first_tokens(sequence: Sequence, length: int) -> Sequence:
    """The first tokens of a sequence's text, all trained, as real input for fillers and checks."""
    ids = np.delete(sequence.ids, list(sequence.attachment.places if sequence.attachment else ()))[:length]
    return Sequence(ids, np.arange(len(ids)) > 0)
