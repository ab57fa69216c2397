"""One model's answers to the rows: the result file that holds them, and their scores."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from swift.config.errors import SwiftError, UsageError
from swift.config.pooling.spec import PoolingSpec
from swift.llm.data import columns
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat import layouts
from swift.llm.data.values import as_text
from swift.llm.infer.batch.questions import Question, Questions, Read
from swift.llm.infer.batch.results import Continues, ResultFile, earlier_in
from swift.llm.infer.pooling.questions import PooledQuestion
from swift.pipelines.infer.batch import BatchRunner, RowRunner
from swift.pipelines.infer.candidates import Candidate
from swift.pipelines.infer.job_identity import continues, job_identity
from swift.pipelines.infer.pooled import PooledRunner
from swift.pipelines.infer.pooled_scores import pooled_sheet
from swift.pipelines.metric_process import MetricError
from swift.pipelines.scoring import ScoreSheet, Scoring
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json, reporting_full_disk


class InferJob:
    def __init__(self, candidate: Candidate, questions: Questions, terminal: Terminal) -> None:
        self.candidate, self.name, flags = candidate, candidate.name, candidate.plan.flags
        self._flags, self._questions, self._terminal = flags, questions, terminal
        self._spec = spec = candidate.plan.pooling
        identity = job_identity(flags, candidate.plan.adapters, questions, spec)
        may_continue = partial(continues, flags, identity)
        self.results = ResultFile(_result_path(candidate, may_continue), identity, may_continue)
        runner: Any = PooledRunner if spec else BatchRunner
        self.batch: RowRunner[Any, Any] = runner(flags, questions, reader_for(spec), self.results, terminal)
        self.failed = 0

    @property
    def is_answered(self) -> bool:
        return self.results.written == self._questions.count

    def resume(self) -> None:
        if self.name and self.results.written:
            self._terminal.line("found", f"{self.name} in {self.results.path}")
        if self._flags.retry_failed and (self.results.written or self.results.early):
            self._terminal.line("retrying", f"{self.results.reopen_failed():,} rows that failed")
        self.batch.check_earlier_lines()
        if self.is_answered and not self._flags.result_path:
            self._terminal.notice("An earlier job's answers are used. For new ones, give a new --result_path.")

    def finish(self) -> None:
        with reporting_full_disk(self.results.path):
            self.results.finish()
        errors = (line["error"] for line in self.results.lines() if "error" in line)
        first = list(islice(errors, 3))
        self.failed, rows = len(first) + sum(1 for _ in errors), self.results.written
        if self.failed:  # It names no model, so that it is said once where all fail on the same rows.
            summary = f'{self.failed:,} of {rows:,} rows failed, and their lines have "error":'
            advice = ["--retry_failed true asks them again."] * (self.failed < rows and not self._flags.retry_failed)
            self._terminal.notice("\n  ".join([summary, *first, *advice]))
        if self.failed == rows:
            self.results.discard()  # Otherwise the same command would find nothing left to do.
            of_whom = f" from {self.name}" if self.name else ""
            raise SwiftError(f"No row got an answer{of_whom}, so no results are kept.")

    def score(self, scoring: Scoring) -> ScoreSheet:
        if self._spec:
            threshold = 0.5 if self._flags.reranker_use_activation else 0.0
            return pooled_sheet(self.lines(), self._spec, threshold, self._flags.metrics)
        try:
            return scoring.sheet(self.lines(), self._trainer_state())
        except MetricError as error:
            advice = f"The answers are in {self.results.path}. Repeat the command to score them."
            raise MetricError(f"{error}\n{advice}", error.is_stall) from None

    def lines(self) -> Iterator[dict[str, Any]]:
        """A row that could not be asked has no label in its line. It gets one here, so that it counts as wrong."""
        for line in self.results.lines():
            lacks_label = "error" in line and line["labels"] is None and not self._spec
            yield line | {"labels": _label_in(line, self._questions.parsing.columns)} if lacks_label else line

    def summary(self, scores: Mapping[str, float]) -> dict[str, Any]:
        return {"result_path": str(self.results.path), "rows": self.results.written, "failed": self.failed, **scores}

    def _trainer_state(self) -> object:
        with suppress(UsageError, KeyError):
            if checkpoint := self.candidate.plan.checkpoint:
                state = read_json(checkpoint / "trainer_state.json")
                return SimpleNamespace(**{name: state[name] for name in ("global_step", "max_steps", "epoch")})
        return None


def reader_for(spec: PoolingSpec | None) -> Read:
    return partial(PooledQuestion.of, spec=spec) if spec else Question.of


def _result_path(candidate: Candidate, may_continue: Continues) -> Path:
    plan, flags = candidate.plan, candidate.plan.flags
    tag = "-" + re.sub(r"[^\w.-]", "_", candidate.name)[-150:] if candidate.name else ""
    if flags.result_path:
        path = Path(flags.result_path).expanduser().absolute()
        return path.parent / f"{path.stem}{tag}{path.suffix}"
    writable = plan.checkpoint if plan.checkpoint and os.access(plan.checkpoint, os.W_OK) else None
    folder = (writable or Path("result", plan.name)).absolute() / "infer_result"
    earlier = earlier_in(folder, may_continue, finished_too=bool(flags.metrics or flags.retry_failed or candidate.name))
    return earlier or folder / f"{time.strftime('%Y%m%d-%H%M%S')}{'' if writable else tag}.jsonl"


def _label_in(line: Mapping[str, Any], renames: Mapping[str, str]) -> str | None:
    row = {name.removeprefix("input_"): value for name, value in line.items() if name not in ("response", "labels")}
    row = columns.rename(row, renames)
    with suppress(BadRowError):
        if layouts.first_of(row, columns.CHAT):
            last = layouts.messages_of(row)[-1:]
        else:  # The question may be what is wrong with the row.
            answers = {name: row[name] for name in columns.RESPONSE if name in row}
            last = layouts.messages_of(answers | {"query": "?"}) if row.keys() & {*columns.QUERY} else []
        return next((as_text(one.get("content"), "") for one in last if one["role"] == "assistant"), None)
    return None
