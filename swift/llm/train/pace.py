"""Times what a rank does by itself, where no collective can make it wait for another."""

import math
import time
from collections.abc import Iterator

from swift.llm.data.batching.loader import StepSource
from swift.llm.data.batching.micro_batch import StepBatches


class TimedSteps:
    """A `StepSource` that notes how long training waits for the steps of its `source`."""

    source: StepSource

    def __init__(self) -> None:
        self.seconds = self._first = 0.0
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
            yield step
            asked = time.perf_counter()
