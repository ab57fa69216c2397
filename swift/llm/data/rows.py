"""A training example as the model sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from swift.llm.data.media_references import Media


@dataclass(frozen=True)
class Attachment:
    """The media of a sequence whose tokens hold one placeholder for each."""

    text: str
    media: tuple[Media, ...]
    places: tuple[int, ...]  # These are the placeholders' positions among the tokens.
    extra_tokens: int
    cut: tuple[int, int] = (0, 0)  # This many tokens come off each end, once the placeholders have grown.
    tail: int = 0  # `text` leaves out this many tokens at the end, since they would merge with it.
    replaced: int = 0  # This many tokens at the end of `text` give way to the tail.


@dataclass(frozen=True, eq=False)
class Sequence:
    """Tokens that attend to each other.

    `trained[i]` says that token `i` is a target, predicted from those before it, so `trained[0]` is always false.
    """

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    attachment: Attachment | None = None
    weights: NDArray[np.float32] | None = None
    """The weight of each token's loss, and 1 for an untrained token. It is None wherever all would be 1."""

    def __post_init__(self) -> None:
        if self.weights is not None:
            weights = np.where(self.trained, self.weights, np.float32(1))
            object.__setattr__(self, "weights", weights if (weights != 1).any() else None)

    @classmethod
    def weighted(cls, ids: NDArray[np.int32], weights: NDArray[np.float32], **others: Any) -> Self:
        """The tokens with a weight of 0 are not trained."""
        return cls(ids, weights > 0, weights=weights, **others)

    @property
    def loss_weights(self) -> NDArray[np.float32]:
        """The weight of each token's loss, and 0 for an untrained token."""
        return self.trained.astype(np.float32) if self.weights is None else self.trained * self.weights

    def __len__(self) -> int:
        """The number of tokens that the model will see."""
        attached = self.attachment
        return len(self.ids) + (attached.extra_tokens - sum(attached.cut) if attached else 0)

    def completed(self, ids: NDArray[np.int32]) -> "Sequence":
        """This prompt, followed by trained tokens."""
        attached = self.attachment and replace(self.attachment, tail=self.attachment.tail + len(ids))
        whole = np.concatenate([self.ids, ids])
        return Sequence(whole, np.arange(len(whole)) >= len(self.ids), attached)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        same_tokens = np.array_equal(self.ids, other.ids) and np.array_equal(self.loss_weights, other.loss_weights)
        return same_tokens and self.attachment == other.attachment


@dataclass(frozen=True, eq=False)
class Expanded(Sequence):
    """A sequence whose placeholders have grown, with the processor's outputs by the model's names for them."""

    per_token: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    per_media: Mapping[str, Any] = field(default_factory=dict)
    original: Sequence | None = None


@dataclass(frozen=True)
class Row:
    """One training example. A conversation is one sequence, or several where the template rewrites earlier turns."""

    sequences: tuple[Sequence, ...]
    source: str  # This is where it came from, as `file:line`.
    roles: tuple[int, ...] = ()
    """For each sequence, which of the row's conversations it belongs to, such as 0 for chosen and 1 for rejected."""
    targets: tuple[float, ...] = ()  # The task keeps these numbers with the row, such as a label.
    columns: str = ""  # The task keeps these values with the row, as a JSON object.

    def __post_init__(self) -> None:
        object.__setattr__(self, "roles", self.roles or (0,) * len(self.sequences))

    def trained_by_role(self, roles: int) -> NDArray[np.int64]:
        counts = [np.count_nonzero(sequence.trained) for sequence in self.sequences]
        return np.bincount(self.roles, counts, minlength=roles).astype(np.int64)

    def side(self, role: int) -> "Row":
        """The sequences of one role, as a row of their own."""
        return Row(tuple(one for one, own in zip(self.sequences, self.roles, strict=True) if own == role), self.source)


@dataclass(frozen=True)
class StepTotals:
    """Counts over a whole step, on all ranks."""

    rows: int
    tokens: int
    trained_by_role: tuple[int, ...]
    target_sums: tuple[float, ...] = ()

    @property
    def trained_tokens(self) -> int:
        return sum(self.trained_by_role)
