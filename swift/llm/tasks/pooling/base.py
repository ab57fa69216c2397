"""What the tasks of pooling models share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from swift.config.pooling.spec import PoolingSpec
from swift.llm.tasks.base import Pooled, Sums, Task

if TYPE_CHECKING:
    from torch import Tensor

    from swift.llm.data.batching.loader import BatchLoader, StepSource
    from swift.llm.data.batching.micro_batch import StepTexts


@dataclass(frozen=True, kw_only=True)
class PoolingTask(Task[Pooled]):
    outputs = Pooled

    spec: PoolingSpec

    @property
    def name(self) -> str:
        return self.spec.task_type

    @property
    def template_mode(self) -> str:
        return self.name

    @property
    def pooling(self) -> PoolingSpec:
        return self.spec


@dataclass(frozen=True, kw_only=True)
class WholeStepTask(PoolingTask):
    """Is validated on the outputs of a whole step, from all ranks. If it `spans_rows`, it is trained on them too."""

    @property
    def spans_rows(self) -> bool:
        raise NotImplementedError

    def step_loss(self, values: Tensor, texts: StepTexts, rows: Tensor) -> Sums:
        """Returns the sums of these rows of the step, which may depend on all of `values`."""
        raise NotImplementedError

    def observe(self, values: Tensor, texts: StepTexts) -> Tensor | None:
        """May keep some numbers for each validation row, for `summarize`."""
        return None

    def summarize(self, observed: Tensor) -> Mapping[str, float]:
        """Returns the `step_metrics` of all validation rows."""
        return {}

    def step_source(self, loader: BatchLoader) -> StepSource:
        return replace(loader, lists_texts=True)
