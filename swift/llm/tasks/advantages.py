"""Turns rewards into advantages, and a rollout engine's probabilities into a correction. It needs no model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

_STD_FLOOR, _GDPO_STD_FLOOR = 1e-4, 1e-8
_MOST_LOG_RATIO = 20.0


@dataclass(frozen=True, kw_only=True)
class Advantages:
    advantage_estimator: str
    reward_scaling: str
    reward_weights: tuple[float, ...]

    def total(self, rewards: Floats) -> Floats:
        """Sums the last axis, which has a value for each reward, or NaN where it is left out."""
        return np.asarray(np.nansum(rewards * self._weights(rewards), axis=-1))

    def of(self, rewards: Floats, penalties: Floats | float = 0.0) -> Floats:
        """`rewards` has shape (groups, completions, rewards). `penalties` and the result lack the last axis."""
        if self.reward_scaling == "gdpo":
            return self._decoupled(rewards)
        totals, size = self.total(rewards) - penalties, rewards.shape[1]
        advantages: Floats = totals - totals.mean(1, keepdims=True)
        if self.advantage_estimator == "rloo" and size > 1:  # The baseline is the mean of the other completions.
            advantages = advantages * size / (size - 1)
        if self.reward_scaling == "none":
            return advantages
        spread_of = advantages if self.advantage_estimator == "reinforce_plus_plus" else totals
        return advantages / (sample_std(spread_of, 1 if self.reward_scaling == "group" else None) + _STD_FLOOR)

    def _decoupled(self, rewards: Floats) -> Floats:
        """GDPO normalizes each reward within its group, and then their sum over the batch."""
        known = np.ma.masked_invalid(rewards)
        spread = known.std(1, ddof=1, keepdims=True).filled(0)
        totals = self.total((known - known.mean(1, keepdims=True)).filled(0) / (spread + _GDPO_STD_FLOOR))
        return np.asarray((totals - totals.mean()) / (sample_std(totals) + _GDPO_STD_FLOOR))

    def _weights(self, rewards: Floats) -> Floats:
        return np.array(self.reward_weights or [1.0] * rewards.shape[-1])


def is_flat(totals: Floats) -> NDArray[np.bool_]:
    """Whether each group's rewards, on the last axis, are all equal."""
    return np.asarray(np.isclose(totals, totals[..., :1], rtol=1e-9, atol=1e-9).all(-1))


def sample_std(values: Floats, axis: int | None = None) -> Floats:
    """It keeps the axes, and is 0 for a single value."""
    count = values.size if axis is None else values.shape[axis]
    return np.asarray(values.std(axis, ddof=min(1, count - 1), keepdims=True))


def by_completion(per_token: Floats, lengths: NDArray[np.int64]) -> Floats:
    """Sums the values of each completion's tokens."""
    return np.add.reduceat(per_token.astype(np.float64), np.cumsum(lengths) - lengths)


def correction(log_ratios: Floats, lengths: NDArray[np.int64], mode: str, threshold: float) -> Floats:
    """Each token's importance weight, from the log of its probability in the trainer over that in the engine."""
    log_ratios = log_ratios.clip(-_MOST_LOG_RATIO, _MOST_LOG_RATIO)
    ratios: Floats = np.exp(log_ratios)
    level, _, action = mode.partition("_")
    deciding = np.exp(by_completion(log_ratios, lengths) / lengths).repeat(lengths) if level == "sequence" else ratios
    return deciding.clip(max=threshold) if action == "truncate" else np.where(deciding <= threshold, ratios, 0.0)


def real_terms(scores: Floats, advantages: Floats, tau: float) -> tuple[Floats, Floats]:
    """REAL's loss joins a group's completions. Returns each one's share of it, and its slope in that one's score.

    All have shape (groups, completions). A score is a mean log-ratio, or NaN for a completion that does not count.
    """
    is_good = (advantages > 0) & ~np.isnan(scores)
    signs = np.where(is_good, -1.0, 1.0)
    terms = np.exp(signs * np.nan_to_num(scores) / tau)
    good, bad = (1 + (terms * side).sum(1, keepdims=True) for side in (is_good, ~is_good))
    has_both = is_good.any(1, keepdims=True) & ~is_good.all(1, keepdims=True)
    size, counting = scores.shape[1], (~np.isnan(scores)).sum(1, keepdims=True).clip(min=1)
    shares = np.broadcast_to(np.log(good * bad) * has_both * size / counting, scores.shape)
    return shares, signs * terms / np.where(is_good, good, bad) / tau * has_both * size
