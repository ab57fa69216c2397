"""Names the ranks that are steadily slower than the others.

Step times cannot tell, since collectives make every rank wait for the slowest. So each rank times two things in which
it waits for no other: the same small computation, which does not depend on its rows, and its work between passes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import sub, truediv
from statistics import median_low
from typing import Literal

# On a loaded machine single samples differ severalfold, so a rank must be slow in all but a few of many.
SAMPLES, _EXCEPTIONS = 30, 3
_SLOWDOWN = {"GPU": 1.2, "CPU": 1.4}
_SHARE_ALONE = 0.25


@dataclass(frozen=True)
class PaceSample:
    """What a rank measured since its last sample."""

    rank: int
    host: str
    device: Literal["GPU", "CPU"]
    products: int  # The device computed this many matrix products in `product_seconds`.
    product_seconds: float
    seconds_alone: float  # The rank waited for its rows, or ran callbacks, this long in `step_seconds` of training.
    step_seconds: float


@dataclass(frozen=True)
class SlowRank:
    rank: int
    host: str
    cause: Literal["device", "host"]
    summary: str


def find_slow_ranks(samples: Mapping[int, Sequence[PaceSample]]) -> list[SlowRank]:
    """`samples` has each rank's, oldest first. A rank is compared with the median rank, or of two with the faster."""
    recent = {rank: list(own)[-SAMPLES:] for rank, own in sorted(samples.items()) if len(own) >= SAMPLES}
    if len(recent) < 2:
        return []
    slowdowns = _against_the_usual(recent, lambda one: one.product_seconds / one.products, truediv)
    excesses = _against_the_usual(recent, lambda one: one.seconds_alone / one.step_seconds, sub)
    found = []
    for rank, (*_, last) in recent.items():
        slow = f"Rank {rank}, on {last.host}, is steadily slower than the others"
        if slowdowns[rank][_EXCEPTIONS] >= _SLOWDOWN[last.device]:
            why = f"its {last.device} takes {median_low(slowdowns[rank]):.1f} times as long for the same work"
            advice = "Look for throttling, or for another program on it."
            found.append(SlowRank(rank, last.host, "device", f"{slow}: {why}. {advice}"))
        elif excesses[rank][_EXCEPTIONS] >= _SHARE_ALONE:
            why = f"they wait {median_low(excesses[rank]):.0%} of the time while it reads its rows or runs callbacks"
            advice = "Look at that node's storage, and at the callbacks."
            found.append(SlowRank(rank, last.host, "host", f"{slow}: {why}. {advice}"))
    return found


def _against_the_usual(
    recent: Mapping[int, Sequence[PaceSample]],
    measure: Callable[[PaceSample], float],
    compare: Callable[[float, float], float],
) -> dict[int, list[float]]:
    """Compares each of a rank's samples with the median rank's of that round. Returns the results, lowest first."""
    values = {rank: list(map(measure, own)) for rank, own in recent.items()}
    usual = list(map(median_low, zip(*values.values(), strict=True)))
    return {rank: sorted(map(compare, own, usual)) for rank, own in values.items()}
