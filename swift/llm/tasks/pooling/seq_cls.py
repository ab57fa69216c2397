"""Classification and regression, with the losses of transformers' sequence classifiers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from swift.llm.data.chat.conversation import Conversation
from swift.llm.data.rows import StepTotals
from swift.llm.data.store.examples import Example, Parse
from swift.llm.data.values import Json
from swift.llm.tasks.base import Mean, Pooled, Sums
from swift.llm.tasks.pooling.base import PoolingTask
from swift.llm.tasks.pooling.labels import MULTI, SINGLE, Classes
from swift.llm.tasks.pooling.rows import PooledRow, paired

if TYPE_CHECKING:
    from swift.llm.data.batching.micro_batch import BatchRows

EXPECTED = "text and label, or messages and label, or sentence1, sentence2 and label"
classes_of = cache(Classes)  # Looking a name up needs an index of all names.


@dataclass(frozen=True, kw_only=True)
class SeqCls(PoolingTask):
    @property
    def metrics(self) -> tuple[str, ...]:
        return () if self.spec.problem_type == "regression" else ("acc",)

    @property
    def target_names(self) -> tuple[str, ...]:  # type: ignore[override]
        names = self.spec.class_names
        return ("label",) if self.spec.problem_type == SINGLE or len(names) == 1 else names

    @property
    def classes(self) -> Classes:
        assert self.spec.problem_type is not None
        return classes_of(self.spec.class_names, self.spec.problem_type)

    def encode(self, row: Json, parse: Parse) -> Example:
        own = PooledRow(row, parse, EXPECTED)
        return Example((classified_text(own),), self.classes.targets(own.label()))

    def denominator(self, step: StepTotals) -> float:
        return step.rows

    def loss(self, outputs: Pooled, rows: BatchRows) -> Sums:
        import torch.nn.functional as F

        logits, targets = outputs.values, rows.targets
        if self.spec.problem_type == SINGLE:
            classes = targets[:, 0].long()
            loss = F.cross_entropy(logits, classes, reduction="sum")
            return Sums(loss, {"acc": Mean.of((logits.argmax(1) == classes).float())})
        if self.spec.problem_type == MULTI:
            losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
            return Sums(losses.sum(), {"acc": Mean.of(((logits >= 0) == targets.bool()).all(1).float())})
        return Sums((logits - targets).square().mean(1).sum())


def classified_text(row: PooledRow) -> Conversation:
    second = row.positives(required=False)
    return paired(row.first(), second[0]) if second else row.first()
