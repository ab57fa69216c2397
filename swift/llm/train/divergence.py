"""Steps whose gradients were not finite, and the checkpoints from before them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from swift.config.errors import SwiftError
from swift.llm.checkpoint.format import Checkpoint, step_of

ADVICE = "Lower --learning_rate, use bfloat16 or float32 in place of float16, or check the model's weights."
FINITE_STEPS_TO_RECOVER = 3


class DivergedError(SwiftError):
    """Step after step has gradients that are not finite."""


@dataclass(frozen=True)
class NonFiniteSteps:
    """The non-finite steps since the run last recovered. A diverging run often has a finite step among the others."""

    steps: tuple[int, ...] = ()

    @classmethod
    def at(cls, checkpoint: Checkpoint | None) -> Self:
        if checkpoint is None:
            return cls()
        last, in_a_row = checkpoint.state.global_step, checkpoint.state.skipped_in_a_row
        return cls(tuple(checkpoint.job.non_finite_steps or range(last - in_a_row + 1, last + 1)))

    def after(self, step: int, finite: bool) -> Self:
        if not finite:
            return type(self)((*self.steps, step))
        return type(self)() if self.steps and step - self.steps[-1] >= FINITE_STEPS_TO_RECOVER else self

    def last_finite(self, step: int) -> int:
        """The last step up to this one that was applied, or 0."""
        while step in self.steps:
            step -= 1
        return step

    def checkpoints_before(self, checkpoints: Sequence[Path]) -> list[Path]:
        """The last checkpoint before the first non-finite step, and the last one before the latest series of them."""
        limits = (self.steps[0] - 1, self.last_finite(self.steps[-1])) if self.steps else ()
        earlier = ([path for path in checkpoints if step_of(path) <= limit] for limit in limits)
        return list(dict.fromkeys(max(paths, key=step_of) for paths in earlier if paths))
