"""Scores the result lines of a classifier, an embedding model or a reranker. Their labels decide the metrics."""

import logging
import math
from array import array
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from swift.config.errors import UsageError
from swift.config.pooling.spec import PoolingSpec
from swift.llm.tasks.pooling.labels import MULTI
from swift.metrics.pooled import ClassCounts, correlations, ndcg, reciprocal_rank
from swift.pipelines.metric_process import Line
from swift.pipelines.scoring import ScoreSheet

logger = logging.getLogger(__name__)

_NAMES = ("acc", "f1", "f1_micro", "mrr", "ndcg", "pearson", "spearman", "mse")


def check_metrics(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name.lower() not in _NAMES]:
        raise UsageError(
            f"--metric {unknown[0]} does not fit a model that gives no text. These do: {', '.join(_NAMES)}."
        )


def pooled_sheet(lines: Iterable[Line], spec: PoolingSpec, threshold: float, wanted: Sequence[str]) -> ScoreSheet:
    """Gives every score that the labels allow. A reranker calls a pair relevant if its score is above `threshold`."""
    scores = _Scores(spec, threshold)
    for line in lines:
        scores.add(line["response"], line["labels"])
    means, names = scores.means(), [name.lower() for name in wanted]
    for name in (name for name in names if name not in means):
        logger.warning("--metric %s has no effect: the rows' labels give no such score.", name)
    ranked_by = next((name for name in (*names, *means) if name in scores.by_row and name in means), None)
    return ScoreSheet(means, ranked_by, scores.by_row.get(ranked_by or "", ()))


class _Scores:
    """A row that failed counts as wrong, but is left out of errors and correlations."""

    def __init__(self, spec: PoolingSpec, threshold: float) -> None:
        self._spec, self._threshold, self._counts = spec, threshold, ClassCounts()
        self._has_classes = spec.problem_type not in (None, "regression")
        self._predicted, self._labels = list[Any](), list[Any]()
        self.by_row = {name: array("d") for name in ("acc", "mrr", "ndcg")}

    def add(self, response: Any, label: Any) -> None:
        own = {} if label is None else self._of_row(response, label)
        for name, values in self.by_row.items():
            values.append(own.get(name, math.nan))

    def means(self) -> dict[str, float]:
        scored = {name: [one for one in values if not math.isnan(one)] for name, values in self.by_row.items()}
        means, counts = {name: fmean(values) for name, values in scored.items() if values}, self._counts
        if not self._has_classes and any(label not in ([0], [1]) for label in self._labels):
            means.pop("acc", None)
        if "acc" in means and self._spec.problem_type == MULTI:
            means |= {"f1": counts.macro_f1(len(self._spec.class_names)), "f1_micro": counts.micro_f1()}
        elif "acc" in means:
            means["f1"] = counts.macro_f1() if self._has_classes else counts.f1(True)
        if self._labels and self._spec.problem_type == "regression":
            means["mse"] = float(np.square(np.subtract(self._predicted, self._labels)).mean())
        return means | correlations(self._predicted, self._labels)

    def _of_row(self, response: Any, label: Any) -> dict[str, float]:
        if self._has_classes:
            return self._classified(response, label)
        if isinstance(label, list) and self._spec.task_type != "seq_cls":
            metrics = {"mrr": reciprocal_rank, "ndcg": ndcg}
            return {name: metric(response, label) if response else 0.0 for name, metric in metrics.items()}
        if response is not None:
            self._predicted.append(_as_list(response))
            self._labels.append(_as_list(label))
        is_relevant = None if response is None or not self._spec.ranks else response > self._threshold
        return self._classified(is_relevant, label == 1) if self._spec.ranks else {}

    def _classified(self, response: Any, label: Any) -> dict[str, float]:
        predicted = set() if response is None else set(_as_list(response))
        labels = {str(one) if isinstance(one, list | dict) else one for one in _as_list(label)}
        self._counts.add(predicted, labels)
        return {"acc": float(response is not None and predicted == labels)}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
