"""Supervised fine-tuning and pre-training: the mean loss of the trained tokens, by default their cross-entropy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from swift.config.errors import UsageError
from swift.llm.data.rows import StepTotals
from swift.llm.tasks.base import CrossEntropy, Mean, Sums, Task
from swift.llm.tasks.token_loss import TokenLoss
from swift.loss import BaseLoss
from swift.system.plugins import run_plugins

if TYPE_CHECKING:
    from swift.llm.data.batching.micro_batch import BatchRows


@dataclass(frozen=True)
class Sft(Task[CrossEntropy]):
    name = "sft"
    outputs = CrossEntropy
    metrics = ("token_acc",)
    cache_key = "sft"
    template_mode = "train"
    takes_weights = True

    loss_type: str | None = None
    external_plugins: tuple[str, ...] = ()
    enable_dft_loss: bool = False

    def __post_init__(self) -> None:
        if self.loss_type:  # A wrong name is reported before the data is read.
            run_plugins(self.external_plugins)
            if self.token_loss() and self.enable_dft_loss:
                raise UsageError(f"--enable_dft_loss and --loss_type {self.loss_type} are two losses. Keep one.")

    def token_loss(self) -> TokenLoss | None:
        loss = TokenLoss.named(self.loss_type) if self.loss_type else None
        return None if loss is None or type(loss.function) is BaseLoss else loss

    def denominator(self, step: StepTotals) -> float:
        return step.trained_tokens

    def loss(self, outputs: CrossEntropy, rows: "BatchRows") -> Sums:
        return Sums(outputs.total, {"token_acc": Mean(outputs.correct, len(rows.owners))})
