"""Turns an engine's logits or pooled state into a class, a vector or a score, alike for every backend."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift.config.pooling.spec import PoolingSpec
from swift.llm.tasks.pooling.labels import MULTI, SINGLE

Values = NDArray[np.float64]


@dataclass(frozen=True)
class OutputReader:
    spec: PoolingSpec
    activation: bool = True  # A reranker's scores go through a sigmoid.
    dimensions: int | None = None

    def response(self, values: Values) -> Any:
        if self.spec.task_type == "embedding":
            return self.vector(values).tolist()
        if self.spec.ranks:
            return self.probabilities(values).item()
        if self.spec.problem_type == SINGLE:
            return self.as_response([values.argmax()])
        return self.as_response(values >= 0 if self.spec.problem_type == MULTI else values)

    def as_response(self, targets: Iterable[Any]) -> Any:
        """Spells a classifier's targets, as training has them. A class is its name, or its number if it has none."""
        names, numbers = self.spec.class_names, list(map(float, targets))
        if self.spec.problem_type == "regression":
            return numbers if len(numbers) > 1 else numbers[0]
        chosen = np.flatnonzero(numbers).tolist() if self.spec.problem_type == MULTI else [int(numbers[0])]
        classes = [index if names[index] in (f"LABEL_{index}", str(index)) else names[index] for index in chosen]
        return classes if self.spec.problem_type == MULTI else classes[0]

    def probabilities(self, values: Values) -> Values:
        """A regression's values stay as they are."""
        if not self.activation or self.spec.problem_type == "regression":
            return values
        total = np.logaddexp.reduce(values) if self.spec.problem_type == SINGLE else np.logaddexp(0, values)
        return np.asarray(np.exp(values - total))

    def vector(self, values: Values) -> Values:
        cut = values[: self.dimensions]
        return _unit(cut) if self.spec.normalize else cut

    def similarity(self, first: Values, second: Values) -> float:
        return float(_unit(first[: self.dimensions]) @ _unit(second[: self.dimensions]))


def _unit(vector: Values) -> Values:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
