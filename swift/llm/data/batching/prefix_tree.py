"""Finds the tokens with which sequences open alike."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from swift.llm.data.rows import Expanded, Sequence

SHORTEST_PREFIX = 16
"""Sharing fewer tokens saves less than gathering their keys costs."""
_BEFORE_MEDIA = 2  # Tokens this near a placeholder may merge with what it grows into.


@dataclass(frozen=True)
class PrefixTree:
    """Sequences in sorted order, in which each has its longest common prefix with an earlier one right before it."""

    order: list[int]
    shared: list[int]
    """For each place in `order`, how many first tokens that sequence takes from the one before it."""

    @classmethod
    def of(cls, sequences: list[Sequence]) -> Self:
        media_numbers: dict[Hashable, int] = {}
        tokens = [_comparable(sequence, media_numbers) for sequence in sequences]
        order = sorted(range(len(tokens)), key=lambda index: tokens[index].tobytes())
        return cls(order, [0, *(_shared_length(tokens[first], tokens[second]) for first, second in pairwise(order))])


def media_start(sequence: Sequence) -> int:
    """A sequence that shares more tokens than this shares all its media, and any other shares none of them."""
    attached = _unexpanded(sequence).attachment
    return max(0, attached.places[0] - _BEFORE_MEDIA - attached.cut[0]) if attached else len(sequence)


def _unexpanded(sequence: Sequence) -> Sequence:
    return sequence.original if isinstance(sequence, Expanded) and sequence.original else sequence


def _comparable(sequence: Sequence, media_numbers: dict[Hashable, int]) -> NDArray[np.int32]:
    """The tokens at their full length, with a number before the media that stands for all up to the last of them.

    A processor's outputs cannot be split by image, so sequences never branch between their first and last media.
    """
    original = _unexpanded(sequence)
    if (attached := original.attachment) is None:
        return sequence.ids.astype(np.int32, copy=False)
    end, ids = attached.places[-1] + 1, sequence.ids
    if sequence is original:
        ids = np.insert(ids, end, np.zeros(max(0, attached.extra_tokens), ids.dtype))
        ids = ids[attached.cut[0] :][: len(sequence)]
    identity = attached.media, original.ids[:end].tobytes(), attached.cut[0]
    ids = ids.astype(np.int32)
    ids[media_start(sequence)] = -1 - media_numbers.setdefault(identity, len(media_numbers))
    return ids


def _shared_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    common = int(differs.argmax()) if differs.any() else length
    return common if common >= SHORTEST_PREFIX else 0
