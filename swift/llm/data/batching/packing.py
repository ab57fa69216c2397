"""`--packing`: rows grouped into packs of about one length, which a step then counts in place of rows."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_ROWS_AT_A_TIME = 2000  # This many fill packs well, while a row's neighbours stay random.


@dataclass(frozen=True, eq=False)
class Packs:
    rows: NDArray[np.int64]
    bounds: NDArray[np.int64]
    """Pack `i` holds `rows[bounds[i] : bounds[i + 1]]`."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def rows_of(self, packs: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.concatenate([self.rows[self.bounds[pack] : self.bounds[pack + 1]] for pack in packs])


def pack(lengths: NDArray[np.int64], limit: int, seed: int | None) -> Packs:
    """Packs by best fit, longest row first. Without a seed, rows stay near their place."""
    order = np.arange(len(lengths)) if seed is None else np.random.RandomState(seed % 2**32).permutation(len(lengths))
    pack_of, count = np.empty(len(lengths), np.int64), 0
    for start in range(0, len(order), _ROWS_AT_A_TIME):
        some = order[start : start + _ROWS_AT_A_TIME]
        rooms: list[tuple[int, int]] = []
        for row in some[np.argsort(-lengths[some], kind="stable")].tolist():
            place = bisect_left(rooms, (length := int(lengths[row]), 0))
            room, index = rooms.pop(place) if place < len(rooms) else (limit, count)
            pack_of[row], count = index, max(count, index + 1)
            insort(rooms, (room - length, index))
    return Packs(np.argsort(pack_of, kind="stable"), np.concatenate([[0], np.bincount(pack_of).cumsum()]))
