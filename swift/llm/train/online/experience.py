"""A rollout in the form that ranks train on. Importing this loads no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from swift.llm.checkpoint.rollouts import Rollouts
from swift.llm.data.rows import Row
from swift.llm.data.store.row_store import RowStore, RowWriter
from swift.llm.tasks.advantages import Floats


@dataclass(frozen=True, eq=False)
class Experience:
    store: RowStore
    group_size: int
    bounds: NDArray[np.int64]  # A pass over the rows takes a step for each range between these.
    values: Mapping[str, Floats]  # Each has an entry for every trained token of `store`.
    metrics: Mapping[str, float]
    seconds: Mapping[str, float]  # By the name of its metric, this is the time that each stage has taken so far.

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1

    def rows_of(self, step: int) -> NDArray[np.int64]:
        return np.arange(*self.bounds[(step - 1) % self.steps :][:2])

    def per_token(self, rows: NDArray[np.int64]) -> dict[str, Floats]:
        """The rows must follow each other."""
        start, stop = (self.store.trained[:row].sum() for row in (rows[0], rows[-1] + 1))
        return {name: line[start:stop] for name, line in self.values.items()}


def write_completions(path: Path, prompts: RowStore, rollouts: Rollouts, masks_cut: bool) -> RowStore:
    """Each row is a prompt with the very tokens that were sampled, and has the targets that `Grpo` describes."""
    counts: Iterable[bool] = (~(rollouts.is_cut & masks_cut)).tolist()
    with RowWriter(path) as writer:
        for row, ids, is_counted in zip(rollouts.rows.tolist(), rollouts.split(rollouts.ids), counts, strict=True):
            prompt = prompts[row]
            targets = float(is_counted), float(is_counted * len(ids))
            writer.append(Row((prompt.sequences[0].completed(ids),), prompt.source, targets=targets))
    return RowStore(path)
