"""Names the ranks that are steadily slower than the others.

Step times cannot tell, since collectives make every rank wait for the slowest. So each rank times two things in which
it waits for no other: the same small computation, which does not depend on its rows, and its work between passes.
A rank that is slow anywhere else shows as the one that does not wait for its collectives while the others do.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import sub, truediv
from statistics import median_low
from typing import Literal

# On a loaded machine single samples differ severalfold, so a rank must be slow in all but a few of many.
SAMPLES, _EXCEPTIONS = 30, 3
# When two collectives finish out of order, torch shows one as under way until the next, so a slow rank seems to wait.
_MISSED_HOLDUPS = 10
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
    seconds_waited: float = 0.0  # It was idle this long with a collective under way. GPU ranks cannot tell.
    flops: float = 0.0  # Its rows in these steps took this many.


@dataclass(frozen=True)
class SlowRank:
    rank: int
    host: str
    cause: Literal["device", "host", "passes"]
    summary: str


def find_slow_ranks(samples: Mapping[int, Sequence[PaceSample]]) -> list[SlowRank]:
    """`samples` has each rank's, oldest first. A rank is compared with the median rank, or of two with the faster."""
    recent = {rank: list(own)[-SAMPLES:] for rank, own in sorted(samples.items()) if len(own) >= SAMPLES}
    if len(recent) < 2:
        return []
    slowdowns = _against_the_usual(recent, lambda one: one.product_seconds / one.products, truediv)
    excesses = _against_the_usual(recent, lambda one: one.seconds_alone / one.step_seconds, sub)
    holdups = _holdups(recent)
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
        elif holdups[rank][_MISSED_HOLDUPS] >= _SHARE_ALONE:
            why = f"they wait {median_low(holdups[rank]):.0%} of the time for it, beyond what its rows explain"
            advice = "Look for throttling, and for code in the model or the loss that is slower on this rank."
            found.append(SlowRank(rank, last.host, "passes", f"{slow}: {why}. {advice}"))
    return found


def _holdups(recent: Mapping[int, Sequence[PaceSample]]) -> dict[int, list[float]]:
    """The share of each round for which a rank was busy longer than the median rank, lowest first.

    A rank with more FLOPs than the median rank may take that much longer, since a step's rows rarely divide evenly.
    """
    found: dict[int, list[float]] = {rank: [] for rank in recent}
    for one_round in zip(*recent.values(), strict=True):
        busy = [1 - one.seconds_waited / one.step_seconds for one in one_round]
        loads = [max(1.0, one.flops) / one.step_seconds for one in one_round]
        usual_busy, usual_load = median_low(busy), median_low(loads)
        for rank, own, load in zip(recent, busy, loads, strict=True):
            found[rank].append(own - usual_busy * max(1.0, load / usual_load))
    return {rank: sorted(own) for rank, own in found.items()}


def _against_the_usual(
    recent: Mapping[int, Sequence[PaceSample]],
    measure: Callable[[PaceSample], float],
    compare: Callable[[float, float], float],
) -> dict[int, list[float]]:
    """Compares each of a rank's samples with the median rank's of that round. Returns the results, lowest first."""
    values = {rank: list(map(measure, own)) for rank, own in recent.items()}
    usual = list(map(median_low, zip(*values.values(), strict=True)))
    return {rank: sorted(map(compare, own, usual)) for rank, own in values.items()}
