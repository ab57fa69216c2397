"""The driver's side of a job: it alone keeps the log and commits the checkpoints."""

import math
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swift.llm.checkpoint import format as checkpoint
from swift.llm.checkpoint import latest, rollouts
from swift.llm.checkpoint.background_writer import SavedFiles
from swift.llm.checkpoint.format import (
    Checkpoint,
    JobRecord,
    Start,
    TrainerState,
    has_numbered_name,
    has_optimizer,
    step_of,
)
from swift.llm.checkpoint.reference_table import ReferenceTable
from swift.llm.checkpoint.run_folder import set_aside, version_of
from swift.llm.data.stream.chunks import Chunk
from swift.llm.model.loading.pooling_files import write_spec
from swift.llm.model.loading.preprocessor import GENERATION_CONFIG
from swift.llm.train.divergence import NonFiniteSteps
from swift.llm.train.job import Job
from swift.llm.train.metrics import RankChoices, StepMetrics, ValidationMetrics
from swift.llm.train.tracking.goodput import Goodput
from swift.llm.train.tracking.run_log import RunLog
from swift.llm.train.tracking.trackers import Trackers
from swift.system.files import write_json


@dataclass
class _Pending:
    """A checkpoint that ranks are still writing."""

    target: Path
    staging: Path
    state: TrainerState
    non_finite: NonFiniteSteps
    reports: dict[int, SavedFiles] = field(default_factory=dict)


