"""The steps of training. All ranks run every one of them, so none waits for a rank that never arrives."""

import gc
import logging
import os
import threading
import time
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

import swift.ray
from swift.llm.checkpoint.background_writer import BackgroundWriter
from swift.llm.checkpoint.reference_table import ReferenceTable
from swift.llm.data.store.row_store import RowStore
from swift.llm.data.stream.chunks import Chunk
from swift.llm.parallel import replicas
from swift.llm.train.job import Job
from swift.llm.train.metrics import RankChoices, StepMetrics, ValidationMetrics
from swift.llm.train.node_check import NodeReport, NodeRequirements, inspect_node
from swift.llm.train.online.experience import Experience
from swift.pipelines.launch import ROLE
from swift.pipelines.train.pace_meter import PaceMeter
from swift.pipelines.train.questions import ValidationQuestions
from swift.ray import RayHelper, signals
from swift.system.memory_files import MemoryFile

if TYPE_CHECKING:
    from swift.llm.train.online.trainer import OnlineTrainer
    from swift.llm.train.trainer import Trainer

_SECONDS_FOR_A_SAVE = 3.0  # A checkpoint that is being written gets this long before a rank's error is reported.


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class SnapshotReport:
    refusal: str | None
    state: dict[str, Any]  # These are the fields of `TrainerState` that only ranks know.
    seconds_to_refill: float


