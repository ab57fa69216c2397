"""The committer's side of a job: the one process that keeps its log and commits its checkpoints."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.config.errors import SwiftError
from swift.llm.train import checkpoint
from swift.llm.train.job import Job
from swift.llm.train.metrics import Choices, EvalMetrics, StepMetrics
from swift.llm.train.run_log import RunLog


class RunRecord:
    def __init__(self, job: Job, processor: Any, folder: Path) -> None:
        self._job, self._processor, self._folder = job, processor, folder
        self._state = job.initial_state()
        self._evaluation: EvalMetrics | None = None
        self._settled: dict[str, Any] = {}
        self.last_checkpoint = job.resume.folder if job.resume else None
        continues_here = self.last_checkpoint is not None and self.last_checkpoint.parent == folder
        # Only this run's own checkpoints are ever pruned.
        earlier = checkpoint.committed(folder) if continues_here else []
        self._checkpoints = [path for path in earlier if checkpoint.step_of(path) <= self._state.global_step]
        checkpoint.write_json(folder / "args.json", self._args())
        self.log = RunLog(
            folder,
            job.schedule,
            tensorboard="tensorboard" in job.args.report_to,
            history=self._state.log_history,
            window=map(StepMetrics.from_json, self._state.unlogged_steps),
            continues_here=continues_here,
        )

    @property
    def first_step(self) -> int:
        return self._job.resume.state.global_step if self._job.resume else 0

    def settle(self, choices: Choices) -> None:
        tokens = choices.tokens_per_micro_batch
        self._state = replace(self._state, max_tokens_per_micro_batch=tokens, compiled=choices.compiled)
        self._settled = {
            "max_tokens_per_micro_batch": tokens,
            "gradient_checkpointing": choices.recomputed_layers > 0,
            "torch_compile": choices.compiled,
        }
        checkpoint.write_json(self._folder / "args.json", self._args())

    def add_evaluation(self, metrics: EvalMetrics) -> dict[str, Any]:
        self._evaluation = metrics
        return self.log.add_evaluation(metrics)

    def commit(self, step: int, save_ranks: Callable[[Path], dict[str, Any]]) -> Path:
        """Has the ranks write their files, adds the rest, and only then removes older checkpoints."""
        target = self._folder / f"checkpoint-{step}"
        try:
            with checkpoint.staged(target) as staging:
                state = replace(self._state_at(step, target), **save_ranks(staging))
                self._processor.save_pretrained(staging)
                checkpoint.write_records(staging, state, self._args())
        except OSError as error:
            raise SwiftError(f"Cannot write {target}: {error}. Earlier checkpoints are untouched.") from None
        self._state, self.last_checkpoint = state, target
        checkpoint.link("last-checkpoint", target)
        best = Path(state.best_model_checkpoint) if state.best_model_checkpoint else None
        self._checkpoints = checkpoint.prune([*self._checkpoints, target], self._job.args.save_total_limit, best)
        return target

    def finish(self, model_info: str) -> dict[str, Any]:
        summary = {
            "model_parameter_info": model_info,
            "last_model_checkpoint": self.last_checkpoint and str(self.last_checkpoint),
            "best_model_checkpoint": self._state.best_model_checkpoint,
            "best_metric": self._state.best_metric,
            "global_step": max(self._job.schedule.steps, self.first_step),
        }
        self.log.write(summary)
        self.log.plot()
        return summary | {"log_history": self.log.history}

    def close(self) -> None:
        self.log.close()

    def _args(self) -> dict[str, Any]:
        return self._job.recorded_args() | self._settled | {"output_dir": str(self._folder)}

    def _state_at(self, step: int, target: Path) -> checkpoint.TrainerState:
        state = replace(
            self._state,
            global_step=step,
            epoch=step / self._job.schedule.steps_per_epoch,
            log_history=self.log.history,
            unlogged_steps=[metrics.to_json() for metrics in self.log.window],
        )
        latest = self._evaluation
        if (
            latest
            and latest.step == step
            and latest.loss < (math.inf if state.best_metric is None else state.best_metric)
        ):
            return replace(state, best_metric=latest.loss, best_model_checkpoint=str(target))
        return state
