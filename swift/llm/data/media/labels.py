"""Adjusts the labels of a sequence that has image or video placeholders."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.rows import Sequence

# Tokens this near a placeholder may merge with what it grows into, or belong to it.
_BESIDE_MEDIA = 2


def mask_media(trained: NDArray[np.bool_], places: tuple[int, ...]) -> None:
    """Takes the loss off each placeholder and its markers, for when prompts are trained too."""
    for place in places:
        trained[max(0, place - _BESIDE_MEDIA) : place + _BESIDE_MEDIA + 1] = False


def align(sequence: Sequence, expanded: NDArray[np.int32]) -> NDArray[np.float32]:
    """Carries the loss weights over to the tokens with expanded placeholders, by finding the text between them."""
    assert sequence.attachment is not None
    weights, haystack, cursor = np.zeros(len(expanded), np.float32), expanded.astype("<i4").tobytes(), 0
    for before, after in pairwise((-1, *sequence.attachment.places, len(sequence.ids))):
        targets = np.flatnonzero(sequence.trained[before + 1 : after]) + before + 1
        start, stop = min([before + 1 + _BESIDE_MEDIA, *targets[:1]]), max([after - _BESIDE_MEDIA, *targets[-1:] + 1])
        needle = sequence.ids[start : max(start, stop)].astype("<i4").tobytes()
        found = haystack.find(needle, 4 * cursor)
        while found > 0 and found % 4:
            found = haystack.find(needle, found + 1)
        if found < 0:
            raise BadRowError("the model's processor rewrites the text between media, so its answers cannot be found.")
        cursor = (found + len(needle)) // 4
        weights[targets - start + found // 4] = sequence.loss_weights[targets]
    return weights
