"""Runs plug-ins' callbacks on every rank. What a callback asks for on any rank, all ranks do."""

import inspect
import math
import os
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerControl, TrainerState

from swift.callbacks import TrainerCallback
from swift.config.errors import UsageError
from swift.llm.model.objective import Objective
from swift.llm.model.ordinary_forward import ordinary_forward
from swift.llm.parallel.context import ParallelContext
from swift.llm.train.callback_events import chosen_callbacks, events_of
from swift.llm.train.job import Job
from swift.llm.train.metrics import StepMetrics

_REQUESTS = ("should_training_stop", "should_save", "should_evaluate", "should_log")


class Callbacks:
    """All ranks call every method, in the same order. `flags` and `history` are those of the run so far."""

    def __init__(
        self,
        job: Job,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        parallel: ParallelContext,
        flags: Mapping[str, Any],
        history: list[dict[str, Any]],
        note: Callable[[str], None],
    ) -> None:
        self._job, self._objective, self._parallel, self._note = job, objective, parallel, note
        place = {"process_index": parallel.rank, "world_size": parallel.size, "device": parallel.device}
        self._args = SimpleNamespace(**{**flags, **place, "greater_is_better": job.saving.prefers_greater})
        self._state = _initial_state(job, parallel, history)
        tokenizer = job.source.tokenizer()
        self._given = {"model": objective.model, "optimizer": optimizer, "processing_class": tokenizer}
        trainer = SimpleNamespace(args=self._args, state=self._state, tokenizer=tokenizer, **self._given)
        self._callbacks = [_built(one, self._args, trainer) for one in chosen_callbacks(job.callbacks)]
        # In a group of its own, the vote cannot pair up with a collective that a callback issues on some ranks only.
        self._group = parallel.new_group("callbacks")
        self._requests: set[str] = set()
        self.seconds_in_steps = 0.0  # This leaves out the votes, in which ranks wait for each other.

    def before_step(self, step: int) -> None:
        if step == self._job.first_step + 1 or (step - 1) % self._job.schedule.steps_per_epoch == 0:
            self.fire("on_epoch_begin")
        self.fire("on_step_begin")

    def after_step(self, metrics: StepMetrics) -> None:
        state, schedule = self._state, self._job.schedule
        state.global_step, state.epoch = metrics.step, metrics.step / schedule.steps_per_epoch
        self.fire("on_step_end", loss=metrics.loss)
        is_last = metrics.step == schedule.steps or "should_training_stop" in self._requests
        if is_last or metrics.step % schedule.steps_per_epoch == 0:
            self.fire("on_epoch_end")

    @property
    def has_requests(self) -> bool:
        """Whether a callback waits for the driver to save, validate, log or stop."""
        return bool(self._requests)

    def tell(self, event: str | None, state: Mapping[str, Any], **details: Any) -> frozenset[str]:
        """Fires an event that only the driver knows of. Returns what was asked for since the last call."""
        vars(self._state).update(state)
        if event == "on_log":
            self._state.log_history.append(details["logs"])
        if event:
            self.fire(event, **details)
        requests, self._requests = frozenset(self._requests), set()
        return requests

    def fire(self, event: str, **details: Any) -> None:
        if event not in self._job.events:
            return
        control, started = TrainerControl(), time.perf_counter()
        with ordinary_forward(self._objective):
            for callback in self._callbacks:
                if event in events_of(callback):
                    self._note(f"running {type(callback).__name__}.{event}")
                    returned = getattr(callback, event)(self._args, self._state, control, **self._given, **details)
                    control = returned if isinstance(returned, TrainerControl) else control
                    if control.should_epoch_stop:
                        raise UsageError(f"{type(callback).__name__}.{event} sets should_epoch_stop, which is absent.")
        if event in ("on_step_begin", "on_step_end"):
            self.seconds_in_steps += time.perf_counter() - started
        self._note(f"after the callbacks' {event}")
        votes = torch.tensor([int(bool(getattr(control, name))) for name in _REQUESTS], device=self._parallel.device)
        if self._group is not None:
            dist.all_reduce(votes, group=self._group)
        self._requests |= {name for name, count in zip(_REQUESTS, votes.tolist(), strict=True) if count}
        self._note("")


def _built(registered: Any, args: Any, trainer: Any) -> Any:
    if not isinstance(registered, type):
        return registered
    parameters = inspect.signature(registered).parameters
    return registered(args, trainer) if issubclass(registered, TrainerCallback) and parameters else registered()


def _initial_state(job: Job, parallel: ParallelContext, history: list[dict[str, Any]]) -> TrainerState:
    schedule = job.schedule
    return TrainerState(
        epoch=job.first_step / schedule.steps_per_epoch,
        global_step=job.first_step,
        max_steps=schedule.steps,
        logging_steps=schedule.log_every,
        eval_steps=schedule.evaluate_every or 0,
        save_steps=schedule.save_every or 0,
        num_train_epochs=math.ceil(schedule.steps / schedule.steps_per_epoch),
        log_history=list(history),
        is_world_process_zero=parallel.rank == 0,
        is_local_process_zero=parallel.size == 1 or os.environ["LOCAL_RANK"] == "0",
    )
