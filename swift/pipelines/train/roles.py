"""The workers that run beside the trainer, such as a rollout engine or a reward model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from swift.config.errors import SwiftError
from swift.llm.train.job import Job
from swift.pipelines.train.worker import TrainWorker
from swift.ray import GroupError, Restarts


class Role(Protocol):
    """Its methods run on the driver. They build and call `RayHelper` workers whose group is the role's `name`."""

    @property
    def name(self) -> str: ...

    def start(self, job: Job) -> None:
        """Builds the role's workers. It is called again after they have failed, while all other roles live on."""

    def supply(self, step: int, trainer: TrainWorker) -> int:
        """Produces what the task's `StepSource` reads for `step`, and returns the last step that can now be trained.

        The trainer's ranks wait outside any collective meanwhile. After a restart, a step may be asked for again.
        """

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Roles:
    roles: Sequence[Role]
    restarts: Restarts

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        with ExitStack() as stack:
            for role in self.roles:
                stack.callback(role.stop)
                role.start(job)
            yield

    def supply(self, job: Job, step: int, trainer: TrainWorker) -> int:
        return min((self._supply(role, job, step, trainer) for role in self.roles), default=job.schedule.steps)

    def _supply(self, role: Role, job: Job, step: int, trainer: TrainWorker) -> int:
        has_failed = False
        while True:
            try:
                if has_failed:
                    role.start(job)
                if (last := role.supply(step, trainer)) < step:
                    raise SwiftError(f"The role {role.name!r} was asked for step {step}, but supplied only {last}.")
                return last
            except GroupError as error:
                if error.role != role.name:
                    raise
                self.restarts.recover(error, step)
                has_failed = True
