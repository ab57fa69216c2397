"""Embedding models: InfoNCE over a whole step, and the losses of labelled pairs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.rows import StepTotals
from swift.llm.data.store.examples import Example, Parse
from swift.llm.data.store.row_store import RowStore
from swift.llm.data.values import Json
from swift.llm.tasks.base import Mean, Pooled, Sums
from swift.llm.tasks.pooling.base import WholeStepTask
from swift.llm.tasks.pooling.rows import PooledRow

if TYPE_CHECKING:
    from torch import Tensor

    from swift.llm.data.batching.micro_batch import BatchRows, StepTexts

EXPECTED = "anchor, positive and any negative, or sentence1, sentence2 and score, or messages and positive_messages"
ANCHOR, POSITIVE, NEGATIVE = range(3)
_MARGIN = 0.5
_SIMILARITIES = ("cosine", "dot_product", "euclidean", "manhattan")


@dataclass(frozen=True, kw_only=True)
class _Embedding(WholeStepTask):
    matryoshka: tuple[tuple[int, float], ...] = ()

    def _by_size(self, values: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Yields the unit vectors of each Matryoshka size, with its weight."""
        for size, weight in self.matryoshka or [(values.shape[1], 1.0)]:
            yield _unit(values[:, :size]), weight


@dataclass(frozen=True, kw_only=True)
class InfoNce(_Embedding):
    role_names = ("anchor", "positive", "negative")
    metrics = ("margin", "mean_pos", "mean_neg")

    infonce_temperature: float
    infonce_use_batch: bool
    infonce_hard_negatives: int | None
    infonce_mask_fake_negative: bool
    infonce_fake_neg_margin: float
    infonce_include_qq: bool
    infonce_include_dd: bool

    @property
    def spans_rows(self) -> bool:
        return self.infonce_use_batch

    @property
    def role_prompts(self) -> tuple[str, ...]:
        return self.spec.prompt_for("query"), self.spec.prompt_for("document"), self.spec.prompt_for("document")

    def encode(self, row: Json, parse: Parse) -> Example:
        own = PooledRow(row, parse, EXPECTED)
        anchor, positives, negatives = own.first(), own.positives(), own.negatives()
        if len(positives) > 1:
            raise BadRowError(f"the row has {len(positives)} positives. Give each a row of its own.")
        if own.score(low=-1) not in (None, 1):
            raise BadRowError("its label is not 1, so the row has no positive. Use --loss_type cosine_similarity.")
        if self.infonce_hard_negatives is not None:
            negatives = list(islice(cycle(negatives), self.infonce_hard_negatives))
        if not negatives and not self.infonce_use_batch:
            raise BadRowError("the row has no negative, and INFONCE_USE_BATCH is false.")
        return Example((anchor, *positives, *negatives), roles=(ANCHOR, POSITIVE, *[NEGATIVE] * len(negatives)))

    def check_data(self, store: RowStore, order: RowOrder) -> None:
        if min(order.rows_per_step, len(store)) == 1 and not order.packs and store.trained.max() == 2:
            raise UsageError("A step has one row, and no row has a negative. Raise --per_device_train_batch_size.")

    def denominator(self, step: StepTotals) -> float:
        return step.rows

    def loss(self, outputs: Pooled, rows: BatchRows) -> Sums:
        """Without in-batch negatives, a micro-batch will do for a step."""
        import torch

        assert rows.texts is not None
        return self.step_loss(outputs.values, rows.texts, torch.arange(len(rows.indices), device=rows.owners.device))

    def step_loss(self, values: Tensor, texts: StepTexts, rows: Tensor) -> Sums:
        import torch

        (anchors,), (positives,), (documents,) = (
            torch.where(chosen) for chosen in (texts.roles == ANCHOR, texts.roles == POSITIVE, texts.roles != ANCHOR)
        )
        asks_the_same = texts.identities[anchors[rows], None] == texts.identities[anchors]
        # A text that is a positive of this query anywhere in the step, or the query itself, is no negative for it.
        is_known = torch.zeros(len(rows), len(values), device=values.device)
        is_known.index_add_(1, texts.identities[positives], asks_the_same.float())
        is_known.scatter_(1, texts.identities[anchors[rows], None], 1.0)
        is_negative = is_known[:, texts.identities[documents]] == 0
        if not self.infonce_use_batch:
            is_negative &= texts.rows[documents] == rows[:, None]

        loss = values.new_zeros(())
        for unit, weight in self._by_size(values):
            queries, answers = unit[anchors[rows]], unit[positives[rows]]
            own = (queries * answers).sum(1, keepdim=True)
            blocks = [(queries @ unit[documents].T, is_negative)]
            if self.infonce_use_batch and self.infonce_include_qq:
                blocks.append((queries @ unit[anchors].T, ~asks_the_same))
            if self.infonce_mask_fake_negative:
                blocks = [(scores, kept & (scores <= own + self.infonce_fake_neg_margin)) for scores, kept in blocks]
            if self.infonce_use_batch and self.infonce_include_dd:
                blocks.append((answers @ unit[documents].T, is_negative))
            logits = torch.cat([own, *(scores.masked_fill(~kept, -torch.inf) for scores, kept in blocks)], 1)
            loss = loss - weight * (logits / self.infonce_temperature).log_softmax(1)[:, 0].sum()

        unit = _unit(values.detach())
        own, scores = (unit[anchors[rows]] * unit[positives[rows]]).sum(1), unit[anchors[rows]] @ unit[documents].T
        has_any, hardest = is_negative.any(1), scores.masked_fill(~is_negative, -1).amax(1)
        margin = Mean(((own - hardest) * has_any).sum(), has_any.sum())
        mean_neg = Mean((scores * is_negative).sum(), is_negative.sum())
        return Sums(loss, {"margin": margin, "mean_pos": Mean.of(own), "mean_neg": mean_neg})


