"""What happens at which step: the learning rate, logging, validation and saving. All are functions of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from swift.config.errors import UsageError
from swift.config.values import number_from_text
from swift.llm.train.settings import RateSettings


@dataclass(frozen=True)
class Pause:
    """A step after which training stops for validation or a checkpoint."""

    step: int
    evaluate: bool
    save: bool


@dataclass(frozen=True)
class Schedule:
    steps: int
    steps_per_epoch: int
    log_every: int
    evaluate_every: int | None
    save_every: int | None
    evaluates_saves: bool = False

    def logs(self, step: int) -> bool:
        return step == 1 or self._is_due(step, self.log_every)

    def log_after(self, step: int) -> int:
        return min((step // self.log_every + 1) * self.log_every, self.steps) if step else 1

    def pause_after(self, step: int) -> Pause:
        intervals = filter(None, (self.evaluate_every, self.save_every, self.steps))
        step = min((step // every + 1) * every for every in intervals)
        save = self._is_due(step, self.save_every)
        return Pause(step, self._is_due(step, self.evaluate_every) or (save and self.evaluates_saves), save)

    def _is_due(self, step: int, every: int | None) -> bool:
        return every is not None and (step % every == 0 or step == self.steps)


def learning_rates(settings: RateSettings, steps: int) -> Callable[[int], float]:
    """Returns the rate as a function of the step, counted from 1. It has no state, so checkpoints need not hold it."""
    import torch
    from transformers import get_scheduler

    peak, options = settings.peak_learning_rate, dict(settings.lr_scheduler_kwargs or {})
    kind = settings.lr_scheduler_type
    if options and kind in ("constant", "constant_with_warmup"):
        raise UsageError(f"--lr_scheduler_type {kind} takes no --lr_scheduler_kwargs.")
    try:
        scheduler = get_scheduler(
            kind,
            torch.optim.SGD([torch.zeros(())], lr=peak),
            num_warmup_steps=settings.warmup_steps or math.ceil(settings.warmup_ratio * steps),
            num_training_steps=steps,
            scheduler_specific_kwargs={name: number_from_text(value) for name, value in options.items()},
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        message = f"--lr_scheduler_type {kind} does not work with --lr_scheduler_kwargs {options}: {error}"
        raise UsageError(message) from None
    return lambda step: peak * float(scheduler.lr_lambdas[0](step - 1))
