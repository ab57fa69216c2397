"""Scores result lines, for `swift infer --metric` and for validation that generates."""

import logging
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from swift.config.errors import UsageError
from swift.llm.model.loading.source import ModelSource
from swift.metrics.base import BuiltinMetric
from swift.metrics.mapping import eval_metrics_map
from swift.metrics.structured import FIELD_PREFIX
from swift.pipelines.metric_process import (
    Line,
    MetricError,
    MetricProcesses,
    RewardMetric,
    SetMetric,
    as_group,
    as_metric,
    columns_of,
)
from swift.rewards import orms
from swift.system.plugins import registered_as, run_plugins

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1000
_MOST_FIELDS = 50  # Labels whose keys are data, such as names, would otherwise give a score for each row.
_NO_SCORE = {True: "no row has an answer of its own", False: "it gave no row a score"}
_UNTRAINED = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)


def metric_for(key: str) -> str | None:
    """Returns the name of the metric that gives a score such as `rouge-l`. Run the plug-ins first."""
    if key.startswith(FIELD_PREFIX):
        return "json"
    return next((name for name in _registered() if key.lower() in map(str.lower, _keys_of(name))), None)


@dataclass(frozen=True)
class ScoreSheet:
    means: dict[str, float]
    ranked_by: str | None  # This is the first score that each row has.
    by_row: Sequence[float]  # These are its values, with NaN for a row that it leaves out.


