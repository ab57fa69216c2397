"""The training loop. Every rank runs it alike, whatever the engine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from swift.llm.data.batching.loader import BatchLoader, StepBatches
from swift.llm.model.objective import Objective
from swift.llm.parallel.context import World
from swift.llm.parallel.engines.base import Engine
from swift.llm.train.divergence import ADVICE, DivergedError
from swift.llm.train.memory.probe import peak_bytes
from swift.llm.train.metrics import EvalMetrics, StepMetrics

MAX_SKIPPED_IN_A_ROW = 3
_MAX_RESCALES = 40  # enough to halve any float16 loss scale down to 1


Vote = Callable[[], bool]
"""One rank's wish. It holds for all as soon as any of them has it."""


def never() -> bool:
    return False


@dataclass
class Loop:
    objective: Objective
    engine: Engine
    world: World
    learning_rate: Callable[[int], float]
    seed: int
    empty_cache_every: int | None = None
    peak_operations: float | None = None
    step: int = 0
    skipped_in_a_row: int = 0

    def train(self, loader: BatchLoader, until: int, sink: Callable[[StepMetrics], None], wants_pause: Vote) -> None:
        self.objective.train()
        started = time.perf_counter()
        for batches in loader.stream(range(self.step + 1, until + 1)):
            self.step = batches.step
            loss, accuracy, norm, pause = self._update(batches, wants_pause)
            started, before = time.perf_counter(), started
            rate = self.learning_rate(self.step)
            seconds, memory = started - before, peak_bytes(self.world.device)
            share = batches.operations / seconds / self.world.size / (self.peak_operations or math.nan)
            sink(StepMetrics(self.step, loss, accuracy, norm, rate, batches.tokens, seconds, memory, share))
            if self.empty_cache_every and self.step % self.empty_cache_every == 0:
                torch.cuda.empty_cache()
            # The norm is the same on all ranks, so they skip and stop together.
            self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
            if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
                raise DivergedError(
                    f"Gradients were not finite for {self.skipped_in_a_row} steps in a row, up to step {self.step}"
                    f"{', so nothing was learned' if self.skipped_in_a_row >= self.step else ''}. {ADVICE}"
                )
            if pause:
                return

    def _update(self, batches: StepBatches, wants_pause: Vote) -> tuple[float, float, float, bool]:
        """One optimizer step. Returns its loss, its accuracy, its gradient norm, and whether to pause after it."""
        for _ in range(_MAX_RESCALES):
            # Dropout depends on the step and the rank alone, so a resume needs no saved random state.
            torch.manual_seed(np.random.SeedSequence([self.seed, self.step, self.world.rank]).generate_state(1)[0])
            totals = torch.zeros(2, device=self.world.device)
            for batch in batches.micro_batches:
                last = batch is batches.micro_batches[-1]
                totals += self.engine.accumulate(batch, batch.weight / batches.trained_tokens, last=last) * batch.weight
            norm = self.engine.step(self.learning_rate(self.step))
            totals = torch.nn.functional.pad(totals, (0, 1), value=wants_pause())  # The vote needs no collective more.
            loss, accuracy, votes = (self.world.sum(totals) / batches.trained_tokens).tolist()
            if math.isfinite(norm) or not (math.isfinite(loss) and self._scale_was_too_high()):
                break
        return loss, accuracy, norm, votes > 0

    def _scale_was_too_high(self) -> bool:
        """A float16 overflow is no fault of the rows: they are tried again at the lower scale."""
        scale = self.engine.loss_scale
        return scale is not None and scale.scale > 1

    @torch.no_grad()
    def evaluate(self, loader: BatchLoader, wants_pause: Vote) -> EvalMetrics | None:
        self.objective.eval()
        started = time.perf_counter()
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for batches in loader.stream(range(1, loader.order.steps_per_epoch + 1)):
            if not self.world.all_agree(not wants_pause()):
                return None
            for batch in batches.micro_batches:
                totals += self.engine.forward(batch) * batch.weight
        loss, accuracy = (self.world.sum(totals) / int(loader.store.trained.sum())).tolist()
        return EvalMetrics(self.step, loss, accuracy, time.perf_counter() - started)
