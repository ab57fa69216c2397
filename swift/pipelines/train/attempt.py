"""One group of ranks takes a job from its last snapshot or checkpoint to its end, or to a fault."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, cast

from swift.config.errors import SwiftError, UsageError, first_line
from swift.llm.checkpoint.background_writer import SavedFiles
from swift.llm.parallel.replicas import first_difference
from swift.llm.train.divergence import ADVICE, DivergedError
from swift.llm.train.job import Job
from swift.llm.train.metrics import StepMetrics
from swift.llm.train.node_check import NodeReport, NodeRequirements, judge_nodes
from swift.llm.train.schedule import Pause
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.launch import ROLE
from swift.pipelines.metric_process import MetricError
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.display import TrainDisplay
from swift.pipelines.train.events import Events
from swift.pipelines.train.prediction import Prediction
from swift.pipelines.train.roles import Roles
from swift.pipelines.train.snapshots import Snapshots
from swift.pipelines.train.stream_feed import StreamFeed
from swift.pipelines.train.worker import Notice, TrainWorker
from swift.ray import GroupError, RayHelper, deferring_signals, interrupted, out_of_step
from swift.ray.lockstep.judge.slow_ranks import PaceSample
from swift.ray.lockstep.report.slow_ranks_file import SlowRankWatch


@dataclass
class Attempt:
    record: RunRecord
    roles: Roles
    snapshots: Snapshots
    display: TrainDisplay
    terminal: Terminal
    timeout: float | None  # It bounds each collective where no guard watches the ranks. It is None under the guard.
    prediction: Prediction | None = None
    feed: StreamFeed | None = None
    is_restart: bool = False
    is_starting: bool = True

    def __post_init__(self) -> None:
        self._watch = SlowRankWatch(self.record.folder)

    def run(self, new_worker: Callable[[], TrainWorker]) -> dict[str, Any]:
        record, display = self.record, self.display
        RayHelper.attach(record.folder, self._receive)
        worker = new_worker()
        self.snapshots.connect()  # Only now is it known whether the new ranks have the snapshot.
        job = record.job
        if self.is_restart:
            display.restart(job)
        if self.prediction:
            self.prediction.rewind()
        if self.feed:
            self.feed.rewind()
        self._check_nodes(worker)
        if any(unscored := job.steps_to_score()) and (other := job.of_reference()):
            worker.load(other, self.timeout)
            worker.prepare()
            self._score_reference(worker, other)
            worker.unload()
            unscored = []
        worker.load(job, self.timeout)
        self._check_replicas(worker, "before training")
        record.settle(choices := worker.prepare())
        model_info = worker.log_model_info()
        display.model(model_info, choices)
        if any(unscored):
            self._score_reference(worker, job)

        with deferring_signals(self._ask_ranks_to_stop), display.progress(record.job.first_step), closing(self._watch):
            try:
                self._train(worker, events := Events(record, worker))
                worker.finish_saving()
                events.tell("on_train_end")
            except SwiftError as error:
                if self.roles.roles:  # Another role's fault must not cost a checkpoint that is being written.
                    with suppress(SwiftError):
                        worker.finish_saving()
                if interrupted():  # The signal will be raised in this error's place.
                    saved = record.last_checkpoint
                    last = f"The last checkpoint is {saved}" if saved else "There is no checkpoint"
                    self.terminal.notice(f"Nothing more was saved: {first_line(error)} {last}.")
                elif isinstance(error, DivergedError):
                    raise DivergedError(" ".join([str(error), *self._report_divergence()])) from None
                else:
                    self._report_divergence()
                raise
        worker.unload()
        if record.has_learned_nothing:
            after = f" after step {record.must_learn_after}" if record.must_learn_after else ""
            cause = f"No step{after} had finite gradients, so nothing was learned. {ADVICE}"
            raise DivergedError(" ".join([cause, *self._report_divergence()]))
        self._report_divergence()
        if record.job.first_step >= job.schedule.steps:
            display.line("done", f"{record.last_checkpoint} is already at the run's last step")
        elif record.has_stopped_improving:
            saves, metric = job.saving.early_stop_interval, job.saving.metric_for_best_model
            period = f"{saves} save{'s' * (saves != 1)}"
            display.line("stopped", f"early: the validation {metric} has not improved in {period}")
        elif events.wants_stop:
            display.line("stopped", f"after step {record.log.step}, as a callback asked")
        display.savings()
        if record.best_checkpoint:
            display.line("best", str(record.best_checkpoint))
        display.goodput(summary := record.finish(model_info))
        return summary

    def _score_reference(self, worker: TrainWorker, job: Job) -> None:
        steps = self.record.job.steps_to_score()
        self.display.line("reference", f"{job.source.name}, computed once for {sum(map(len, steps)):,} batches of rows")
        self.record.keep_reference(worker.score_reference(steps))

    def _report_divergence(self) -> list[str]:
        """Where the latest step was not finite, shows the checkpoint to go back to. Returns that as a sentence."""
        record = self.record
        if (first := record.first_non_finite_step) is None:
            return []
        if record.has_learned_nothing:
            self.display.line("diverged", "nothing was learned in this run, and it saved no checkpoint")
        if not (before := record.checkpoints_before_divergence()):
            return []
        self.display.line("diverged", f"non-finite steps began at step {first}; the last checkpoint before them is")
        self.display.line("", ", and before the latest of them ".join(map(str, before)))
        return [f"The last checkpoint before non-finite steps began is {before[0]}."]

    def _train(self, worker: TrainWorker, events: Events) -> None:
        record, schedule, snapshots = self.record, self.record.job.schedule, self.snapshots
        step = record.job.first_step
        saved = 0 if record.job.start.snapshot else step
        snapshots.begin(worker)
        self.is_starting = False
        while step < schedule.steps and not (interrupted() or record.has_stopped_improving or events.wants_stop):
            if (pause := self._with_rows(schedule.pause_after(step), step, saved, worker)) is None:
                break
            if (until := min(pause.step, events.next_after(step), self.roles.supply(step + 1, worker))) <= step:
                break
            until = int(min(until, snapshots.next_after(step)))
            to_save, to_snapshot = record.seconds_to_save, snapshots.seconds_left
            idle = time.monotonic() - record.goodput.useful_seconds
            step = worker.train(until, min(to_save, to_snapshot))
            idle = time.monotonic() - record.goodput.useful_seconds - idle
            is_cut_short = not events.after_steps() and step < until and to_save <= to_snapshot
            is_asked = events.takes("should_evaluate") and record.job.data.validation is not None
            if is_asked or (step == pause.step and pause.evaluate):
                self._validate(worker, step, events)
            is_due = (step == pause.step and pause.save) or record.seconds_to_save <= 0
            if events.takes("should_save") or is_due or is_cut_short:
                saved = self._save(worker, step)
                events.after_save()
            if not (interrupted() or events.wants_stop):
                snapshots.take_if_due(worker, step, pause=max(0.0, idle))
        if (interrupted() or (events.wants_stop and schedule.save_every)) and step > saved:
            self._save(worker, step)
            events.after_save()

    def _with_rows(self, pause: Pause, step: int, saved: int, worker: TrainWorker) -> Pause | None:
        """A stream may need an earlier pause, or may have ended. Its failure must not cost the steps so far."""
        try:
            return self.feed.supply(step + 1, pause, worker) if self.feed else pause
        except SwiftError as error:
            if not isinstance(error, GroupError):
                if step > saved and self.record.job.schedule.save_every:
                    self._save(worker, step)
                worker.finish_saving()
            raise

    def _validate(self, worker: TrainWorker, step: int, events: Events) -> None:
        self.roles.supply_validation(step, worker)
        if interrupted() or not (metrics := worker.evaluate()):
            return
        if self.prediction:
            try:
                if not (metrics := self.prediction.add_scores(metrics, worker)):
                    return
            except (MetricError, UsageError):  # A faulty metric must not cost the steps since the last checkpoint.
                self._save(worker, step)
                worker.finish_saving()
                raise
        self.display.evaluation(line := self.record.add_evaluation(metrics))
        events.after_evaluation(line)

    def _save(self, worker: TrainWorker, step: int) -> int:
        """Training goes on as soon as the ranks have a copy. `_receive` commits the checkpoint."""
        if self.record.has_learned_nothing:  # A checkpoint would be mistaken for a trained model.
            return step
        self._check_replicas(worker, f"after step {step}")
        worker.finish_saving()  # Copies would otherwise pile up in host memory.
        worker.save(self.record.begin_checkpoint(step))
        return step

    def _receive(self, rank: int, message: object) -> None:
        match message:
            case StepMetrics():
                self.display.step(message, self.record.add_step(message))
            case SavedFiles() if committed := self.record.add_saved_files(message):
                self.display.line("checkpoint", str(committed))
            case PaceSample():
                for slow in self._watch.add(message):
                    with suppress(OSError):  # The driver's log may be on a full disk.
                        print(slow.summary, flush=True)
                    self.terminal.notice(slow.summary)
            case Notice(text):
                self.terminal.notice(text)

    def _ask_ranks_to_stop(self, number: int) -> None:
        RayHelper.interrupt()
        # A thread prints it, since this signal handler may have interrupted the terminal's own writing.
        text = "Saving at the end of this step, and then stopping. A second signal stops at once."
        threading.Thread(target=self.terminal.notice, args=(text,), daemon=True).start()

    def _check_nodes(self, worker: TrainWorker) -> None:
        job = self.record.job
        if self.timeout is None or job.placement.ranks > 1:
            stores = tuple(store.path for store in (job.data.train, job.data.validation) if store)
            needs = NodeRequirements(job.source, stores[0].parent, stores, job.start.weights)
            judge_nodes(list(filter(None, cast(list[NodeReport | None], worker.check_node(needs)))), needs)

    def _check_replicas(self, worker: TrainWorker, when: str) -> None:
        """Ranks whose models differ would hang, or worse, train on in silence."""
        if self.record.job.placement.ranks > 1 and len(set(worker.digest_model())) > 1:
            worker.finish_saving()
            difference = first_difference(cast(list[list[str]], worker.describe_model()), when)
            assert difference is not None
            out_of_step(difference.summary, difference.suspects, difference.evidence, role=ROLE)
