"""The one place where metrics are written: `logging.jsonl`, the trackers and the plots."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from swift.llm.checkpoint.format import TrainerState
from swift.llm.checkpoint.run_folder import set_aside
from swift.llm.train.metrics import StepMetrics, ValidationMetrics, eval_line, step_line
from swift.llm.train.schedule import Schedule
from swift.llm.train.tracking.trackers import Trackers
from swift.system.files import replacing


class RunLog:
    """`history` holds every line since step 1, across resumes, and `window` the steps that are in no line yet."""

    def __init__(
        self, folder: Path, schedule: Schedule, state: TrainerState, trackers: Trackers, continues_here: bool
    ) -> None:
        self._folder, self._schedule, self._started = folder, schedule, time.monotonic()
        # This many lines are in the earlier run's file.
        self._elsewhere = 0 if continues_here else len(state.log_history)
        self._trackers = trackers
        self._file: TextIO | None = None
        set_aside(folder / "logging.jsonl")
        self.rewind(state)

    def rewind(self, state: TrainerState) -> None:
        """Forgets the steps after `state`, which will be trained again."""
        self._close_file()
        self.step, self.history = state.global_step, list(state.log_history)
        self.window = [StepMetrics.from_json(saved) for saved in state.unlogged_steps]
        with replacing(self._folder / "logging.jsonl") as draft:
            self._file = draft.open("w", encoding="utf-8", buffering=1)
            for line in self.history[self._elsewhere :]:
                self.write(line)
        self._trackers.rewind(self.step)

    def add_step(self, metrics: StepMetrics) -> dict[str, Any] | None:
        """Returns the line that was written, if one was due."""
        self.step = metrics.step
        self.window.append(metrics)
        return self.flush() if self._schedule.logs(metrics.step) else None

    def flush(self) -> dict[str, Any] | None:
        """Writes a line for the steps that are in none yet."""
        if not self.window:
            return None
        window, self.window = self.window, []
        return self._add(step_line(window, self._schedule, time.monotonic() - self._started))

    def add_evaluation(self, metrics: ValidationMetrics) -> dict[str, Any]:
        return self._add(eval_line(metrics, self._schedule))

    def write(self, line: dict[str, Any]) -> None:
        assert self._file is not None
        self._file.write(json.dumps(line, allow_nan=False) + "\n")

    def close(self) -> None:
        self._close_file()
        self._trackers.close()

    def _close_file(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # A full disk has been reported already.
                self._file.close()

    def plot(self) -> None:
        for name in ("loss", "reward") if any("reward" in line for line in self.history) else ("loss",):
            self._plot(name)

    def _plot(self, name: str) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="tight")
        axes = figure.subplots()
        for key, label in ((name, "training"), (f"eval_{name}", "validation")):
            if lines := [line for line in self.history if line.get(key) is not None]:
                axes.plot([line["step"] for line in lines], [line[key] for line in lines], marker=".", label=label)
                axes.legend()
        axes.set(xlabel="step", ylabel=name)
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        (self._folder / "images").mkdir(exist_ok=True)
        figure.savefig(self._folder / "images" / f"train_{name}.png")

    def _add(self, line: dict[str, Any]) -> dict[str, Any]:
        self.history.append(line)
        self.write(line)
        self._trackers.log(line)
        return line
