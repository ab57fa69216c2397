"""The metrics of classes, numbers and rankings, as scikit-learn and SciPy define them."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field

import numpy as np


@dataclass
class ClassCounts:
    right: Counter[Hashable] = field(default_factory=Counter)
    mentions: Counter[Hashable] = field(default_factory=Counter)  # Both predictions and labels count.

    def add(self, predicted: Set[Hashable], labels: Set[Hashable]) -> None:
        self.right.update(predicted & labels)
        self.mentions.update([*predicted, *labels])

    def f1(self, name: Hashable) -> float:
        return 2 * self.right[name] / max(1, self.mentions[name])

    def macro_f1(self, classes: int = 0) -> float:
        """It is the mean over the classes that occur, or over `classes` if there are more."""
        return sum(map(self.f1, self.mentions)) / max(1, classes, len(self.mentions))

    def micro_f1(self) -> float:
        return 2 * self.right.total() / max(1, self.mentions.total())


def reciprocal_rank(scores: Sequence[float], relevance: Sequence[float]) -> float:
    """Ranks the first relevant document. A tie counts against it."""
    pairs = list(zip(scores, relevance, strict=True))
    if not (relevant := [score for score, gain in pairs if gain > 0]):
        return 0.0
    best = max(relevant)
    return 1 / (1 + sum(score >= best for score, gain in pairs if gain <= 0))


def ndcg(scores: Sequence[float], relevance: Sequence[float]) -> float:
    """Documents with equal scores share their gains."""
    gains, discounts = np.maximum(relevance, 0), 1 / np.log2(np.arange(len(scores)) + 2)
    _, groups, counts = np.unique(np.negative(scores), return_inverse=True, return_counts=True)
    ideal = np.sort(gains)[::-1] @ discounts
    return float(np.repeat(np.bincount(groups, gains) / counts, counts) @ discounts / ideal) if ideal else 0.0


def correlations(predicted: Sequence[Sequence[float]], labels: Sequence[Sequence[float]]) -> dict[str, float]:
    """Each row has a number for each output, and the outputs' correlations are averaged. Constants have none."""
    pairs = list(zip(np.transpose(predicted), np.transpose(labels), strict=True))
    if not pairs or any(math.isclose(min(one), max(one), rel_tol=1e-12) for pair in pairs for one in pair):
        return {}
    return {
        "pearson": float(np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs])),
        "spearman": float(np.mean([np.corrcoef(_ranks(a), _ranks(b))[0, 1] for a, b in pairs])),
    }


def _ranks(values: Sequence[float]) -> np.ndarray:
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts.cumsum() - (counts - 1) / 2)[groups]
