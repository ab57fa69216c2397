"""The workers that run beside the trainer, such as a rollout engine or a reward model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from swift.config.errors import SwiftError
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.worker import TrainWorker
from swift.ray import GroupError, Restarts, interrupted

T = TypeVar("T")


class Role(Protocol):
    """A class that subclasses this. Its methods run on the driver, and call workers whose group is its `name`."""

    @property
    def name(self) -> str: ...

    def check(self) -> None:
        """May refuse the role's flags, before anything is started. `--dry_run` calls this too."""
        return

    def start(self, record: RunRecord, terminal: Terminal) -> None:
        """Builds the role's workers. It is called again after they have failed, while all other roles live on."""

    def supply(self, step: int, trainer: TrainWorker) -> int | None:
        """Produces what the task's `StepSource` reads for `step`, and returns the last step that can now be trained.

        The trainer's ranks wait outside any collective meanwhile. After a restart, a step may be asked for again.
        A role that sets no limit returns None, and one that gives up because of `interrupted()` an earlier step.
        """
        return None

    def supply_validation(self, step: int, trainer: TrainWorker) -> None:
        """The same for the validation after `step`."""
        return

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Roles:
    roles: Sequence[Role]
    restarts: Restarts
    record: RunRecord
    terminal: Terminal

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for role in self.roles:
                stack.callback(role.stop)
                role.start(self.record, self.terminal)
            yield

    def supply(self, step: int, trainer: TrainWorker) -> int:
        lasts = [self.record.job.schedule.steps]
        for role in self.roles:
            if (last := self._restarting(partial(role.supply, step, trainer), step)) is not None:
                if last < step and not interrupted():
                    raise SwiftError(f"The role {role.name!r} was asked for step {step}, but supplied only {last}.")
                lasts.append(last)
        return min(lasts)

    def supply_validation(self, step: int, trainer: TrainWorker) -> None:
        for role in self.roles:
            self._restarting(partial(role.supply_validation, step, trainer), step)

    def _restarting(self, work: Callable[[], T], step: int) -> T:
        """One role's work may call on another, so whichever has failed is started again."""
        failed = None
        while True:
            try:
                if failed:
                    failed.start(self.record, self.terminal)
                return work()
            except GroupError as error:
                if (failed := next((role for role in self.roles if role.name == error.role), None)) is None:
                    raise
                self.restarts.recover(error, step)
