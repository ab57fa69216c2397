"""Direct preference optimization (arXiv 2305.18290), and the losses that have been built on it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swift.llm.tasks.base import LogProbabilities, ReferenceTask, Sums
from swift.llm.tasks.pairs import PAIR_METRICS, Pairs, chosen_nll, log_sigmoid, logistic_loss, pair_metrics

if TYPE_CHECKING:
    from torch import Tensor

    from swift.llm.data.batching.micro_batch import BatchRows

_EXO_SMOOTHING = 1e-3  # EXO takes the logarithm of the smoothing, so it needs some.


@dataclass(frozen=True, kw_only=True)
class Dpo(Pairs, ReferenceTask):
    name = "dpo"
    metrics = PAIR_METRICS

    reward_scale: float
    loss_types: tuple[str, ...]
    loss_weights: tuple[float, ...]
    label_smoothing: float
    rpo_alpha: float | None
    ld_alpha: float | None
    discopop_tau: float

    @property
    def scores_step(self) -> bool:
        return bool({"aot", "aot_unpaired"} & {*self.loss_types})

    def policy_scores(self, outputs: LogProbabilities, rows: BatchRows) -> Tensor:
        """LD-DPO discounts the tokens by which one answer is longer than the other."""
        if self.ld_alpha is None:
            return rows.sum(outputs.target_logprobs)
        shorter = rows.trained.min(1).values[rows.owners // 2]
        return rows.sum(
            outputs.target_logprobs.where(rows.token_numbers < shorter, outputs.target_logprobs * self.ld_alpha)
        )

    def from_step(self, policy: Tensor, reference: Tensor) -> Tensor:
        """AOT compares sorted values. Each row gets the three that have the same rank in the step as its own."""
        import torch

        def of_equal_rank(values: Tensor, by: Tensor) -> Tensor:
            return values.sort().values[by.argsort(stable=True).argsort()]

        chosen, rejected = (policy - reference).unbind(1)
        margin = of_equal_rank(reference[:, 0] - reference[:, 1], by=policy[:, 0] - policy[:, 1])
        return torch.stack([margin, of_equal_rank(rejected, by=chosen), of_equal_rank(chosen, by=rejected)], dim=1)

    def loss(self, outputs: LogProbabilities, rows: BatchRows) -> Sums:
        logps, nll = self.policy_scores(outputs, rows), chosen_nll(outputs, rows)
        total = (self.rpo_alpha or 0) * nll
        for kind, weight in zip(self.loss_types, self.loss_weights or [1] * len(self.loss_types), strict=True):
            total = total + weight * (nll if kind == "sft" else self._of_each_pair(kind, logps, rows).sum())
        return Sums(total, pair_metrics(outputs, rows, logps, self.reward_scale * (logps - rows.reference)))

    def _of_each_pair(self, kind: str, logps: Tensor, rows: BatchRows) -> Tensor:
        beta, smoothing, log_ratios = self.reward_scale, self.label_smoothing, logps - rows.reference
        chosen, rejected = (beta * log_ratios).unbind(1)
        margin = chosen - rejected
        match kind:
            case "sigmoid":
                return logistic_loss(margin, smoothing)
            case "hinge":
                return (1 - margin).relu()
            case "ipo":
                means = log_ratios / rows.trained
                return (means[:, 0] - means[:, 1] - 0.5 / beta).square()
            case "robust":
                return ((1 - smoothing) * logistic_loss(margin) - smoothing * logistic_loss(-margin)) / (
                    1 - 2 * smoothing
                )
            case "exo_pair":
                wrong = smoothing or _EXO_SMOOTHING
                agreeing = margin.sigmoid() * (log_sigmoid(margin) - math.log1p(-wrong))
                return agreeing + (-margin).sigmoid() * (log_sigmoid(-margin) - math.log(wrong))
            case "nca_pair":
                return logistic_loss(chosen) + (logistic_loss(-chosen) + logistic_loss(-rejected)) / 2
            case "bco_pair":
                return logistic_loss(chosen) + logistic_loss(-rejected)
            case "sppo_hard":
                return ((chosen - 0.5).square() + (rejected + 0.5).square()) / beta**2
            case "aot":
                return logistic_loss(beta * (logps[:, 0] - logps[:, 1] - rows.from_step[:, 0]), smoothing)
            case "aot_unpaired":
                # A term joins two rows. Each gives the gradient of its own half, and the first also the value.
                as_chosen = logistic_loss(chosen - beta * rows.from_step[:, 1], smoothing)
                as_rejected = logistic_loss(beta * rows.from_step[:, 2] - rejected, smoothing)
                return as_chosen + as_rejected - as_rejected.detach()
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margin).sigmoid()
            case "discopop":
                return logistic_loss(margin).lerp((-margin).exp(), (margin / self.discopop_tau).sigmoid())
        raise ValueError(f"DPO has no loss called {kind}.")
