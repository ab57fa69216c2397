"""Supervised fine-tuning and pre-training: the mean cross-entropy of the trained tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from swift.llm.data.rows import StepTotals
from swift.llm.tasks.base import CrossEntropy, Mean, Sums, Task

if TYPE_CHECKING:
    from swift.llm.data.batching.micro_batch import BatchRows


@dataclass(frozen=True)
class Sft(Task[CrossEntropy]):
    name = "sft"
    outputs = CrossEntropy
    metrics = ("token_acc",)

    def denominator(self, step: StepTotals) -> float:
        return step.trained_tokens

    def loss(self, outputs: CrossEntropy, rows: "BatchRows") -> Sums:
        return Sums(outputs.total, {"token_acc": Mean(outputs.correct, len(rows.owners))})
