"""A training example as the model sees it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Sequence:
    """Tokens that attend to each other.

    `trained[i]` says that token `i` is a target, predicted from those before it, so `trained[0]` is always false.
    """

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.trained, other.trained)


@dataclass(frozen=True)
class Row:
    """One conversation: a single sequence, or several where the template rewrites earlier turns."""

    sequences: tuple[Sequence, ...]
    source: str
    """Where it came from, as `file:line`."""
