"""What a task tells the one training loop. The driver imports tasks too, so this loads no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeVar

from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.rows import Row, StepTotals
from swift.llm.data.store.examples import RowFormat
from swift.llm.data.store.row_store import RowStore
from swift.llm.tasks.token_loss import TokenLoss

if TYPE_CHECKING:
    from torch import Tensor

    from swift.llm.data.batching.loader import BatchLoader, StepSource
    from swift.llm.data.batching.micro_batch import BatchRows

Outputs = TypeVar("Outputs")
Statistic = Literal["mean_logit", "entropy", "untempered"]  # The last is the log-probability at a temperature of 1.


class CrossEntropy(NamedTuple):
    """Sums over a micro-batch's trained tokens. The head computes these together with their gradient."""

    total: Tensor
    correct: Tensor


class LogProbabilities(NamedTuple):
    """One value for each trained token. They are computed in chunks, so the whole logits never exist."""

    target_logprobs: Tensor
    statistics: Tensor  # These are what the task's `statistic` names, and have no gradient.


class Scores(NamedTuple):
    """The output of a score head at each trained token. The task must set `is_scored`."""

    values: Tensor


class Pooled(NamedTuple):
    """A line for each sequence: its logits, its score or its vector. The task must have a `pooling`."""

    values: Tensor


class Mean(NamedTuple):
    """A micro-batch's share of a metric. The log gets the total of all ranks over their count."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Tensor) -> Mean:
        return cls(values.sum(), values.numel())


@dataclass(frozen=True)
class Sums:
    loss: Tensor
    metrics: Mapping[str, Mean] = field(default_factory=dict)


class Task(RowFormat, Protocol[Outputs]):
    """A frozen dataclass that subclasses this. It is pickled for the ranks."""

    temperature: float = 1.0  # `LogProbabilities` are those of the logits divided by this.
    step_metrics: tuple[str, ...] = ()  # These are logged besides `metrics`, and do not come from `loss`.

    @property
    def statistic(self) -> Statistic:
        return "mean_logit"

    @property
    def name(self) -> str:
        """Checkpoints record it, so that one task never continues another's run."""

    @property
    def outputs(self) -> type[Outputs]:
        """What `loss` needs of the model."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names that `loss` may report. They are fixed, so all ranks reduce a vector of the same size."""

    def denominator(self, step: StepTotals) -> float:
        """What the step's summed loss is divided by, such as its trained tokens or its rows."""

    def loss(self, outputs: Outputs, rows: BatchRows) -> Sums:
        """Returns sums over one micro-batch. It takes no mean and issues no collective, so any layout trains alike."""

    def token_loss(self) -> TokenLoss | None:
        """May replace the cross-entropy in `CrossEntropy.total`. Each rank calls this once."""
        return None

    def check_data(self, store: RowStore, order: RowOrder) -> None:
        """May warn of the training rows as a whole, or refuse them."""
        return

    def heaviest(self, store: RowStore) -> RowStore:
        """The rows by which memory is planned, if a step does not take them as they are stored."""
        return store

    def step_source(self, loader: BatchLoader) -> StepSource:
        return loader


class ReferenceTask(Task[LogProbabilities]):
    """Compares the model with a frozen reference, whose summed log-probabilities are in `rows.reference`."""

    @property
    def outputs(self) -> type[LogProbabilities]:
        return LogProbabilities

    @property
    def scores_step(self) -> bool:
        """Whether the loss needs `rows.from_step`, for which the whole step is first scored without gradients."""
        return False

    def companions(self, store: RowStore, order: RowOrder, max_length: int) -> Iterator[Row] | None:
        """May give each row another one, which is never trained, and is scored for `from_step` in its place."""
        return None

    def policy_scores(self, outputs: LogProbabilities, rows: BatchRows) -> Tensor:
        return rows.sum(outputs.target_logprobs)

    def from_step(self, policy: Tensor, reference: Tensor) -> Tensor:
        """Takes the scores of the whole step, with shape (rows, roles), and returns some values for each row."""
        raise NotImplementedError
