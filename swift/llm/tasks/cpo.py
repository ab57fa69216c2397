"""CPO (arXiv 2401.08417) and SimPO (arXiv 2405.14734), which prefer the chosen answer without a reference model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from swift.llm.tasks.base import LogProbabilities, Sums, Task
from swift.llm.tasks.pairs import PAIR_METRICS, Pairs, chosen_nll, logistic_loss, pair_metrics

if TYPE_CHECKING:
    from swift.llm.data.batching.micro_batch import BatchRows


@dataclass(frozen=True, kw_only=True)
class Cpo(Pairs, Task[LogProbabilities]):
    name = "cpo"
    outputs = LogProbabilities
    metrics = PAIR_METRICS

    reward_scale: float
    loss_types: tuple[str]
    label_smoothing: float
    cpo_alpha: float
    simpo_gamma: float

    def loss(self, outputs: LogProbabilities, rows: BatchRows) -> Sums:
        (kind,), beta, logps = self.loss_types, self.reward_scale, rows.sum(outputs.target_logprobs)
        if kind in ("ipo", "simpo"):
            logps = logps / rows.trained
        margin = logps[:, 0] - logps[:, 1]
        if kind == "hinge":
            losses = (1 - beta * margin).relu()
        elif kind == "ipo":
            losses = (margin - 0.5 / beta).square()
        else:
            losses = logistic_loss(beta * margin - (self.simpo_gamma if kind == "simpo" else 0), self.label_smoothing)
        total = losses.sum() + self.cpo_alpha * chosen_nll(outputs, rows)
        return Sums(total, pair_metrics(outputs, rows, logps, beta * logps))


class Simpo(Cpo):
    name = "simpo"
