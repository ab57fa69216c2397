"""Gives a `ReferenceTask` its reference's log-probabilities, and what it takes from the other rows of a step.

Every forward pass here goes through the engine, and fillers run too, so all ranks issue the same collectives.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch

from swift.llm.checkpoint.reference_table import ReferenceTable
from swift.llm.data.batching.loader import BatchLoader
from swift.llm.data.batching.micro_batch import BatchRows, MicroBatch, StepBatches, map_tensors
from swift.llm.data.batching.step_plan import Capacity
from swift.llm.data.store.row_store import RowStore
from swift.llm.model.adapters.lora import adapter_turned_off
from swift.llm.model.objective import Objective
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import Engine
from swift.llm.tasks.base import LogProbabilities, ReferenceTask


def _summed(outputs: LogProbabilities, rows: BatchRows) -> torch.Tensor:
    return rows.sum(outputs.target_logprobs)


@dataclass(frozen=True)
class StepScorer:
    objective: Objective
    engine: Engine
    parallel: ParallelContext

    @torch.no_grad()
    def own_rows(self, step: StepBatches, score: Callable[[Any, BatchRows], torch.Tensor] = _summed) -> torch.Tensor:
        """Returns a value for each of the step's rows and roles, which is zero for the rows of other ranks."""
        self.objective.eval()
        device = self.parallel.device
        scores = torch.zeros(len(step.rows), len(step.totals.trained_by_role), device=device)
        for batch in step.micro_batches:
            outputs = LogProbabilities(*self.engine.forward(batch, returns="outputs"))
            if batch.rows:
                scores[step.places_of(batch.rows)] = score(outputs, map_tensors(batch.rows, lambda one: one.to(device)))
        return scores

    def fill(self, table: ReferenceTable, loader: BatchLoader, steps: list[int], progress: Callable[[], None]) -> None:
        """Takes the model as it now is for the reference. Values that are known already stay as they are."""
        known = table.of(loader.store)
        for step in loader.batches(steps):
            scores = self.parallel.sum_over_rows(self.own_rows(step)).cpu().numpy()
            known[step.rows] = np.where(np.isnan(known[step.rows]), scores, known[step.rows])
            progress()


@dataclass(frozen=True)
class ResidentReference:
    """A frozen model beside the policy. It has its own loader, since it may need another layout of the rows."""

    scorer: StepScorer
    loader: BatchLoader

    def scores(self, store: RowStore, step: StepBatches, capacity: Capacity) -> torch.Tensor:
        """It takes the policy's `capacity`, which a restart keeps, so that its sums are rounded alike afterwards."""
        capacity = replace(self.loader.capacity, tokens=capacity.tokens, rows=capacity.rows)
        batches = replace(self.loader, store=store, capacity=capacity).of_rows(0, step.rows)
        return self.scorer.parallel.sum_over_rows(self.scorer.own_rows(batches))


@dataclass(frozen=True)
class ReferenceSteps:
    """The `StepSource` of a `ReferenceTask`. With no `table` or `resident`, the reference is the adapter turned off."""

    task: ReferenceTask
    scorer: StepScorer
    table: ReferenceTable | None
    loader: BatchLoader
    companions: RowStore | None
    resident: ResidentReference | None = None

    def batches(self, steps: range) -> Iterator[StepBatches]:
        with ExitStack() as stack:
            own: Any = stack.enter_context(closing(self.loader.batches(steps)))
            others: Any = repeat(None)
            if self.companions:
                others = stack.enter_context(closing(replace(self.loader, store=self.companions).batches(steps)))
            for step, other in zip(own, others, strict=False):
                yield self._with_scores(step, other)

    def _with_scores(self, step: StepBatches, companions: StepBatches | None) -> StepBatches:
        gather, from_step = self.scorer.parallel.sum_over_rows, None
        reference = self._reference(self.loader.store, step, whole=self.task.scores_step and not companions)
        if self.task.scores_step:
            policy = gather(self.scorer.own_rows(companions or step, self.task.policy_scores))
            if companions and self.companions:
                from_step = self.task.from_step(policy, self._reference(self.companions, companions, whole=True))
            else:
                from_step = self.task.from_step(policy, reference)

        def completed(batch: MicroBatch) -> MicroBatch:
            if (rows := batch.rows) is None:
                return batch
            places = step.places_of(rows)
            rows = replace(rows, reference=reference[places])
            return replace(batch, rows=rows if from_step is None else replace(rows, from_step=from_step[places]))

        return replace(step, micro_batches=list(map(completed, step.micro_batches)))

    def _reference(self, store: RowStore, step: StepBatches, whole: bool) -> torch.Tensor:
        """Unless `whole` is set, only this rank's rows need their values, and no rank waits for another."""
        if self.table:
            return torch.from_numpy(self.table.of(store)[step.rows]).to(self.scorer.parallel.device)
        if self.resident:
            return self.resident.scores(store, step, self.loader.capacity)
        with adapter_turned_off(self.scorer.objective.model):
            scores = self.scorer.own_rows(step)
        return self.scorer.parallel.sum_over_rows(scores) if whole else scores
