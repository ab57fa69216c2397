"""What the tasks that train on a chosen and a rejected answer have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from swift.llm.data.rows import Row, Sequence, StepTotals
from swift.llm.data.store.dropped_rows import SAME_TOKENS
from swift.llm.data.store.examples import Example, Parse
from swift.llm.data.values import Json
from swift.llm.tasks.base import LogProbabilities, Mean
from swift.llm.tasks.preference_rows import read_pair

if TYPE_CHECKING:
    from torch import Tensor

    from swift.llm.data.batching.micro_batch import BatchRows

CHOSEN, REJECTED = 0, 1
REWARD_METRICS = ("rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins")
PAIR_METRICS = (*REWARD_METRICS, "logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected", "nll_loss")


class Pairs:
    """The rows and the denominator of a task on pairs."""

    role_names: tuple[str, ...] = ("chosen", "rejected")
    template_mode = "rlhf"

    @property
    def cache_key(self) -> str:
        """The loss's settings change no row."""
        return type(self).__name__

    def encode(self, row: Json, parse: Parse) -> Example:
        return Example(read_pair(row, parse))

    def check(self, row: Row) -> str | None:
        chosen, rejected = (list(map(_as_seen, row.side(role).sequences)) for role in (CHOSEN, REJECTED))
        return SAME_TOKENS if chosen == rejected else None

    def denominator(self, step: StepTotals) -> float:
        return step.rows


def _as_seen(sequence: Sequence) -> object:
    """A sequence with media is truncated only when it is loaded."""
    media, (left, right) = (sequence.attachment.media, sequence.attachment.cut) if sequence.attachment else ((), (0, 0))
    return sequence.ids[left : len(sequence.ids) - right].tobytes(), media


def log_sigmoid(values: Tensor) -> Tensor:
    from torch.nn.functional import logsigmoid

    return logsigmoid(values)


def logistic_loss(margins: Tensor, smoothing: float = 0.0) -> Tensor:
    """`smoothing` is the probability that a pair's label is wrong."""
    return -(1 - smoothing) * log_sigmoid(margins) - smoothing * log_sigmoid(-margins)


def chosen_nll(outputs: LogProbabilities, rows: BatchRows) -> Tensor:
    """This micro-batch's share of the mean cross-entropy of the step's chosen tokens, times the step's pairs."""
    return -rows.sum(outputs.target_logprobs)[:, CHOSEN].sum() * rows.step.rows / rows.step.trained_by_role[CHOSEN]


def reward_metrics(rewards: Tensor) -> dict[str, Mean]:
    chosen, rejected = rewards.unbind(1)
    return dict(
        zip(REWARD_METRICS, map(Mean.of, (chosen, rejected, chosen > rejected, chosen - rejected)), strict=True)
    )


def pair_metrics(outputs: LogProbabilities, rows: BatchRows, logps: Tensor, rewards: Tensor) -> dict[str, Mean]:
    """`logps` and `rewards` have shape (rows, 2)."""
    tokens, logits = rows.trained.sum(0), rows.sum(outputs.statistics).sum(0)
    metrics = reward_metrics(rewards)
    for role, name in enumerate(Pairs.role_names):
        metrics |= {f"logps/{name}": Mean.of(logps[:, role]), f"logits/{name}": Mean(logits[role], tokens[role])}
    return metrics | {"nll_loss": Mean(-rows.sum(outputs.target_logprobs)[:, CHOSEN].sum(), tokens[CHOSEN])}