class RunRecord:
    """Every checkpoint in `folder` must be this job's. `resumes_own` says that the resumed one is, too."""

    def __init__(
        self, job: Job, processor: Any, folder: Path, identity: dict[str, Any], resumes_own: bool, goodput: Goodput
    ) -> None:
        self.job, self.folder, self.identity, self.goodput = job, folder, identity, goodput
        self._non_finite = NonFiniteSteps.at(job.resume)
        # A run that was only interrupted must end as it would have without the interruption.
        was_interrupted = resumes_own and job.resume is not None and job.resume.state.max_steps == job.schedule.steps
        self.must_learn_after = 0 if was_interrupted else self.job.first_step
        self._planned, self._processor = job, processor
        self._state = job.initial_state()
        self.stream_at: Callable[[int], dict[str, Any] | None] = lambda _: None  # Whoever feeds a stream sets it.
        self.chunk: Chunk | None = None  # Whoever feeds a stream keeps the rows of the next steps here, for the roles.
        self._evaluation: ValidationMetrics | None = None
        self._pending: _Pending | None = None
        self._settled: dict[str, Any] = {}
        self._saved_at = time.monotonic()
        self.last_checkpoint = job.resume.folder if job.resume else None
        continues_here = self.last_checkpoint is not None and self.last_checkpoint.parent == folder
        # Only this run's own checkpoints are ever pruned.
        earlier = checkpoint.committed(folder) if continues_here else []
        earlier = [path for path in earlier if latest.began(path) == self._state.first_started]
        self._checkpoints = [path for path in earlier if step_of(path) <= self._state.global_step]
        self._inherited = set(self._checkpoints)
        if job.reference and any(job.steps_to_score()):  # An earlier try may have ended before its first checkpoint.
            job.reference.table.read(folder, [store for store, _, _ in job.splits()])
        trackers = Trackers(job.trackers, folder, self.flags())
        if not continues_here:
            set_aside(folder / "args.json")
        write_json(folder / "args.json", self.flags())
        self.log = RunLog(folder, job.schedule, self._state, trackers, continues_here)

    @property
    def seconds_to_save(self) -> float:
        minutes = self.job.saving.save_minutes
        return self._saved_at + 60 * minutes - time.monotonic() if minutes else math.inf

    @property
    def step_being_saved(self) -> int | None:
        return self._pending.state.global_step if self._pending else None

    @property
    def has_stopped_improving(self) -> bool:
        state = self._pending.state if self._pending else self._state
        return state.saves_without_gain >= (self.job.saving.early_stop_interval or math.inf)

    @property
    def best_checkpoint(self) -> Path | None:
        return Path(self._state.best_model_checkpoint) if self._state.best_model_checkpoint else None

    @property
    def best_metric(self) -> float | None:
        return self._state.best_metric

    @property
    def has_learned_nothing(self) -> bool:
        step = self.log.step
        last_finite = self._non_finite.last_finite(step)
        return last_finite == 0 < step or last_finite <= self.must_learn_after < step

    @property
    def first_non_finite_step(self) -> int | None:
        """This is None unless the latest step was not finite."""
        return self._non_finite.steps[0] if self.log.step in self._non_finite.steps else None

    def checkpoints_before_divergence(self) -> list[Path]:
        """These checkpoints may lie in the folder of an earlier run that this one continues."""
        earlier = []
        if resume := self._planned.resume:
            run = resume.folder.parent
            nearby = latest.candidates(run.parent if version_of(run) is not None else run)
            earlier = [
                path
                for path in (resume.folder, *nearby)
                if has_numbered_name(path)
                and step_of(path) <= resume.state.global_step
                and (path == resume.folder or latest.began(path) == self._state.first_started)
            ]
        return self._non_finite.checkpoints_before([*self._checkpoints, *filter(Path.exists, earlier)])

    def flags(self) -> dict[str, Any]:
        return self.job.recorded_args | self._settled | {"output_dir": str(self.folder)}

    def settle(self, choices: RankChoices) -> None:
        tokens = choices.tokens_per_micro_batch
        self._state = replace(self._state, max_tokens_per_micro_batch=tokens, compiled=choices.compiled)
        self._settled = {
            "max_tokens_per_micro_batch": tokens,
            "gradient_checkpointing": choices.checkpointed_layers > 0,
            "torch_compile": choices.compiled,
            "share_prefixes": choices.shares_prefixes,
        }
        self._saved_at = time.monotonic()
        write_json(self.folder / "args.json", self.flags())

    def keep_reference(self, table: ReferenceTable) -> None:
        """The job's own table is filled in place, so that it outlasts a restart."""
        assert self.job.reference is not None
        self.job.reference.table.by_fingerprint.update(table.by_fingerprint)
        table.write(self.folder)

    def add_step(self, metrics: StepMetrics) -> dict[str, Any] | None:
        self._non_finite = self._non_finite.after(metrics.step, finite=not metrics.skipped)
        self.goodput.add(metrics.step, metrics.seconds)
        return self.log.add_step(metrics)

    def add_evaluation(self, metrics: ValidationMetrics) -> dict[str, Any]:
        self._evaluation = metrics
        self.goodput.add(metrics.step, metrics.seconds)
        return self.log.add_evaluation(metrics)

    def records_at(self, step: int, from_ranks: Mapping[str, Any]) -> Checkpoint:
        """What a checkpoint of this step would record, for a snapshot. Its folder is the one that was resumed."""
        folder = self._planned.resume.folder if self._planned.resume else self.folder / f"snapshot-{step}"
        state = replace(self._state_at(step, None), **from_ranks)
        return Checkpoint(folder, state, self.flags(), JobRecord(self.identity, [*self._non_finite.steps]))

    def begin_checkpoint(self, step: int) -> Path:
        """Returns the folder for the ranks to write into."""
        target = self.folder / f"checkpoint-{step}"
        self._pending = _Pending(target, checkpoint.stage(target), self._state_at(step, target), self._non_finite)
        self._saved_at = time.monotonic()
        return self._pending.staging

    def add_saved_files(self, report: SavedFiles) -> Path | None:
        """With the last rank's report, commits the checkpoint and returns it. Only then are older ones pruned."""
        pending = self._pending
        if pending is None or pending.staging.name != report.staging:
            return None
        pending.reports[report.rank] = report
        if len(pending.reports) < self.job.placement.ranks:
            return None
        state, target = replace(pending.state, **pending.reports[0].state), pending.target
        files = {name: facts for written in pending.reports.values() for name, facts in written.files.items()}
        try:
            self._processor.save_pretrained(own := pending.staging / ".committer")
            if spec := self.job.source.pooling:
                write_spec(spec, self.job.source.config(), own, self._processor)
            else:
                write_json(own / GENERATION_CONFIG, self.job.generation_config)
            if self.job.reference:
                self.job.reference.table.write(own)
            if (plan := self.job.rollouts) and (first := plan.first_step(state.global_step + 1)) <= state.global_step:
                # The next steps train on the same rollout, which these weights could not sample again.
                (own / rollouts.FOLDER).mkdir()
                shutil.copyfile(rollouts.entry(self.folder, first), rollouts.entry(own, first))
            checkpoint.write_records(own, state, self.flags(), JobRecord(self.identity, [*pending.non_finite.steps]))
            checkpoint.commit(pending.staging, target, files | checkpoint.hand_in(own, pending.staging))
        except Exception as error:  # The tokenizer's own code raises a bare Exception on a full disk.
            raise checkpoint.cannot_save(pending.staging, error) from None
        self._state, self.last_checkpoint, self._pending = state, target, None
        checkpoint.link("last-checkpoint", target)
        best = self.best_checkpoint
        if self.job.saving.create_checkpoint_symlink:
            checkpoint.link("last", target)
            if best == target:
                checkpoint.link("best", target)
        kept = [path for path in self._checkpoints if path != target]
        ends_finite = state.global_step == state.max_steps and state.global_step not in pending.non_finite.steps
        spared = [] if ends_finite else pending.non_finite.checkpoints_before(kept)
        best = best and self.folder / best.name  # The folder may have moved since that path was recorded.
        self._checkpoints = checkpoint.prune([*kept, target], self.job.saving.save_total_limit, best, spared)
        return target

    def rewind(self, ranks: int, snapshot: Start | None = None) -> None:
        """Goes back to the snapshot, the last whole checkpoint or where the run began, for a new group of ranks."""
        self._discard_pending()
        job = self._planned
        found = latest.newest_whole(path for path in self._checkpoints[::-1] if path not in self._inherited)
        held = snapshot.resume.state.global_step if snapshot and snapshot.resume else 0
        # A newer checkpoint without the optimizer's state would not continue the same run.
        if snapshot and (not found or held > step_of(found) or job.saving.save_only_model):
            # The checkpoint that the run began from may have been pruned since.
            job = replace(job, start=replace(snapshot, weights=found or job.start.weights))
        elif found:
            job = replace(job, start=Start(found, checkpoint.read_checkpoint(found), has_optimizer(found)))
        if ranks == self.job.placement.ranks and self._settled:  # Dropout's masks depend on these two.
            memory = replace(job.memory, max_tokens_per_micro_batch=self._settled["max_tokens_per_micro_batch"])
            job = replace(job, memory=memory, speed=replace(job.speed, torch_compile=self._settled["torch_compile"]))
        self.job = replace(job, placement=replace(job.placement, ranks=ranks))
        self._state, self._evaluation = self.job.initial_state(), None
        self._non_finite = NonFiniteSteps.at(job.resume)
        if not job.start.snapshot:
            self._checkpoints = [path for path in self._checkpoints if step_of(path) <= self.job.first_step]
            self.last_checkpoint = job.resume.folder if job.resume else None
        self.goodput.rewind(self.job.first_step)
        self.log.rewind(self._state)

    def finish(self, model_info: str) -> dict[str, Any]:
        summary = {
            "model_parameter_info": model_info,
            "last_model_checkpoint": self.last_checkpoint and str(self.last_checkpoint),
            "best_model_checkpoint": self._state.best_model_checkpoint,
            "best_metric": self._state.best_metric,
            "global_step": self.log.step,
            **self.goodput.summary(),
        }
        self.log.write(summary)
        self.log.plot()
        return summary | {"log_history": self.log.history}

    def close(self) -> None:
        self._discard_pending()
        self.log.close()

    def _discard_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            shutil.rmtree(pending.staging, ignore_errors=True)

    def _state_at(self, step: int, target: Path | None) -> TrainerState:
        """Without a `target` no checkpoint is made, so the step cannot become the best."""
        state = replace(
            self._pending.state if self._pending else self._state,
            global_step=step,
            epoch=step / self.job.schedule.steps_per_epoch,
            log_history=list(self.log.history),
            unlogged_steps=[metrics.to_json() for metrics in self.log.window],
            stream=self.stream_at(step),
        )
        if target is None or self._evaluation is None or self._evaluation.step != step:
            return state
        metric = self._evaluation.named(self.job.saving.metric_for_best_model)
        if self.job.saving.is_better(metric, state.best_metric):
            return replace(state, best_metric=metric, best_model_checkpoint=str(target), saves_without_gain=0)
        return replace(state, saves_without_gain=state.saves_without_gain + 1)
