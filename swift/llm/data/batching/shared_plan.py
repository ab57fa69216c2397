"""Plans a step so that rows with a common prefix meet in one micro-batch. Every rank computes the same plan."""

import heapq
from bisect import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from swift.llm.data.batching.prefix_tree import PrefixTree
from swift.llm.data.batching.step_plan import Capacity, RowFlops, balance
from swift.llm.data.rows import Row

_LEAST_SAVING = 0.02  # A step that could save a smaller share of its tokens is planned as if it saved none.
# Large clusters share most and small ones balance best, so several sizes are tried, as shares of a rank's FLOPs.
_CLUSTER_SIZES = (1.5, 1.0, 0.5, 0.125, 0.0)


@dataclass(frozen=True)
class RowGroup:
    """Rows that run together, and what they take when each shared token runs once."""

    rows: tuple[int, ...] = ()
    places: tuple[int, ...] = ()
    """Their sequences' places in the step's prefix tree, in rising order."""
    tokens: int = 0
    trained: int = 0
    saved_tokens: int = 0
    flops: float = 0.0
    saved_flops: float = 0.0

    @property
    def computed_flops(self) -> float:
        return self.flops - self.saved_flops

    def size(self, capacity: Capacity) -> float:
        """The memory that the rows need, as a number of tokens, with sharing or without."""
        return min(self.tokens, self._shared_size(capacity))

    def shares(self, capacity: Capacity) -> bool:
        """The gathered keys may take more memory than sharing saves. The rows then share only if there is room."""
        return self.saved_tokens > 0 and self._shared_size(capacity) <= max(capacity.tokens, self.tokens)

    def fits(self, capacity: Capacity) -> bool:
        return self.size(capacity) <= capacity.tokens and len(self.rows) <= (capacity.rows or len(self.rows))

    def _shared_size(self, capacity: Capacity) -> float:
        # The head runs once for each target, and attention gathers each sequence's keys, shared or not.
        return max(self.tokens - self.saved_tokens, self.trained) + (capacity.key_cost or 0.0) * self.tokens


