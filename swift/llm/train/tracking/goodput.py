"""The share of a command's time that went into the steps and validations which its result has."""

import time
from array import array
from bisect import bisect_right


class Goodput:
    """`started` is when the command began, by `time.monotonic`."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._steps, self._totals = array("q"), array("d")

    @property
    def useful_seconds(self) -> float:
        return self._totals[-1] if self._totals else 0.0

    def add(self, step: int, seconds: float) -> None:
        """Counts a step, or the validation after it."""
        self._totals.append(self.useful_seconds + seconds)
        self._steps.append(step)

    def rewind(self, step: int) -> None:
        """The work after this step is lost, so its time was not useful."""
        kept = bisect_right(self._steps, step)
        del self._steps[kept:], self._totals[kept:]

    def summary(self) -> dict[str, float]:
        useful, total = self.useful_seconds, time.monotonic() - self._started
        return {
            "goodput": round(useful / total, 4),
            "useful_seconds": round(useful, 3),
            "total_seconds": round(total, 3),
        }
