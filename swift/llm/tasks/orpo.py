"""ORPO (arXiv 2403.07691): fine-tuning on the chosen answer, with a penalty on the odds of the rejected one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from swift.llm.tasks.base import LogProbabilities, Mean, Sums, Task
from swift.llm.tasks.pairs import PAIR_METRICS, Pairs, chosen_nll, log_sigmoid, pair_metrics

if TYPE_CHECKING:
    from swift.llm.data.batching.micro_batch import BatchRows

_ALMOST_CERTAIN = -1e-7  # An answer whose probability rounds to 1 would have infinite odds.


@dataclass(frozen=True, kw_only=True)
class Orpo(Pairs, Task[LogProbabilities]):
    name = "orpo"
    outputs = LogProbabilities
    metrics = (*PAIR_METRICS, "log_odds_ratio", "log_odds_chosen")

    reward_scale: float

    def loss(self, outputs: LogProbabilities, rows: BatchRows) -> Sums:
        means = rows.sum(outputs.target_logprobs) / rows.trained
        log_odds = means - means.clamp(max=_ALMOST_CERTAIN).expm1().neg().log()
        ratio = log_sigmoid(margin := log_odds[:, 0] - log_odds[:, 1])
        metrics = pair_metrics(outputs, rows, means, self.reward_scale * means)
        metrics |= {"log_odds_ratio": Mean.of(ratio), "log_odds_chosen": Mean.of(margin)}
        return Sums(chosen_nll(outputs, rows) - self.reward_scale * ratio.sum(), metrics)
