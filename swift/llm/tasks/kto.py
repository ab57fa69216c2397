"""KTO (arXiv 2402.01306): learning from single answers that are labelled desirable or not."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from swift.config.errors import UsageError
from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.rows import Row, Sequence, StepTotals
from swift.llm.data.store.examples import Example, Parse
from swift.llm.data.store.row_store import RowStore
from swift.llm.data.values import Json
from swift.llm.tasks.base import LogProbabilities, Mean, ReferenceTask, Sums
from swift.llm.tasks.preference_rows import read_answer, read_label

if TYPE_CHECKING:
    from torch import Tensor

    from swift.llm.data.batching.micro_batch import BatchRows

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Kto(ReferenceTask):
    name = "kto"
    cache_key = "kto"
    target_names = ("label",)
    metrics = (
        *(f"{kind}/{side}" for kind in ("rewards", "logps", "logits") for side in ("chosen", "rejected")),
        *("rewards/margins", "kl"),
    )

    reward_scale: float
    loss_types: tuple[str]
    desirable_weight: float
    undesirable_weight: float

    def encode(self, row: Json, parse: Parse) -> Example:
        label = read_label(row)
        return Example((read_answer(row, parse),), (float(label),))

    def check_data(self, store: RowStore, order: RowOrder) -> None:
        if len(labels := np.unique(store.targets)) == 1:
            logger.warning("Every row's label is %s. KTO learns best from both kinds.", str(bool(labels[0])).lower())
        if self.scores_step and order.rows_per_step < 2 and not order.packs:
            raise UsageError(
                "KTO compares each row with another of its step, and a step has one. "
                "Raise --gradient_accumulation_steps or --per_device_train_batch_size."
            )

    def denominator(self, step: StepTotals) -> float:
        return step.rows

    @property
    def scores_step(self) -> bool:
        return self.loss_types == ("kto",)

    def companions(self, store: RowStore, order: RowOrder, max_length: int) -> Iterator[Row] | None:
        """Each prompt gets the answer of the row before it in its step of the first epoch, and keeps that one."""
        if not self.scores_step:
            return None
        first_epoch, neighbours = replace(order, restart=0, left_out=0), np.empty(len(store), np.int64)
        for rows in map(first_epoch.rows_of, range(1, first_epoch.steps_per_epoch + 1)):
            neighbours[rows] = np.roll(rows, 1)
        return (
            Row((_with_answer_of(row.sequences[-1], store[other].sequences[-1], max_length),), row.source)
            for row, other in zip(store, neighbours.tolist(), strict=True)
        )

    def from_step(self, policy: Tensor, reference: Tensor) -> Tensor:
        """Estimates the KL divergence from the reference, on the mismatched answers of the whole step."""
        return (policy - reference).mean().clamp(min=0).expand_as(policy)

    def loss(self, outputs: LogProbabilities, rows: BatchRows) -> Sums:
        logps, is_good = rows.sum(outputs.target_logprobs)[:, 0], rows.targets[:, 0] > 0
        kl = rows.from_step[:, 0] if self.scores_step else logps.new_zeros(len(logps))
        rewards = self.reward_scale * (logps - rows.reference[:, 0])
        gains = rewards - self.reward_scale * kl
        losses = (self.desirable_weight * (-gains).sigmoid()).where(is_good, self.undesirable_weight * gains.sigmoid())

        metrics, logits, tokens = {"kl": Mean.of(kl)}, rows.sum(outputs.statistics)[:, 0], rows.trained[:, 0]
        for side, mask in ("chosen", is_good), ("rejected", ~is_good):
            metrics[f"rewards/{side}"] = Mean((rewards * mask).sum(), mask.sum())
            metrics[f"logps/{side}"] = Mean((logps * mask).sum(), mask.sum())
            metrics[f"logits/{side}"] = Mean((logits * mask).sum(), (tokens * mask).sum())
        if 0 < (good := rows.step.target_sums[0] / rows.step.rows) < 1:
            # Weighted by the inverse share of its label, the mean of all rewards is the difference of two means.
            metrics["rewards/margins"] = Mean.of((rewards / good).where(is_good, -rewards / (1 - good)))
        return Sums(losses.sum(), metrics)


def _with_answer_of(own: Sequence, other: Sequence, max_length: int) -> Sequence:
    start, _ = _last_answer(own)
    prompt_length = start + (own.attachment.extra_tokens - own.attachment.cut[0] if own.attachment else 0)
    answer = other.ids[slice(*_last_answer(other))][: max_length - prompt_length]
    ids = np.concatenate([own.ids[:start], answer])
    if attached := own.attachment:
        in_text = len(own.ids) - attached.tail
        kept = min(start, in_text)
        attached = replace(attached, cut=(attached.cut[0], 0), replaced=in_text - kept, tail=len(ids) - kept)
    return Sequence(ids, np.arange(len(ids)) >= start, attached)


def _last_answer(sequence: Sequence) -> tuple[int, int]:
    """Where the last run of trained tokens starts and stops."""
    stop = int(np.flatnonzero(sequence.trained)[-1]) + 1
    return int(np.flatnonzero(~sequence.trained[:stop])[-1]) + 1, stop