class Scoring:
    """`names` are metrics, rewards, or the names of their scores. Entering it starts the processes of the user's code.

    `flags` are the command's, as `vars(args)`. They give `stall_timeout` and `columns`, and are the `args` of plug-ins.
    `source` has the tokenizer for rewards that read `response_token_ids`. What plug-ins print goes into `logs`.
    """

    def __init__(
        self,
        names: Sequence[str],
        plugins: Sequence[str],
        flag: str,
        *,
        flags: Mapping[str, Any] | None = None,
        source: ModelSource | None = None,
        logs: Path | None = None,
    ) -> None:
        run_plugins(plugins if names else ())
        self._names = list(dict.fromkeys(_resolved(name, flag) for name in names))
        self._flag, self._flags, self._source = flag, flags or {}, source
        self._absent: dict[str, Any] = {}
        if "soft_overlong" in self._names and not self._flags.get("soft_cache_length"):
            raise UsageError(f"{flag} soft_overlong needs the --soft_cache_length of a GRPO run.")
        registered = {name: eval_metrics_map.get(name) for name in self._names}
        self._builtin = {name: one for name, one in registered.items() if isinstance(one, BuiltinMetric)}
        self._apart = [as_metric(name) for name in self._names if name not in self._builtin]
        self._processes = MetricProcesses(self._apart, plugins, self._flags, logs)

    def __enter__(self) -> Self:
        self._processes.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of the scores, as far as they are known before any row is scored."""
        return tuple(dict.fromkeys(key for name in self._names for key in _keys_of(name)))

    def may_give(self, key: str) -> bool:
        """A user's metric that declares no `keys` may return a dict with any names."""
        is_open = any(not hasattr(eval_metrics_map[name], "keys") for name in self._names if name in eval_metrics_map)
        return is_open or key.lower() in map(str.lower, self.keys) or metric_for(key) in self._names

    def means(self, lines: Iterable[Line], trainer_state: object = None) -> dict[str, float]:
        """A score that no row has is absent. Raises `MetricError` if the user's code fails, and can then run again."""
        return self.sheet(lines, trainer_state).means

    def sheet(self, lines: Iterable[Line], trainer_state: object = None) -> ScoreSheet:
        tallies = {name: _Tally(_keys_of(name)) for name in self._names}
        whole = [(index, metric) for index, metric in enumerate(self._apart) if isinstance(metric, SetMetric)]
        responses, rows = list[str](), list[dict[str, Any]]()
        separates = self._flags.get("separate_reasoning") or self._flags.get("reasoning_parser")
        for chunk in _chunks(map(_without_reasoning_in_label, lines) if separates else lines):
            own = self._columns([line for _, line in chunk]) if self._apart else []
            for name, metric in self._builtin.items():
                for _, line in chunk:
                    scores = metric(line.get("response") or "", line.get("labels"))
                    tallies[name].add(dict.fromkeys(scores, 0.0) if _has_failed(line) else scores)
            for name, found in self._score_apart(chunk, own, trainer_state or _UNTRAINED):
                tallies[name].add(found)
            if whole:
                responses += [line.get("response") or "" for _, line in chunk]
                rows += own
        by_metric = {name: tally.means() for name, tally in tallies.items()}
        for index, one in whole if rows else ():
            given = {"label_ids": [row["labels"] for row in rows], "inputs": rows}
            call = self._processes.call(index, responses, given, None)
            by_metric[one.key] = dict(self._processes.run([(call, f"all {len(rows):,} rows")])[0])
        for name in (name for name, scores in by_metric.items() if not scores):
            logger.warning("%s %s has no effect: %s.", self._flag, name, _NO_SCORE[name in self._builtin])
        ranking = next(filter(None, (tally.ranking() for tally in tallies.values())), (None, ()))
        return ScoreSheet(self._joined(by_metric), *ranking)

    def _columns(self, lines: list[Line]) -> list[dict[str, Any]]:
        """A column that only other rows have is None."""
        rows = [columns_of(line, self._flags.get("columns") or {}) for line in lines]
        self._absent |= dict.fromkeys(name for row in rows for name in row)
        return [self._absent | row for row in rows]

    def _score_apart(
        self, chunk: list[tuple[int, Line]], rows: list[dict[str, Any]], trainer_state: object
    ) -> Iterator[tuple[str, Mapping[str, float] | None]]:
        """Yields each metric's scores for each row, or None for a row that failed."""
        metrics = [(index, metric) for index, metric in enumerate(self._apart) if not isinstance(metric, SetMetric)]
        calls = []
        for (number, line), row in zip(chunk, rows, strict=False):
            for index, metric in () if _has_failed(line) else metrics:
                is_reward = isinstance(metric, RewardMetric)
                texts, given = as_group(line, number, row, self._source) if is_reward else ([line["response"]], row)
                calls.append((self._processes.call(index, texts, given, trainer_state), f"row {number}"))
        found = iter(self._processes.run(calls) if calls else ())
        for _, line in chunk:
            yield from ((metric.key, None if _has_failed(line) else next(found)) for _, metric in metrics)

    def _joined(self, by_metric: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        means, owners = dict[str, float](), dict[str, str]()
        for name, scores in by_metric.items():
            for key, value in scores.items():
                if {owner := owners.setdefault(key, name), name} - self._builtin.keys() and owner != name:
                    raise MetricError(f"The metrics {owner} and {name} both give a score named {key}. Rename one.")
                means[key] = value
        return means


class _Tally:
    """Sums one metric's scores. A row without an answer gets 0, or the lowest score of any row if that is less."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._totals, self._counts = keys, dict[str, float](), Counter[str]()
        self._lowest, self._failed = dict[str, float](), list[int]()
        self._ranked_by: str | None = None
        self._by_row = array("d")

    def add(self, scores: Mapping[str, float] | None) -> None:
        if scores is None:
            self._failed.append(len(self._by_row))
        for key, value in (scores := scores or {}).items():
            self._totals[key] = self._totals.get(key, 0.0) + value
            self._lowest[key] = min(self._lowest.get(key, 0.0), value)
            self._counts[key] += 1
        self._ranked_by = self._ranked_by or next((key for key in (*self._keys, *scores) if key in scores), None)
        self._by_row.append(scores.get(self._ranked_by or "", math.nan))

    def means(self) -> dict[str, float]:
        fields = [key for key, _ in self._counts.most_common() if key.startswith(FIELD_PREFIX)]
        if rare := {*fields[_MOST_FIELDS:]}:
            logger.warning("Only the %d commonest fields of the labels get a score of their own.", _MOST_FIELDS)
        failed = len(self._failed)
        return {
            key: (total + failed * self._lowest[key]) / (self._counts[key] + failed)
            for key, total in self._totals.items()
            if key not in rare
        } or dict.fromkeys(self._keys if failed else (), 0.0)

    def ranking(self) -> tuple[str, Sequence[float]] | None:
        if self._ranked_by is None:
            return None
        for row in self._failed:
            self._by_row[row] = self._lowest[self._ranked_by]
        return self._ranked_by, self._by_row


def _registered() -> dict[str, Any]:
    return eval_metrics_map | {name: reward for name, reward in orms.items() if name not in eval_metrics_map}


def _keys_of(name: str) -> tuple[str, ...]:
    keys = getattr(eval_metrics_map.get(name), "keys", None)
    return tuple(keys) if isinstance(keys, list | tuple) else (name,)


def _resolved(name: str, flag: str) -> str:
    """The released `--metric` took its words in any case."""
    known = next((one for one in (name, name.lower()) if one in _registered()), None) or metric_for(name) or name
    registered_as(_registered(), known, flag)
    return known


def _without_reasoning_in_label(line: Line) -> Line:
    """An answer whose reasoning has been taken out could never equal a label that still has its own."""
    _, closed, answer = (line.get("labels") or "").partition("</think>")
    return {**line, "labels": answer.lstrip()} if closed else line


def _has_failed(line: Line) -> bool:
    return line.get("response") is None


def _chunks(lines: Iterable[Line]) -> Iterator[list[tuple[int, Line]]]:
    numbered = enumerate(lines, start=1)
    while chunk := list(islice(numbered, _ROWS_AT_ONCE)):
        yield chunk
