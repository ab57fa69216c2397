"""Trains on a loss over a whole step, on all ranks, in the memory of one micro-batch (arXiv 2101.06983).

All outputs are first computed without gradients, and shared. The loss then gives each its gradient, and each
micro-batch runs again to pass that on to the weights. One micro-batch runs only once: it waits, with its graph,
while the ranks exchange their outputs. So a step that fits one micro-batch for each rank costs nothing extra.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from swift.llm.data.batching.micro_batch import MicroBatch, StepBatches, StepTexts, map_tensors
from swift.llm.model.objective import Objective
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import Engine
from swift.llm.tasks.pooling.base import WholeStepTask

_PAIRS_AT_A_TIME = 2**22  # The loss compares this many rows and sequences at once.


@dataclass
class GradientCache:
    task: WholeStepTask
    objective: Objective
    engine: Engine
    parallel: ParallelContext
    observed: list[Tensor] = field(default_factory=list)

    def accumulate(self, step: StepBatches, denominator: float) -> Tensor:
        """Adds the gradient of the step's loss. Returns this rank's share of its sums."""
        batches, texts = step.micro_batches, self._texts(step)
        places = [_places(batch, step, texts) for batch in batches]
        seeds = torch.randint(2**62, (len(batches),)).tolist()  # Both passes must drop the same activations.
        others = []
        for batch, seed in zip(batches[1:], seeds[1:], strict=True):
            torch.manual_seed(seed)
            others.append(self._outputs(batch))
        found: dict[str, Tensor] = {}

        def criterion(own: Tensor, values: Tensor) -> Tensor:
            if not found:
                whole = self._gathered([values.detach(), *others], places, texts).requires_grad_()
                found["sums"] = self._sums(whole, texts)
                found["gradients"] = self.parallel.sum_over_rows(torch.as_tensor(whole.grad))
            return (values[: len(own)] * found["gradients"][own].to(values.device)).sum()

        for batch, own, seed in zip(batches, places, seeds, strict=True):
            torch.manual_seed(seed)
            cached = replace(batch, criterion=partial(criterion, own))
            self.engine.accumulate(cached, batch.weight / denominator, last=batch is batches[-1])
        return found["sums"]

    def evaluate(self, step: StepBatches) -> Tensor:
        batches, texts = step.micro_batches, self._texts(step)
        places = [_places(batch, step, texts) for batch in batches]
        whole = self._gathered(list(map(self._outputs, batches)), places, texts)
        if (observed := self.task.observe(whole, texts)) is not None:
            self.observed.append(observed.cpu())
        return self._sums(whole, texts)

    def summary(self) -> Mapping[str, float]:
        return self.task.summarize(torch.cat(self.observed)) if self.observed else {}

    def _texts(self, step: StepBatches) -> StepTexts:
        assert step.texts is not None
        return map_tensors(step.texts, lambda tensor: tensor.to(self.parallel.device))

    @torch.no_grad()
    def _outputs(self, batch: MicroBatch) -> Tensor:
        return self.engine.forward(batch, returns="outputs")[0]

    def _gathered(self, outputs: list[Tensor], places: list[Tensor], texts: StepTexts) -> Tensor:
        whole = torch.zeros(len(texts.rows), outputs[0].shape[1], device=self.parallel.device)
        for values, own in zip(outputs, places, strict=True):
            whole[own] = values[: len(own)].to(whole.device)
        return self.parallel.sum_over_rows(whole)

    def _sums(self, whole: Tensor, texts: StepTexts) -> Tensor:
        """The ranks share the rows out, and each leaves the gradient of its own in `whole`."""
        rows = torch.arange(len(texts.targets), device=whole.device)[self.parallel.data_rank :: self.parallel.data_size]
        total: Any = 0
        for part in rows.split(max(1, _PAIRS_AT_A_TIME // len(whole))):
            sums = self.task.step_loss(whole, texts, part)
            if whole.requires_grad:
                sums.loss.backward()
            total += self.objective.as_vector(sums).detach()
        return torch.as_tensor(total)


def _places(batch: MicroBatch, step: StepBatches, texts: StepTexts) -> Tensor:
    """Where a micro-batch's sequences stand among those of the step. A filler has none."""
    rows = texts.rows.new_tensor(step.places_of(batch.rows) if batch.rows else [])
    return torch.where(rows[:, None] == texts.rows)[1]