class _NoticesToDriver(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        swift.ray.send(Notice(record.getMessage()))


@RayHelper.worker(group=ROLE)
class TrainWorker:
    def __init__(self) -> None:
        self.trainer: Trainer
        self._doing = ""
        if swift.ray.in_rank():
            logging.getLogger("swift.llm").addHandler(_NoticesToDriver(logging.WARNING))
            signals.survive_job_sigterm()

    @RayHelper.function(group=ROLE)
    def check_node(self, needs: NodeRequirements) -> NodeReport | None:
        """Only a node's first rank looks, so a hub model is downloaded once."""
        return inspect_node(swift.ray.node_name(), needs) if os.environ["LOCAL_RANK"] == "0" else None

    @RayHelper.function(group=ROLE)
    def load(self, job: Job, timeout: float | None = None) -> None:
        # The driver has no use for these slow imports.
        from swift.llm.train.online.trainer import OnlineTrainer
        from swift.llm.train.trainer import Trainer

        self.trainer = (OnlineTrainer if job.rollouts else Trainer)(job, self._note_reading, timeout)
        self._writer = BackgroundWriter(self.trainer.parallel.rank, swift.ray.send)
        self._pace = PaceMeter(self.trainer)

    @RayHelper.function(group=ROLE)
    def digest_model(self) -> str:
        return replicas.digest(self.describe_model())

    @RayHelper.function(group=ROLE)
    def describe_model(self) -> list[str]:
        return replicas.describe(self.trainer.model)

    @RayHelper.function(group=ROLE, collect="first")
    def prepare(self) -> RankChoices:
        return self.trainer.prepare()

    @RayHelper.function(group=ROLE, collect="first")
    def log_model_info(self) -> str:
        from swift.llm.model.parameters import count_parameters

        info = str(count_parameters(self.trainer.model))
        print(f"{self.trainer.model}\n{info}\n{self.trainer.objective.path}", flush=True)
        return info

    @RayHelper.function(group=ROLE, collect="first")
    def score_reference(self, steps: list[list[int]]) -> ReferenceTable:
        self._doing = "computing the reference model's log-probabilities"
        self._note_reading("")
        table, self._doing = self.trainer.score_reference(steps, swift.ray.progress), ""
        return table

    @RayHelper.function(group=ROLE, collect="first")
    def train(self, until: int, seconds: float) -> int:
        """Returns the step reached, which is an earlier one when the time is up or the job is asked to stop."""
        self._note_step(self.trainer.loop.step + 1)
        due = time.monotonic() + seconds
        try:
            with self._pace.during_steps():
                step = self.trainer.train(
                    until, self._report, lambda: swift.ray.interrupted() or time.monotonic() >= due
                )
        except Exception:
            with suppress(Exception):
                self._writer.wait(_SECONDS_FOR_A_SAVE)
            raise
        self._doing = ""
        return step

    @RayHelper.function(group=ROLE, collect="first")
    def evaluate(self) -> ValidationMetrics | None:
        return self.trainer.evaluate(swift.ray.interrupted)

    @RayHelper.function(group=ROLE, collect=lambda shares: None if None in shares else dict(ChainMap(*shares)))
    def predict(self, questions: ValidationQuestions) -> dict[int, dict[str, Any]] | None:
        """Returns the result lines by row, or None if the job is asked to stop."""
        from swift.pipelines.train.generation import answer_rows

        self._doing = "answering the validation rows"
        self._note_reading("")
        lines, self._doing = answer_rows(self.trainer, questions, self._note_reading), ""
        return lines

    @RayHelper.function(group=ROLE)
    def start_callbacks(self, flags: dict[str, Any], history: list[dict[str, Any]]) -> None:
        self.trainer.start_callbacks(flags, history)

    @RayHelper.function(group=ROLE, collect="first")
    def tell_callbacks(self, event: str | None, state: dict[str, Any], details: dict[str, Any]) -> frozenset[str]:
        assert self.trainer.loop.callbacks is not None
        return self.trainer.loop.callbacks.tell(event, state, **details)

    @RayHelper.function(group=ROLE)
    def export_weights(self, folder: Path, as_published: bool) -> None:
        swift.ray.note("writing the weights for the rollout engines")
        self._online.export(folder, as_published, swift.ray.progress)

    @RayHelper.function(group=ROLE)
    def leave_the_gpu(self, with_model: bool, with_optimizer: bool) -> None:
        self._writer.wait(0)
        self._online.leave_the_gpu(with_model, with_optimizer)

    @RayHelper.function(group=ROLE)
    def return_to_the_gpu(self) -> None:
        self._online.return_to_the_gpu()

    @RayHelper.function(group=ROLE, collect=lambda shares: dict(ChainMap(*shares)))
    def score_completions(
        self, store: RowStore, rows: NDArray[np.int64], by_reference: bool
    ) -> dict[int, NDArray[np.float32]]:
        self._doing = f"computing the {'reference' if by_reference else 'policy'}'s log-probabilities"
        self._note_reading("")
        scores, self._doing = self._online.score(store, rows, by_reference, swift.ray.progress), ""
        return scores

    @RayHelper.function(group=ROLE)
    def take_experience(self, experience: Experience, for_validation: bool) -> None:
        self._online.take(experience, for_validation)

    @RayHelper.function(group=ROLE, collect="first")
    def take_chunk(self, chunk: Chunk) -> str | None:
        return self.trainer.take_chunk(chunk)

    @RayHelper.function(group=ROLE)
    def save(self, staging: Path) -> None:
        self._writer.start(self.trainer.copy_state(), staging)

    @RayHelper.function(group=ROLE)
    def finish_saving(self) -> None:
        self._writer.wait()

    @RayHelper.function(group=ROLE, collect=max)
    def snapshot_bytes(self) -> int:
        return self.trainer.snapshots().expected_bytes()

    @RayHelper.function(group=ROLE)
    def snapshot(self, files: list[list[MemoryFile]], slot: int) -> SnapshotReport:
        swift.ray.note("taking a snapshot in host memory")
        refusal = self.trainer.snapshots().write(files, slot)
        return SnapshotReport(refusal, self.trainer.own_state(), self.trainer.waits.seconds_to_refill)

    @RayHelper.function(group=ROLE)
    def unload(self) -> None:
        self.trainer.close()
        del self.trainer
        gc.collect()  # Hooks tie a model into cycles, and the next model may need its memory.

    @property
    def _online(self) -> "OnlineTrainer":
        return cast("OnlineTrainer", self.trainer)

    def _report(self, metrics: StepMetrics) -> None:
        self._writer.wait(0)  # A full disk ends the job now, and not at the next save.
        with suppress(OSError):
            print(metrics, flush=True)
        swift.ray.progress()
        self._note_step(metrics.step + 1)
        if self.trainer.parallel.rank == 0:
            swift.ray.send(metrics)
        if sample := self._pace.after_step(metrics.seconds):
            swift.ray.send(sample)

    def _note_step(self, step: int) -> None:
        self._doing = f"training step {step}"
        swift.ray.note(self._doing)

    def _note_reading(self, text: str) -> None:
        """Each thread has one note, and the main thread's must keep naming the step."""
        on_main = threading.current_thread() is threading.main_thread()
        swift.ray.note(", ".join(filter(None, [self._doing if on_main else "", text])))
