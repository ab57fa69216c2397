"""The steps of fine-tuning. All ranks run every one of them, so none can wait for another in vain."""

import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import swift.ray
from swift.llm.train import replicas
from swift.llm.train.job import Job
from swift.llm.train.metrics import Choices, EvalMetrics, StepMetrics
from swift.pipelines.launch import ROLE
from swift.ray import RayHelper

if TYPE_CHECKING:
    from swift.llm.train.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Notice:
    text: str


class _NoticesToDriver(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        swift.ray.send(Notice(record.getMessage()))


@RayHelper.worker(group=ROLE)
class SftWorker:
    def __init__(self) -> None:
        self.trainer: Trainer
        self._doing = ""
        if swift.ray.in_rank():
            logging.getLogger("swift.llm").addHandler(_NoticesToDriver(logging.WARNING))

    @RayHelper.function(group=ROLE)
    def load(self, job: Job) -> None:
        from swift.llm.train.trainer import Trainer  # the driver has no use for these slow imports

        self.trainer = Trainer(job, self._note_reading)

    @RayHelper.function(group=ROLE)
    def digest_model(self) -> str:
        return replicas.digest(self.describe_model())

    @RayHelper.function(group=ROLE)
    def describe_model(self) -> list[str]:
        return replicas.describe(self.trainer.model)

    @RayHelper.function(group=ROLE, collect="first")
    def prepare(self) -> Choices:
        return self.trainer.prepare()

    @RayHelper.function(group=ROLE, collect="first")
    def log_model_info(self) -> str:
        from swift.llm.model.counts import count_parameters

        info = str(count_parameters(self.trainer.model))
        print(f"{self.trainer.model}\n{info}\n{self.trainer.objective.path}", flush=True)
        return info

    @RayHelper.function(group=ROLE)
    def train(self, until: int) -> None:
        self._note_step(self.trainer.loop.step + 1)
        self.trainer.train(until, self._report)
        self._doing = ""

    @RayHelper.function(group=ROLE, collect="first")
    def evaluate(self) -> EvalMetrics:
        return self.trainer.evaluate()

    @RayHelper.function(group=ROLE, collect="first")
    def save(self, folder: Path) -> dict[str, Any]:
        return self.trainer.save(folder)

    @RayHelper.function(group=ROLE)
    def unload(self) -> None:
        self.trainer.engine.close()
        del self.trainer

    def _report(self, metrics: StepMetrics) -> None:
        print(metrics, flush=True)
        swift.ray.progress()
        self._note_step(metrics.step + 1)
        if self.trainer.world.rank == 0:
            swift.ray.send(metrics)

    def _note_step(self, step: int) -> None:
        self._doing = f"training step {step}"
        swift.ray.note(self._doing)

    def _note_reading(self, text: str) -> None:
        """Each thread has one note, and the main thread's must keep naming the step."""
        on_main = threading.current_thread() is threading.main_thread()
        swift.ray.note(", ".join(filter(None, [self._doing if on_main else "", text])))
