"""Which rows a step takes, and which rank and micro-batch gets each. Every rank computes the same plan."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from swift.config.errors import UsageError
from swift.llm.data.batching.packing import Packs

Shuffle = Literal["never", "once", "each_epoch"]


@dataclass(frozen=True)
class RowOrder:
    """One seeded order of the rows, cut into steps. It does not depend on the number of ranks."""

    rows: int
    rows_per_step: int
    seed: int = 0
    shuffle: Shuffle = "never"
    restart: int = 0
    """The step after which the order begins."""
    packs: Packs | None = None
    """With packs, `rows` and `rows_per_step` count packs."""
    left_out: int = 0
    """The number of rows that are skipped at the end of each epoch."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil((self.rows - self.left_out) / self.rows_per_step)

    def rows_of(self, step: int) -> NDArray[np.int64]:
        """The rows of a step, counted from 1. An epoch's last step may be short."""
        epoch, position = divmod(step - 1 - self.restart, self.steps_per_epoch)
        start = position * self.rows_per_step
        stop = min(start + self.rows_per_step, self.rows - self.left_out)
        if self.shuffle == "never":
            taken = np.arange(start, stop)
        else:
            taken = _permutation(self.rows, self.seed, epoch if self.shuffle == "each_epoch" else 0)[start:stop]
        return self.packs.rows_of(taken) if self.packs else taken


def require_a_rollout(prompts: RowOrder) -> None:
    if prompts.rows < prompts.rows_per_step:
        raise UsageError(
            f"A rollout takes {prompts.rows_per_step} prompts, and the data has {prompts.rows}. "
            "Lower the batch flags, or repeat the rows with --dataset NAME#N, which needs --streaming false."
        )


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen across NumPy releases; a Generator's is not, and a resume depends on it.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(rows)


@dataclass(frozen=True)
class Capacity:
    """What one micro-batch may hold. A row that exceeds it runs alone."""

    tokens: int
    padded: bool = False
    rows: int | None = None
    key_cost: float | None = None
    """The memory of a key that attention gathers, as a share of a token's. With None, no prefix is shared."""

    def admits(self, lengths: Sequence[int]) -> bool:
        cost = len(lengths) * max(lengths) if self.padded else sum(lengths)
        return cost <= self.tokens and len(lengths) <= (self.rows or len(lengths))


@dataclass(frozen=True)
class RowFlops:
    """The FLOPs that training on a row takes, per token, per trained token, and per pair of tokens."""

    per_token: float = 1.0
    per_target: float = 0.0
    per_pair: float = 0.0

    def of(self, tokens: NDArray[np.int64], targets: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(tokens * (self.per_token + self.per_pair * tokens) + self.per_target * targets, np.float64)

    def of_one(self, tokens: int, targets: int) -> float:
        return tokens * (self.per_token + self.per_pair * tokens) + self.per_target * targets


def assign_rows(
    lengths: Sequence[int], ranks: int, capacity: Capacity, costs: Sequence[float] | None = None
) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as indices into `lengths`, balanced by `costs`.

    All ranks get the same number of micro-batches, since a sharded forward pass is a collective.
    An empty one stands for a filler.
    """
    by_rank = [_fill(share, lengths, capacity) for share in balance(costs or lengths, ranks)]
    count = max(len(batches) for batches in by_rank)
    return [_split_up(batches, count) for batches in by_rank]


def balance(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Gives the costliest row that is left to the rank with the least cost so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for row in sorted(range(len(costs)), key=lambda row: -costs[row]):
        load, rank = loads[0]
        shares[rank].append(row)
        heapq.heapreplace(loads, (load + costs[row], rank))
    return shares


def _fill(share: list[int], lengths: Sequence[int], capacity: Capacity) -> list[list[int]]:
    """Packs by first fit, and then evens out the micro-batches, since a small one would leave the device idle."""
    batches: list[list[int]] = []
    for row in sorted(share, key=lambda row: -lengths[row]):
        for batch in batches:
            if capacity.admits([lengths[member] for member in (*batch, row)]):
                batch.append(row)
                break
        else:
            batches.append([row])
    if len(batches) < 2 or capacity.padded:  # Padded batches are better off with rows of like length.
        return batches
    even = [[share[i] for i in part] for part in balance([lengths[row] for row in share], len(batches))]
    return even if all(len(part) == 1 or capacity.admits([lengths[row] for row in part]) for part in even) else batches


def _split_up(batches: list[list[int]], count: int) -> list[list[int]]:
    """Splits micro-batches until there are `count` of them. A filler is wasted work, so it is the last resort."""
    while len(batches) < count:
        fullest = max(batches, key=len, default=[])
        batches.append(fullest[1::2])
        del fullest[1::2]
    return batches
