"""Runs the user's metrics and GRPO's rewards in reward processes, where a hang or a crash costs no answer."""

import inspect
import itertools
import math
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from swift.config.errors import SwiftError, UsageError
from swift.config.rlhf.arguments import RLHFArguments
from swift.config.rlhf.grpo import GrpoSamplingFlags, RewardFlags
from swift.llm.data import columns
from swift.llm.data.values import is_missing
from swift.llm.model.loading.overrides import ModelOverrides
from swift.llm.model.loading.source import ModelSource
from swift.metrics import EvalMetrics, EvalPrediction, eval_metrics_map
from swift.pipelines.grpo.reward_process import (
    Reward,
    RewardCall,
    RewardOutcome,
    RewardSetup,
    accepted,
    built,
    described,
)
from swift.pipelines.grpo.reward_worker import RewardWorker
from swift.rewards import orms
from swift.system.plugin_lines import defined_at

Line = Mapping[str, Any]

_POLL = 0.05
_STALL_TIMEOUT = 180.0
_RESULT_ONLY = ("logprobs", "error")
_TAKEN_NAMES = ("rows", "failed", "result_path", "results", "loss", "token_acc", "runtime")


class MetricError(SwiftError):
    def __init__(self, text: str, is_stall: bool = False) -> None:
        super().__init__(text)
        self.is_stall, self.exit_code = is_stall, 3 if is_stall else 1


@dataclass(frozen=True)
class RowMetric(Reward):
    """The user's `metric(response, label, **columns)`. Each of a call's columns has one value here, not a list."""

    noun = "metric"

    def build(self, args: RLHFArguments) -> Callable[[RewardCall], Any]:
        function = built(eval_metrics_map[self.key], args)
        return lambda call: function(call.completions[0], call.columns["labels"], **accepted(function, call.columns, 2))

    def outcome(self, call: RewardCall, result: Any) -> RewardOutcome:
        scores = {}
        for name, value in result.items() if isinstance(result, Mapping) else [(self.key, result)]:
            if not isinstance(name, str) or not name or name in _TAKEN_NAMES:
                return RewardOutcome(call.number, fault=f"returned a score named {name!r:.100}, which is not free")
            if value is None:
                continue
            try:
                scores[name] = float(value + 0)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                return RewardOutcome(call.number, fault=f"returned {result!r:.100}, not a number or a dict of numbers")
            if not math.isfinite(scores[name]):
                return RewardOutcome(call.number, fault=f"returned {scores[name]}, where None would leave it out")
        return RewardOutcome(call.number, scores=scores)


class SetMetric(RowMetric):
    """A subclass of `EvalMetrics`, which is called once with all rows."""

    def build(self, args: RLHFArguments) -> Callable[[RewardCall], Any]:
        metric = eval_metrics_map[self.key]
        metric = metric(args, None) if isinstance(metric, type) else metric
        return lambda call: metric.compute_metrics(EvalPrediction(call.completions, **call.columns))


class RewardMetric(Reward):
    """A reward of GRPO, which gets each answer as a group of one."""

    def outcome(self, call: RewardCall, result: Any) -> RewardOutcome:
        outcome = super().outcome(call, result)
        is_left_out = outcome.fault or math.isnan(outcome.values[0])
        return outcome if is_left_out else replace(outcome, scores={self.key: outcome.values[0]})


def as_metric(key: str) -> Reward:
    """Describes what is registered under this name, for the process that will run it."""
    kind: type[Reward]
    metric: Any = eval_metrics_map.get(key)
    if key not in eval_metrics_map:
        kind, metric = RewardMetric, orms[key]
    elif issubclass(metric if isinstance(metric, type) else type(metric), EvalMetrics):
        kind, metric = SetMetric, metric.compute_metrics
    elif "__call__" in dir(metric) and (not inspect.isfunction(metric) or _takes_two(metric)):
        kind = RowMetric
    else:
        what = f"{key} ({defined_at(metric)})" if inspect.isfunction(metric) else key
        raise UsageError(f"The metric {what} must be a function of (response, label), or a subclass of EvalMetrics.")
    found = described(key, metric)
    return kind(key, key, found.place, found.is_async)


def _takes_two(function: Callable[..., Any]) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(function).bind_partial("", ""))
    return False


def columns_of(line: Line, renames: Mapping[str, str]) -> dict[str, Any]:
    """Returns a result line's columns as training names them. The label stands in for a missing `solution`."""
    own = {name: value for name, value in line.items() if name not in (*_RESULT_ONLY, "response", "messages")}
    own |= {name: line[f"input_{name}"] for name in (*_RESULT_ONLY, "response") if f"input_{name}" in line}
    row = {"response": line.get("labels")} | own | columns.rename(own, renames)
    solution = line.get("labels") if is_missing(row.get("solution")) else row["solution"]
    return row | {"labels": line.get("labels"), "solution": solution, "messages": line.get("messages") or []}


