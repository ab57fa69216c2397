"""What ranks report, and the lines of `logging.jsonl` that are made of it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from statistics import fmean
from typing import Any

from swift.config.errors import UsageError
from swift.llm.train.schedule import Schedule


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    seconds: float
    peak_bytes: int = 0
    utilization: float = math.nan  # This is the model FLOPs utilization, as a share of the GPUs' peak.
    task_metrics: Mapping[str, float] = field(default_factory=dict)
    shared_tokens: int = 0
    """How many of `tokens` were not computed, since they were shared."""

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)

    def to_json(self) -> dict[str, Any]:
        values = asdict(self) | dict(self.task_metrics)
        return {name: _finite(value) for name, value in values.items() if name != "task_metrics"}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "StepMetrics":
        values: dict[str, Any] = {name: math.nan if value is None else value for name, value in saved.items()}
        own = {one.name: values.pop(one.name) for one in fields(cls) if one.name in values}
        return cls(**own, task_metrics=values)


@dataclass(frozen=True)
class RankChoices:
    """What the ranks chose once the model was on their devices: the micro-batch size and the fast paths."""

    tokens_per_micro_batch: int
    checkpointed_layers: int
    layers: int
    padded: bool
    kernel: str
    compiled: bool
    shares_prefixes: bool
    why_not_shared: str | None
    """This is None where prefixes are shared, and where the user turned that off."""
    mlp_tiles: int = 1
    offloads_activations: bool = False


@dataclass(frozen=True)
class ValidationMetrics:
    step: int
    loss: float
    seconds: float
    task_metrics: Mapping[str, float]

    def named(self, name: str) -> float:
        """Ignores letter case, as --metric_for_best_model does."""
        values = {"loss": self.loss, **self.task_metrics}
        if (key := next((key for key in values if key.lower() == name), None)) is None:
            raise UsageError(f"--metric_for_best_model {name} is none of the validation's: {', '.join(values)}.")
        return values[key]


def step_line(window: list[StepMetrics], schedule: Schedule, elapsed: float) -> dict[str, Any]:
    """Sums up the steps since the last line: the mean of their losses, and the last one's norm and rate."""
    last = window[-1]
    applied = [metrics for metrics in window if not metrics.skipped]
    seconds = fmean(metrics.seconds for metrics in window)
    line = {
        "loss": _finite(fmean(metrics.loss for metrics in applied)) if applied else None,
        "grad_norm": _finite(last.grad_norm),
        "learning_rate": last.learning_rate,
        **{
            name: _mean([metrics.task_metrics.get(name, math.nan) for metrics in applied]) for name in last.task_metrics
        },
        **_position(last.step, schedule),
        "elapsed_time": duration(elapsed),
        "remaining_time": duration(seconds * (schedule.steps - last.step)),
        "train_speed(s/it)": round(seconds, 6),
        "tokens_per_second": round(fmean(metrics.tokens for metrics in window) / seconds, 1),
        "shared_tokens": round(sum(one.shared_tokens for one in window) / sum(one.tokens for one in window), 4),
        "memory(GiB)": round(last.peak_bytes / 2**30, 2),
    }
    if math.isfinite(last.utilization):
        line["mfu"] = round(fmean([metrics.utilization for metrics in window], [m.seconds for m in window]), 4)
    return line | ({"skipped_steps": len(window) - len(applied)} if len(applied) < len(window) else {})


def eval_line(metrics: ValidationMetrics, schedule: Schedule) -> dict[str, Any]:
    return {
        "eval_loss": _finite(metrics.loss),
        **{f"eval_{name}": _finite(value) for name, value in metrics.task_metrics.items()},
        "eval_runtime": round(metrics.seconds, 4),
        **_position(metrics.step, schedule),
    }


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes}m {seconds}s" if hours else f"{minutes}m {seconds}s" if minutes else f"{seconds}s"


def _position(step: int, schedule: Schedule) -> dict[str, Any]:
    epoch = round(step / schedule.steps_per_epoch, 6)
    return {"epoch": epoch, "step": step, "global_step/max_steps": f"{step}/{schedule.steps}"}


def _mean(values: list[float]) -> float | None:
    """A step has NaN for a metric that none of its rows reported."""
    known = list(filter(math.isfinite, values))
    return fmean(known) if known else None


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
