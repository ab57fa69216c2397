"""The one place where metrics are written: `logging.jsonl`, TensorBoard and the loss plot."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from swift.llm.train.metrics import EvalMetrics, StepMetrics, eval_line, step_line
from swift.llm.train.run_folder import set_aside
from swift.llm.train.schedule import Schedule


class RunLog:
    """`history` holds every line since step 1, across resumes, and `window` the steps that are in no line yet."""

    def __init__(
        self,
        folder: Path,
        schedule: Schedule,
        *,
        tensorboard: bool,
        history: Iterable[dict[str, Any]] = (),
        window: Iterable[StepMetrics] = (),
        continues_here: bool = False,
    ) -> None:
        self.history, self.window = list(history), list(window)
        self._folder, self._schedule, self._started = folder, schedule, time.monotonic()
        set_aside(folder / "logging.jsonl")
        self._file = (folder / "logging.jsonl").open("w", encoding="utf-8", buffering=1)
        for line in self.history if continues_here else ():
            self.write(line)
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "runs"), flush_secs=10)

    def add_step(self, metrics: StepMetrics) -> dict[str, Any] | None:
        """Returns the line that was written, if one was due."""
        self.window.append(metrics)
        if not self._schedule.logs(metrics.step):
            return None
        window, self.window = self.window, []
        return self._add(step_line(window, self._schedule, time.monotonic() - self._started))

    def add_evaluation(self, metrics: EvalMetrics) -> dict[str, Any]:
        return self._add(eval_line(metrics, self._schedule))

    def write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line, allow_nan=False) + "\n")

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="tight")
        axes = figure.subplots()
        for key, label in (("loss", "training"), ("eval_loss", "validation")):
            if lines := [line for line in self.history if line.get(key) is not None]:
                axes.plot([line["step"] for line in lines], [line[key] for line in lines], marker=".", label=label)
                axes.legend()
        axes.set(xlabel="step", ylabel="loss")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        (self._folder / "images").mkdir(exist_ok=True)
        figure.savefig(self._folder / "images" / "train_loss.png")

    def _add(self, line: dict[str, Any]) -> dict[str, Any]:
        self.history.append(line)
        self.write(line)
        for key, value in line.items() if self._board else ():
            if isinstance(value, float):
                tag = key.replace("eval_", "eval/") if key.startswith("eval_") else f"train/{key}"
                self._board.add_scalar(tag, value, line["step"])
        return line