def as_group(line: Line, number: int, row: Line, source: ModelSource | None) -> tuple[list[str], dict[str, Any]]:
    """Returns the completions and the columns that GRPO would call a reward with."""
    reasoning = line.get("reasoning_content")
    text = f"<think>{reasoning}</think>{line['response']}" if reasoning else line["response"]
    of_sampling: dict[str, Any] = {
        "prompt_id": f"prompt_{number}",
        "request_id": f"{number:016x}",
        "response_token_ids": _TokenIds(text, source),
        "finish_reason": None,
        "is_truncated": None,
        "rollout_infos": {},
    }
    return [text], {name: [value] for name, value in (of_sampling | dict(row)).items()}


class _TokenIds(Sequence[int]):
    """Few rewards read the tokens, and a tokenizer takes seconds to load, so the answer is tokenized on demand."""

    def __init__(self, text: str, source: ModelSource | None) -> None:
        self._text, self._source = text, source

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index]

    @cached_property
    def _ids(self) -> list[int]:
        if self._source is None:
            raise ValueError("there is no tokenizer for response_token_ids")
        return list(_tokenizer(pickle.dumps(self._source)).encode(self._text, add_special_tokens=False))


@cache
def _tokenizer(source: bytes) -> Any:
    """The source is pickled, since it may hold a dict, which is no key of a cache."""
    return pickle.loads(source).tokenizer()


class MetricProcesses:
    """Plain functions share one process, and coroutines another."""

    def __init__(self, metrics: Sequence[Reward], plugins: Sequence[str], flags: Line, logs: Path | None) -> None:
        defaults = {field.name: field.default for kind in (RewardFlags, GrpoSamplingFlags) for field in fields(kind)}
        args = SimpleNamespace(**defaults | {"stall_timeout": _STALL_TIMEOUT} | dict(flags))
        paths = tuple(Path(path).expanduser().absolute() for path in plugins)
        self._setup = RewardSetup(
            tuple(metrics), ModelOverrides(plugins=paths), cast(RLHFArguments, args), is_tied=True
        )
        self._logs, self._stack, self._numbers = logs, ExitStack(), itertools.count()
        self._workers: list[RewardWorker] = []

    def start(self) -> None:
        """Returns once every metric is built."""
        self.run([])

    def close(self) -> None:
        self._workers = []
        self._stack.close()

    def call(self, metric: int, completions: list[str], given: Line, trainer_state: object) -> RewardCall:
        return RewardCall(next(self._numbers), metric, completions, given, trainer_state)

    def run(self, calls: Sequence[tuple[RewardCall, str]]) -> list[Mapping[str, float]]:
        """Returns each call's scores. The text beside a call says what it is about, should it fail."""
        about, scores = {call.number: (call, text) for call, text in calls}, {}
        try:
            for outcome in self._outcomes([call for call, _ in calls]):
                if outcome.fault:
                    raise self._error(outcome, about.get(outcome.number))  # type: ignore[arg-type]
                scores[outcome.number] = outcome.scores
        except BaseException:
            self.close()
            raise
        return [scores[number] for number in about]

    def _outcomes(self, calls: list[RewardCall]) -> Iterator[RewardOutcome]:
        self._workers = self._workers or list(self._new_workers())
        queues = {worker: deque(call for call in calls if call.reward in worker.rewards) for worker in self._workers}
        while True:
            for worker, waiting in queues.items():
                yield from worker.collect()
                while worker.has_room and (worker.retries or waiting):
                    worker.send(worker.retries.pop() if worker.retries else waiting.popleft())
            if all(worker.is_idle for worker in queues):
                return
            wait([worker.child.connection for worker in queues], _POLL)

    def _new_workers(self) -> Iterator[RewardWorker]:
        for is_async in (False, True):
            if share := [index for index, one in enumerate(self._setup.rewards) if one.is_async == is_async]:
                folder = self._logs or Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="swift-")))
                folder.mkdir(parents=True, exist_ok=True)
                worker = RewardWorker(self._setup, share, folder / f"metrics{'-async' * is_async}.log")
                self._stack.callback(worker.close)
                yield worker

    def _error(self, outcome: RewardOutcome, about: tuple[RewardCall, str] | None) -> MetricError:
        if about is None:
            place = f", at {outcome.place}" if outcome.place else ""
            return MetricError(f"{outcome.fault}{place}. That was while it was being built.", outcome.is_stall)
        metric = self._setup.rewards[about[0].reward]
        text = f"The {metric.noun} {metric.name} {outcome.fault}, at {outcome.place or metric.place}, on {about[1]}."
        return MetricError(text, outcome.is_stall)
