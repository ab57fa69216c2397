"""What happens at which step: the learning rate, logging, validation and saving. All are functions of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from swift.config.errors import UsageError
from swift.config.train import TrainArguments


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

    @classmethod
    def of(cls, args: TrainArguments, steps_per_epoch: int, validates: bool) -> "Schedule":
        steps = args.max_steps if args.max_steps > 0 else _ceil(args.num_train_epochs * steps_per_epoch)
        steps = min(steps, (args.max_epochs or steps) * steps_per_epoch)

        def in_steps(interval: float) -> int:
            return _ceil(interval * steps if interval < 1 else interval)

        def every(strategy: str, interval: float) -> int | None:
            return {"no": None, "epoch": steps_per_epoch, "steps": in_steps(interval)}[strategy]

        # Validation data is never left unused just because nothing is saved.
        follows_saves = "steps" if args.eval_steps or args.save_strategy == "no" else args.save_strategy
        evaluate_every = every(args.eval_strategy or follows_saves, args.eval_steps or args.save_steps)
        return cls(
            steps=steps,
            steps_per_epoch=steps_per_epoch,
            log_every=in_steps(args.logging_steps),
            evaluate_every=evaluate_every if validates else None,
            save_every=every(args.save_strategy, args.save_steps) or (steps if args.save_minutes else None),
            evaluates_saves=bool(validates and evaluate_every and args.early_stop_interval),
        )

    def logs(self, step: int) -> bool:
        return step == 1 or self._is_due(step, self.log_every)

    def pause_after(self, step: int) -> Pause:
        intervals = filter(None, (self.evaluate_every, self.save_every, self.steps))
        step = min((step // every + 1) * every for every in intervals)
        save = self._is_due(step, self.save_every)
        return Pause(step, self._is_due(step, self.evaluate_every) or (save and self.evaluates_saves), save)

    def _is_due(self, step: int, every: int | None) -> bool:
        return every is not None and (step % every == 0 or step == self.steps)


def learning_rates(args: TrainArguments, steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1. Having no state, it needs no place in a checkpoint."""
    import torch
    from transformers import get_scheduler

    peak, options = args.peak_learning_rate, dict(args.lr_scheduler_kwargs or {})
    if options and args.lr_scheduler_type in ("constant", "constant_with_warmup"):
        raise UsageError(f"--lr_scheduler_type {args.lr_scheduler_type} takes no --lr_scheduler_kwargs.")
    try:
        scheduler = get_scheduler(
            args.lr_scheduler_type,
            torch.optim.SGD([torch.zeros(())], lr=peak),
            num_warmup_steps=args.warmup_steps or math.ceil(args.warmup_ratio * steps),
            num_training_steps=steps,
            scheduler_specific_kwargs={name: _number(value) for name, value in options.items()},
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(
            f"--lr_scheduler_type {args.lr_scheduler_type} does not work with --lr_scheduler_kwargs {options}: {error}"
        ) from None
    return lambda step: peak * float(scheduler.lr_lambdas[0](step - 1))


def _number(value: object) -> object:
    """YAML files give numbers as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _ceil(value: float) -> int:
    return max(1, math.ceil(round(value, 9)))  # 0.07 * 100 is a hair above 7
