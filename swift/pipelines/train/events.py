"""The driver's side of callbacks: it tells the ranks of logs, validations and saves, and learns what they ask for."""

from typing import Any

from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.train.worker import TrainWorker


class Events:
    """Without callbacks, it never calls the ranks."""

    def __init__(self, record: RunRecord, worker: TrainWorker) -> None:
        self._record, self._worker, self._wanted = record, worker, record.job.events
        self._lines_told = len(record.log.history)
        self._requests: set[str] = set()
        if self._wanted:
            worker.start_callbacks(record.flags(), record.log.history)
        self.tell("on_init_end")
        self.tell("on_train_begin")

    @property
    def wants_stop(self) -> bool:
        return "should_training_stop" in self._requests

    def takes(self, request: str) -> bool:
        """Returns whether a callback has asked for this, and forgets that it did."""
        asked = request in self._requests
        self._requests.discard(request)
        return asked

    def next_after(self, step: int) -> int:
        """The step after which the ranks must next hear from the driver."""
        schedule = self._record.job.schedule
        return schedule.log_after(step) if "on_log" in self._wanted else schedule.steps

    def after_steps(self) -> bool:
        """Returns whether the ranks had paused for a callback."""
        asked = self.tell(None)
        if self.takes("should_log"):
            self._record.log.flush()
        self._tell_lines()
        return asked

    def after_evaluation(self, line: dict[str, Any]) -> None:
        self._tell_lines()
        self.tell("on_evaluate", metrics=line)

    def after_save(self) -> None:
        if "on_save" in self._wanted:  # The callback may read the checkpoint.
            self._worker.finish_saving()
            self.tell("on_save")
            self.takes("should_save")

    def tell(self, event: str | None, **details: Any) -> bool:
        if not self._wanted:
            return False
        best = self._record.best_checkpoint
        state = {"best_metric": self._record.best_metric, "best_model_checkpoint": best and str(best)}
        self._requests |= (asked := self._worker.tell_callbacks(event, state, details))
        return bool(asked)

    def _tell_lines(self) -> None:
        lines, self._lines_told = self._record.log.history[self._lines_told :], len(self._record.log.history)
        for line in lines:
            self.tell("on_log", logs=line)
