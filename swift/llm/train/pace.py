"""Times what a rank does by itself, where no collective can make it wait for another."""

import math
import time
from collections.abc import Iterator

import torch

from swift.llm.data.batching.loader import StepSource
from swift.llm.data.batching.micro_batch import StepBatches


def time_products(device: torch.device, seconds: float) -> tuple[int, float]:
    """Multiplies the same matrices for about this long. Returns the number of products, and the time that they took."""
    on_gpu = device.type == "cuda"
    side, in_a_round = (2048, 16) if on_gpu else (192, 1)
    # It draws no random numbers, which would change dropout. Values that vary make a GPU draw its usual power.
    matrix = torch.arange(side**2, dtype=torch.float32, device=device).sin_().view(side, side)
    matrix = matrix.half() if on_gpu else matrix
    product = matrix @ matrix

    def now() -> float:
        if on_gpu:  # A GPU's calls return at once. After a step no collective is left in its queue.
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    count, started = 0, now()
    while (taken := now() - started) < seconds or not count:
        for _ in range(in_a_round):
            torch.mm(matrix, matrix, out=product)
        count += in_a_round
    return count, taken


class TimedSteps:
    """A `StepSource` that notes how long training waits for the steps of its `source`, and their FLOPs."""

    source: StepSource

    def __init__(self) -> None:
        self.seconds = self.own_flops = self._first = 0.0
        self._shortest = math.inf

    @property
    def seconds_to_refill(self) -> float:
        """What the latest pause cost, since no step had been read ahead after it."""
        return max(0.0, self._first - self._shortest)

    def of(self, source: StepSource) -> StepSource:
        self.source = source
        return self

    def batches(self, steps: range) -> Iterator[StepBatches]:
        asked = time.perf_counter()
        for index, step in enumerate(self.source.batches(steps)):
            waited = time.perf_counter() - asked
            self.seconds, self._shortest = self.seconds + waited, min(self._shortest, waited)
            if index == 0:
                self._first = waited
            self.own_flops += step.own_flops
            yield step
            asked = time.perf_counter()
