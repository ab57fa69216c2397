"""A reward model: one score for a whole chat, trained by the Bradley-Terry loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from swift.llm.data.store.examples import Example, Parse
from swift.llm.data.values import Json
from swift.llm.tasks.base import Mean, Scores, Sums, Task
from swift.llm.tasks.pairs import REWARD_METRICS, Pairs, logistic_loss, reward_metrics
from swift.llm.tasks.preference_rows import read_margin, read_pair

if TYPE_CHECKING:
    from swift.llm.data.batching.micro_batch import BatchRows


@dataclass(frozen=True, kw_only=True)
class RewardModel(Pairs, Task[Scores]):
    name = "rm"
    outputs = Scores
    is_scored = True
    template_mode = "rm"
    target_names = ("margin",)

    center_rewards_coefficient: float | None

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*REWARD_METRICS, "center_rewards_loss") if self.center_rewards_coefficient else REWARD_METRICS

    def encode(self, row: Json, parse: Parse) -> Example:
        return Example(read_pair(row, parse), (read_margin(row),))

    def loss(self, outputs: Scores, rows: BatchRows) -> Sums:
        rewards = rows.sum(outputs.values)
        losses, metrics = logistic_loss(rewards[:, 0] - rewards[:, 1] - rows.targets[:, 0]), reward_metrics(rewards)
        if self.center_rewards_coefficient:
            penalties = self.center_rewards_coefficient * rewards.sum(1).square()
            losses, metrics["center_rewards_loss"] = losses + penalties, Mean.of(penalties)
        return Sums(losses.sum(), metrics)
