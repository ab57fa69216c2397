"""The training loop. Every rank runs it alike, whatever the task and the engine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from swift.llm.data.batching.loader import StepSource
from swift.llm.data.batching.micro_batch import StepBatches
from swift.llm.model.objective import Objective
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.device_memory import peak_bytes
from swift.llm.parallel.engines.base import Engine
from swift.llm.train.callbacks import Callbacks
from swift.llm.train.divergence import ADVICE, DivergedError
from swift.llm.train.gradient_cache import GradientCache
from swift.llm.train.metrics import StepMetrics, ValidationMetrics

MAX_SKIPPED_IN_A_ROW = 3
_MAX_RESCALES = 40  # This is enough to halve any float16 loss scale down to 1.

Vote = Callable[[], bool]  # It says whether this rank wants to pause. All ranks pause as soon as any does.


def never() -> bool:
    return False


@dataclass
class Loop:
    objective: Objective
    engine: Engine
    parallel: ParallelContext
    learning_rate: Callable[[int], float]
    seed: int
    empty_cache_every: int | None = None
    peak_flops: float | None = None
    step: int = 0
    skipped_in_a_row: int = 0
    callbacks: Callbacks | None = None
    cache: GradientCache | None = None

    def train(self, source: StepSource, until: int, sink: Callable[[StepMetrics], None], wants_pause: Vote) -> None:
        started = time.perf_counter()
        for batches in source.batches(range(self.step + 1, until + 1)):
            if self.callbacks:
                self.callbacks.before_step(batches.step)
            self.step, rate = batches.step, self.learning_rate(batches.step)
            loss, task_metrics, norm, pause = self._update(batches, rate, wants_pause)
            started, before = time.perf_counter(), started
            seconds, memory, tokens = started - before, peak_bytes(self.parallel.device), batches.totals.tokens
            utilization = batches.flops / seconds / self.parallel.size / (self.peak_flops or math.nan)
            speed = tokens, seconds, memory, utilization
            metrics = StepMetrics(self.step, loss, norm, rate, *speed, task_metrics, batches.shared_tokens)
            if self.callbacks:
                self.callbacks.after_step(metrics)
            sink(metrics)
            if self.empty_cache_every and self.step % self.empty_cache_every == 0:
                torch.cuda.empty_cache()
            # The norm is the same on all ranks, so they skip and stop together.
            self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
            if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
                raise DivergedError(
                    f"Gradients were not finite for {self.skipped_in_a_row} steps in a row, up to step {self.step}"
                    f"{', so nothing was learned' if self.skipped_in_a_row >= self.step else ''}. {ADVICE}"
                )
            if pause or (self.callbacks and self.callbacks.has_requests):
                return

    def _update(
        self, batches: StepBatches, rate: float, wants_pause: Vote
    ) -> tuple[float, dict[str, float], float, bool]:
        """Takes one optimizer step. Returns its loss, its metrics, its gradient norm, and whether to pause after it."""
        self.objective.train()
        denominator = self.objective.task.denominator(batches.totals)
        for _ in range(_MAX_RESCALES):
            # Dropout depends on the step and the rank alone, so a resume needs no saved random state.
            seeds = np.random.SeedSequence([self.seed, self.step, self.parallel.rank])
            torch.manual_seed(seeds.generate_state(1)[0])
            sums = self._accumulate(batches, denominator)
            norm = self.engine.step(rate)
            # The vote travels with the metrics, so a step has one reduction of its own.
            sums = self.parallel.sum_over_rows(torch.nn.functional.pad(sums, (0, 1), value=wants_pause()))
            loss, task_metrics = self._means(sums[:-1], denominator)
            # A float16 overflow is no fault of the rows, so they are tried again at the lower scale.
            scale = self.engine.loss_scale
            if math.isfinite(norm) or not (math.isfinite(loss) and scale and scale.scale > 1):
                break
        return loss, task_metrics, norm, bool(sums[-1] > 0)

    def _accumulate(self, batches: StepBatches, denominator: float) -> torch.Tensor:
        if self.cache and self.cache.task.spans_rows:
            return self.cache.accumulate(batches, denominator)
        sums: Any = 0
        for batch in batches.micro_batches:
            last = batch is batches.micro_batches[-1]
            sums += self.engine.accumulate(batch, batch.weight / denominator, last=last) * batch.weight
        return torch.as_tensor(sums)

    @torch.no_grad()
    def evaluate(self, source: StepSource, steps: int, wants_pause: Vote) -> ValidationMetrics | None:
        self.objective.eval()
        sums: Any = 0
        started, denominator = time.perf_counter(), 0.0
        cache = self.cache and replace(self.cache, observed=[])
        for batches in source.batches(range(1, steps + 1)):
            if not self.parallel.all_agree(not wants_pause()):
                return None
            denominator += self.objective.task.denominator(batches.totals)
            if cache:
                sums += cache.evaluate(batches).double()
            else:
                sums += sum(self.engine.forward(batch).double() * batch.weight for batch in batches.micro_batches)
        loss, task_metrics = self._means(self.parallel.sum_over_rows(sums), denominator)
        task_metrics |= cache.summary() if cache else {}
        return ValidationMetrics(self.step, loss, time.perf_counter() - started, task_metrics)

    def _means(self, sums: torch.Tensor, denominator: float) -> tuple[float, dict[str, float]]:
        names = self.objective.task.metrics
        totals, counts = sums[1:].view(2, len(names))
        return (sums[0] / denominator).item(), dict(zip(names, (totals / counts).tolist(), strict=True))
