"""Has the trainer score a rollout's tokens, checks the engines' weights by that, and works out the advantages."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from swift.llm.checkpoint.rollouts import Rollouts
from swift.llm.data.store.row_store import RowStore
from swift.llm.model.config import has_experts
from swift.llm.tasks.advantages import Advantages, Floats, by_completion, correction
from swift.llm.train.job import Job

Score = Callable[[RowStore, NDArray[np.int64], bool], dict[int, NDArray[np.float32]]]

_TOKENS_TO_CHECK = {True: 16, False: 256}  # In float32 a few tokens tell, and in 16 bits their noise must average out.


@dataclass(frozen=True)
class Gap:
    """How far an engine's log-probabilities of its own tokens are from the trainer's."""

    engine: int
    mean: float
    tokens: int
    source: str

    def exceeds(self, tolerance: float) -> bool:
        return math.isnan(self.mean) or self.mean > tolerance

    def describe(self, step: int, tolerance: float) -> str:
        """Completes a sentence about the engine."""
        return (
            f"does not have the trainer's weights after step {step}: on {self.tokens} tokens that it sampled for "
            f"{self.source}, their log-probabilities differ by {self.mean:.2g} on average, and at most {tolerance:g} "
            "is allowed (--rollout_logprob_tolerance)"
        )


@dataclass(frozen=True, kw_only=True)
class RolloutScoring:
    advantages: Advantages
    kl_weight: float
    has_kl_in_reward: bool
    temperature: float
    rollout_importance_sampling_mode: str | None
    rollout_importance_sampling_threshold: float
    is_exact: bool

    def scored(self, rollouts: Rollouts, store: RowStore, score: Score, is_reused: bool) -> tuple[Rollouts, list[Gap]]:
        """Where a rollout is trained on in one step, the old probabilities are that step's own, and need no pass."""
        needs_all = is_reused or self.rollout_importance_sampling_mode or (self.kl_weight and self.has_kl_in_reward)
        rows = np.arange(len(store)) if needs_all else self._to_check(rollouts, store)
        by_row, sampled, gaps = score(store, rows, False), rollouts.split(rollouts.sampled), []
        for engine in np.unique(rollouts.engines, axis=0):
            own = rows[(rollouts.engines[rows] == engine).all(1)].tolist()
            errors = np.abs(np.concatenate([by_row[row][1] - sampled[row] for row in own]))
            gaps.append(Gap(int(engine[0]), float(errors.mean()), len(errors), store.source(own[0])))
        if needs_all:
            old, untempered = np.hstack([by_row[row] for row in rows.tolist()])
            rollouts = replace(rollouts, old=old, untempered=untempered)
        return rollouts, gaps

    def with_reference(self, rollouts: Rollouts, store: RowStore, score: Score) -> Rollouts:
        by_row = score(store, np.arange(len(store)), True) if self.kl_weight else {}
        return (
            replace(rollouts, reference=np.hstack([by_row[row][0] for row in sorted(by_row)])) if by_row else rollouts
        )

    def kl_in_reward(self, rollouts: Rollouts) -> Floats | None:
        if not (self.kl_weight and self.has_kl_in_reward):
            return None
        return by_completion(rollouts.old - rollouts.reference, rollouts.lengths)

    def advantage(self, rollouts: Rollouts, group_size: int) -> Floats:
        kl, rewards = self.kl_in_reward(rollouts), rollouts.rewards.reshape(-1, group_size, rollouts.rewards.shape[1])
        return self.advantages.of(rewards, 0.0 if kl is None else self.kl_weight * kl.reshape(-1, group_size)).ravel()

    def per_token(self, rollouts: Rollouts, group_size: int, is_reused: bool) -> dict[str, Floats]:
        values: dict[str, Floats] = {
            "advantage": self.advantage(rollouts, group_size).astype(np.float32).repeat(rollouts.lengths)
        }
        values |= {"old": rollouts.old} if is_reused else {}
        values |= {"reference": rollouts.reference} if self.kl_weight else {}
        if mode := self.rollout_importance_sampling_mode:
            # Engines report probabilities at a temperature of 1. Dividing the logits divides their errors too.
            log_ratios = (rollouts.untempered - rollouts.sampled) / self.temperature
            values["correction"] = correction(
                log_ratios, rollouts.lengths, mode, self.rollout_importance_sampling_threshold
            )
        return values

    def _to_check(self, rollouts: Rollouts, store: RowStore) -> NDArray[np.int64]:
        """Of each engine's completions, takes enough of those with the shortest prompts."""
        rows, by_prompt = [], np.lexsort((rollouts.rows, store.tokens - store.trained))
        for engine in np.unique(rollouts.engines, axis=0):
            own = by_prompt[(rollouts.engines[by_prompt] == engine).all(1)]
            rows.append(own[: np.searchsorted(np.cumsum(rollouts.lengths[own]), _TOKENS_TO_CHECK[self.is_exact]) + 1])
        return np.sort(np.concatenate(rows))


def usual_tolerance(job: Job) -> float:
    """Kernels round differently. Quantized weights and the choice of experts make that much larger."""
    if job.loading.bits or (job.loading.torch_dtype != "float32" and has_experts(job.source.config())):
        return 0.3
    return 0.1 if job.loading.torch_dtype != "float32" else 1e-2 if job.placement.on_gpu else 1e-3