@dataclass(frozen=True, kw_only=True)
class LabelledPairs(_Embedding):
    role_names = ("sentence1", "sentence2")
    target_names = ("label",)
    metrics = ()
    step_metrics = tuple(f"{kind}_{similarity}" for kind in ("pearson", "spearman") for similarity in _SIMILARITIES)

    loss_type: str

    @property
    def spans_rows(self) -> bool:
        return self.loss_type == "online_contrastive"

    @property
    def role_prompts(self) -> tuple[str, ...]:
        return (self.spec.prompt_for(None),) * 2

    def encode(self, row: Json, parse: Parse) -> Example:
        own = PooledRow(row, parse, EXPECTED)
        first, seconds, label = own.first(), own.positives(), own.score(low=-1)
        if label is None or len(seconds) > 1 or own.negatives():
            raise BadRowError(f"--loss_type {self.loss_type} needs two texts and a label. For negatives, use infonce.")
        if self.loss_type != "cosine_similarity" and label not in (0, 1):
            raise BadRowError(f"the label is {label:g}, and --loss_type {self.loss_type} needs 0 or 1.")
        return Example((first, *seconds), (label,), roles=(0, 1))

    def denominator(self, step: StepTotals) -> float:
        return 1 if self.spans_rows else step.rows  # sentence-transformers sums the hard pairs' losses.

    def loss(self, outputs: Pooled, rows: BatchRows) -> Sums:
        return Sums(self._losses(outputs.values, rows.targets[:, 0]).sum())

    def step_loss(self, values: Tensor, texts: StepTexts, rows: Tensor) -> Sums:
        return Sums(self._losses(values, texts.targets[:, 0])[rows].sum())

    def observe(self, values: Tensor, texts: StepTexts) -> Tensor:
        import torch

        vectors = _unit(values) if self.spec.normalize else values
        first, second = vectors[0::2], vectors[1::2]
        cosine, difference = torch.cosine_similarity(first, second), first - second
        similarities = cosine, (first * second).sum(1), -difference.norm(dim=1), -difference.abs().sum(1)
        return torch.stack([texts.targets[:, 0], *similarities], 1)

    def summarize(self, observed: Tensor) -> Mapping[str, float]:
        import torch

        columns = observed.T.double()
        correlations = [torch.corrcoef(lines)[0, 1:] for lines in (columns, torch.stack([*map(_ranks, columns)]))]
        return dict(zip(self.step_metrics, torch.cat(correlations).tolist(), strict=True))

    def _losses(self, values: Tensor, labels: Tensor) -> Tensor:
        losses = labels.new_zeros(len(labels))
        for unit, weight in self._by_size(values):
            cosines = (unit[0::2] * unit[1::2]).sum(1)
            if self.loss_type == "cosine_similarity":
                losses = losses + weight * (cosines - labels).square()
                continue
            distances = 1 - cosines
            both = labels * distances.square() + (1 - labels) * (_MARGIN - distances).relu().square()
            losses = losses + weight * both * (_is_hard(distances.detach(), labels == 1) if self.spans_rows else 0.5)
        return losses


def _unit(vectors: Tensor) -> Tensor:
    lengths: Tensor = vectors.norm(dim=1, keepdim=True)
    return vectors / lengths.clamp(min=1e-12)


def _is_hard(distances: Tensor, is_positive: Tensor) -> Tensor:
    """A positive pair is hard if a negative one is closer, and a negative pair if a positive one is farther."""
    positives, negatives = distances[is_positive], distances[~is_positive]
    farthest = positives.max() if len(positives) > 1 else negatives.mean()
    closest = negatives.min() if len(negatives) > 1 else positives.mean()
    return (is_positive & (distances > closest)) | (~is_positive & (distances < farthest))


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, groups, counts = values.unique(return_inverse=True, return_counts=True)
    means: Tensor = counts.cumsum(0) - (counts.double() - 1) / 2
    return means[groups]
