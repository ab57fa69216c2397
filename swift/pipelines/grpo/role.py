"""GRPO's rollouts, from the journal or the engines to the steps that the trainer takes next."""

import hashlib
import json
import logging
import math
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.checkpoint.rollouts import Journal, Rollouts
from swift.llm.data.store.row_store import RowStore
from swift.llm.infer.engines.backends import find_vllm
from swift.llm.tasks.advantages import Advantages
from swift.llm.train.online.experience import Experience, write_completions
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.grpo.collector import Collector, RolloutWork, scratch_folder
from swift.pipelines.grpo.engines import SamplingInterruptedError
from swift.pipelines.grpo.report import COMPLETIONS, RolloutReport
from swift.pipelines.grpo.rewards import RewardRole
from swift.pipelines.grpo.scoring import Gap, RolloutScoring, usual_tolerance
from swift.pipelines.launch import ROLLOUT_ROLE
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.roles import Role
from swift.pipelines.train.worker import TrainWorker

logger = logging.getLogger(__name__)

_Checked = tuple[Rollouts, RowStore, list[Gap]]


class RolloutRole(Role):
    name = ROLLOUT_ROLE

    def __init__(self, args: RLHFArguments, rewards: RewardRole) -> None:
        self._args, self._rewards = args, rewards
        self._collector: Collector | None = None
        self._unfinished: RolloutWork | None = None
        self._given: tuple[TrainWorker, int] | None = None
        self._stores: dict[bool, Path] = {}  # These hold the latest completions, by whether they are for validation.

    def check(self) -> None:
        if self._args.use_vllm and not self._args.server_urls and not self._args.dry_run:
            find_vllm(self._args.vllm_executable)

    def start(self, record: RunRecord, terminal: Terminal) -> None:
        args, job, advantages = self._args, record.job, self._args.settings(Advantages)
        assert job.rollouts is not None
        self._job, self._plan, self._journal, self._reported = job, job.rollouts, _journal_of(record), job.first_step
        self._record = record
        self._scoring = args.settings(
            RolloutScoring, advantages=advantages, is_exact=job.loading.torch_dtype == "float32"
        )
        self._tolerance = args.rollout_logprob_tolerance or usual_tolerance(job)
        self._collector = Collector(args, job, record.folder, self._rewards)
        terminal.line("engines", self._collector.description)
        terminal.line("rewards", ", ".join(names := self._rewards.names))
        file, limit = record.folder / COMPLETIONS if args.log_completions else None, args.max_completion_length
        self._report = RolloutReport(names, advantages, job.data.train, self._collector.text_of, terminal, file, limit)
        self._report.rewind(job.first_step + 1)

    def supply(self, step: int, trainer: TrainWorker) -> int:
        first = self._plan.first_step(step)
        if self._given != (trainer, first):
            chunk = self._record.chunk
            prompts, order = (chunk.store, chunk.order) if chunk else (self._job.data.train, self._job.order)
            self._journal, self._report.prompts = replace(self._journal, data=prompts.fingerprint), prompts
            rows = order.rows_of((first - 1) // self._plan.steps + 1).tolist()
            try:
                self._give(RolloutWork(trainer, step - 1, first, prompts, rows, self._plan.group_size))
            except SamplingInterruptedError:
                return step - 1
            self._given = trainer, first
            self._journal.prune(self._plan.steps)
        return first + self._plan.steps - 1

    def supply_validation(self, step: int, trainer: TrainWorker) -> None:
        prompts, size = self._job.data.validation, self._args.num_generations_eval or self._plan.group_size
        assert prompts is not None
        with suppress(SamplingInterruptedError):
            self._give(RolloutWork(trainer, step, None, prompts, list(range(len(prompts))), size))

    def stop(self) -> None:
        self._unfinished = self._given = None
        if self._collector:
            self._collector.close()

    def _give(self, asked: RolloutWork) -> None:
        """Replays or samples a rollout, scores it, and hands it to the trainer."""
        # After a restart of the reward role, the same rollout is asked for again, and keeps what it has sampled.
        work = self._unfinished = self._unfinished if self._unfinished and self._unfinished == asked else asked
        rollouts, store, gaps = self._replayed(work) or self._sampled(work)
        with work.timing("training"):
            if not len(rollouts.reference):
                rollouts = self._scoring.with_reference(rollouts, store, work.trainer.score_completions)
            metrics = self._report.metrics(rollouts, work.group_size)
            metrics["rollout/logprob_gap"] = max((gap.mean for gap in gaps), default=math.nan)
            if (kl := self._scoring.kl_in_reward(rollouts)) is not None:
                metrics["kl"] = float(kl.mean())
            values = self._scoring.per_token(rollouts, work.group_size, self._is_reused(work))
            if work.first_step:
                self._journal.write(work.first_step, rollouts)
                self._tell(work.first_step, rollouts)
        seconds = {f"time/{stage}": spent for stage, spent in work.seconds.items()}
        experience = Experience(store, work.group_size, self._bounds(work, len(store)), values, metrics, seconds)
        work.trainer.take_experience(experience, for_validation=work.first_step is None)
        self._unfinished = None

    def _replayed(self, work: RolloutWork) -> _Checked | None:
        if work.first_step is None:
            return None
        rollouts, is_begun = self._journal.read(work.first_step), work.trained >= work.first_step
        shape = len(work.rows) * work.group_size, len(self._rewards.names)
        if rollouts is None or rollouts.rewards.shape != shape or (is_begun and not len(rollouts.old)):
            if is_begun:
                logger.warning("The rollout of step %d is not there, so it is sampled anew.", work.trained)
            return None
        if is_begun:  # The weights that sampled it are gone, and it was checked against them.
            return rollouts, self._as_rows(work, rollouts), []
        checked = self._checked(work, rollouts)
        if any(gap.exceeds(self._tolerance) for gap in checked[2]):
            logger.warning("The journal's step %d came from other weights, so it is sampled anew.", work.first_step)
            return None
        return checked

    def _sampled(self, work: RolloutWork) -> _Checked:
        assert self._collector is not None
        keep = partial(self._journal.write, work.first_step) if work.first_step else lambda _: None
        while True:
            checked = self._checked(work, self._collector.collect(work, keep))
            if not (wrong := [gap for gap in checked[2] if gap.exceeds(self._tolerance)]):
                return checked
            self._collector.reject(work, {gap.engine: gap.describe(work.trained, self._tolerance) for gap in wrong})

    def _checked(self, work: RolloutWork, rollouts: Rollouts) -> _Checked:
        with work.timing("training"):
            store = self._as_rows(work, rollouts)
            rollouts, gaps = self._scoring.scored(
                rollouts, store, work.trainer.score_completions, self._is_reused(work)
            )
        return rollouts, store, gaps

    def _is_reused(self, work: RolloutWork) -> bool:
        return work.first_step is not None and self._plan.steps > 1

    def _bounds(self, work: RolloutWork, count: int) -> NDArray[np.int64]:
        """Validation takes about as many completions at a time as a step does, in whole groups."""
        if work.first_step:
            return np.linspace(0, count, self._plan.steps_per_pass + 1).round().astype(np.int64)
        size = max(1, self._job.on_completions().order.rows_per_step // work.group_size) * work.group_size
        return np.append(np.arange(0, count, size), count)

    def _as_rows(self, work: RolloutWork, rollouts: Rollouts) -> RowStore:
        if earlier := self._stores.get(for_validation := work.first_step is None):
            shutil.rmtree(earlier, ignore_errors=True)
        path = self._stores[for_validation] = scratch_folder(self._job, "completions")
        return write_completions(path, work.prompts, rollouts, self._args.overlong_filter)

    def _tell(self, first: int, rollouts: Rollouts) -> None:
        """A rollout that is replayed after a restart has been reported already."""
        if first <= self._reported:
            return
        steps, schedule = range(first, first + self._plan.steps), self._job.schedule
        self._reported, is_last = first, schedule.steps in steps
        self._report.log(first, rollouts, self._scoring.advantage(rollouts, self._plan.group_size))
        self._report.judge(rollouts, self._plan.group_size, is_last)
        if first == 1 or is_last or (self._args.log_completions and any(map(schedule.logs, steps))):
            self._report.show(rollouts)


def _journal_of(record: RunRecord) -> Journal:
    job, order = record.job, record.job.order
    facts = [record.identity, job.first_started.isoformat(), job.schedule.steps, order.rows_per_step, order.restart]
    origin = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return Journal(record.folder, job.resume.folder if job.resume else None, origin, job.data.train.fingerprint)
