"""The kinds of metrics. Most are a function of one answer and its label, and the mean over the rows is reported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BuiltinMetric:
    keys: tuple[str, ...]  # These are the names of its scores. The first one ranks rows in a comparison.
    function: Callable[[str, Any], Mapping[str, float]]
    needs_label: bool = True

    def __call__(self, response: str, label: str | None) -> Mapping[str, float]:
        return {} if label is None and self.needs_label else self.function(response, label)


@dataclass(frozen=True)
class EvalPrediction:
    """All rows, under transformers' names. Answers and labels are text, and a row that failed has an empty answer."""

    predictions: list[str]
    label_ids: list[str | None]
    inputs: list[dict[str, Any]]  # These are the rows' columns.


class EvalMetrics(ABC):
    """A metric that is no mean over rows, such as macro F1."""

    def __init__(self, args: Any = None, trainer: None = None) -> None:
        self.args, self.trainer = args, trainer

    @abstractmethod
    def compute_metrics(self, eval_prediction: EvalPrediction) -> Mapping[str, float]: ...