class SharedRows:
    """The rows of a step. They are named by their indices in `rows`."""

    def __init__(self, rows: list[Row], flops: RowFlops) -> None:
        sequences = [sequence for row in rows for sequence in row.sequences]
        owners = [number for number, row in enumerate(rows) for _ in row.sequences]
        tree = PrefixTree.of(sequences)
        self._flops, self._saved_tokens = flops, sum(tree.shared)
        self._lengths = [len(sequences[index]) for index in tree.order]
        self._trained = [int(np.count_nonzero(sequences[index].trained)) for index in tree.order]
        self._places: list[list[int]] = [[] for _ in rows]
        for place, index in enumerate(tree.order):
            self._places[owners[index]].append(place)
        # `_minima[level][place]` is the least of 2**level entries of `tree.shared`, from `place` on.
        self._minima = [tree.shared]
        while (span := 2 ** (len(self._minima) - 1)) < len(self._minima[-1]):
            self._minima.append(list(map(min, self._minima[-1], self._minima[-1][span:])))

    def pays(self, capacity: Capacity) -> bool:
        if self._saved_tokens >= _LEAST_SAVING * sum(self._lengths):
            return True
        # A row that is over the capacity may fit in memory only because its own sequences share.
        longest = max(sum(self._lengths[place] for place in places) for places in self._places)
        return self._saved_tokens > 0 and longest > capacity.tokens

    def assign(self, ranks: int, capacity: Capacity) -> list[list[RowGroup]]:
        """Returns each rank's micro-batches. All ranks get equally many, and an empty one stands for a filler."""
        by_rank = [self._fill(share, capacity) for share in self._balance(ranks)]
        count = max(map(len, by_rank))
        for batches in by_rank:
            while len(batches) < count:
                batches.sort(key=lambda batch: len(batch.rows))
                rows = self._in_tree_order(batches.pop().rows if batches else ())
                middle = (len(rows) + 1) // 2
                batches += [self.group(rows[:middle]), self.group(rows[middle:])]
            del batches[count:]  # A rank without rows gets two fillers at once.
        return by_rank

    def group(self, rows: Iterable[int], to: RowGroup | None = None) -> RowGroup:
        """The group of these rows, and of those in `to`."""
        old, rows = to or RowGroup(), tuple(rows)
        places, tokens, trained, saved_tokens = list(old.places), old.tokens, old.trained, old.saved_tokens
        flops, saved_flops = old.flops, old.saved_flops
        for place in (place for row in rows for place in self._places[row]):
            at = bisect(places, place)
            shared = max((self._common(place, other) for other in places[max(0, at - 1) : at + 1]), default=0)
            places.insert(at, place)
            tokens += self._lengths[place]
            trained += self._trained[place]
            flops += self._flops.of_one(self._lengths[place], self._trained[place])
            saved_tokens += shared
            saved_flops += self._flops.of_one(shared, 0)
        return RowGroup(old.rows + rows, tuple(places), tokens, trained, saved_tokens, flops, saved_flops)

    def _common(self, first: int, second: int) -> int:
        """The number of tokens that the sequences at two places share."""
        low, high = min(first, second), max(first, second)
        level = (high - low).bit_length() - 1
        return min(self._minima[level][low + 1], self._minima[level][high + 1 - 2**level])

    def _in_tree_order(self, rows: Iterable[int]) -> list[int]:
        return sorted(rows, key=lambda row: self._places[row][0])

    def _balance(self, ranks: int) -> list[RowGroup]:
        """Takes the assignment whose slowest rank has the fewest FLOPs after sharing."""
        whole = self.group(range(len(self._places)))
        if ranks == 1:
            return [whole]
        alone = [self.group([row]).flops for row in whole.rows]
        candidates = [self._spread(whole, ranks, size * whole.computed_flops / ranks) for size in _CLUSTER_SIZES]
        candidates.append([self.group(share) for share in balance(alone, ranks)])
        return min(candidates, key=lambda shares: max(share.computed_flops for share in shares))

    def _spread(self, whole: RowGroup, ranks: int, cluster_flops: float) -> list[RowGroup]:
        """Gives the costliest cluster that is left to the rank with the fewest FLOPs so far."""
        clusters = self._clusters(whole.rows, lambda cluster: cluster.computed_flops <= cluster_flops)
        shares, loads = [RowGroup()] * ranks, [(0.0, rank) for rank in range(ranks)]
        for cluster in sorted(clusters, key=lambda cluster: -cluster.computed_flops):
            _, rank = loads[0]
            shares[rank] = self.group(cluster.rows, shares[rank])
            heapq.heapreplace(loads, (shares[rank].computed_flops, rank))
        return shares

    def _fill(self, share: RowGroup, capacity: Capacity) -> list[RowGroup]:
        """Packs clusters by first fit, the largest first."""
        if share.rows and share.fits(capacity):
            return [share]
        batches: list[RowGroup] = []
        clusters = self._clusters(share.rows, lambda cluster: cluster.fits(capacity))
        for cluster in sorted(clusters, key=lambda cluster: -cluster.size(capacity)):
            for number, batch in enumerate(batches):
                if (joined := self.group(cluster.rows, batch)).fits(capacity):
                    batches[number] = joined
                    break
            else:
                batches.append(cluster)
        return batches

    def _clusters(self, rows: Iterable[int], allows: Callable[[RowGroup], bool]) -> list[RowGroup]:
        """Joins neighbours in the tree for as long as that is allowed, those with the longest common prefix first."""
        rows = self._in_tree_order(rows)
        links = [self._common(self._places[left][0], self._places[right][0]) for left, right in pairwise(rows)]
        by_start = {start: self.group([row]) for start, row in enumerate(rows)}
        start_by_end = list(range(len(rows)))
        for end in sorted(np.flatnonzero(links).tolist(), key=lambda end: -links[end]):
            start = start_by_end[end]
            smaller, larger = sorted((by_start[start], by_start[end + 1]), key=lambda group: len(group.rows))
            if allows(joined := self.group(smaller.rows, larger)):
                del by_start[end + 1]
                by_start[start] = joined
                start_by_end[start + len(joined.rows) - 1] = start
        return list(by_start.values())
