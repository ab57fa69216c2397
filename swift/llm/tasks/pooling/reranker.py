"""Rerankers, which score a query together with each of its documents: with a score head, or by a model's yes or no."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.rows import Row, StepTotals
from swift.llm.data.store.examples import Example, Parse
from swift.llm.data.store.row_store import RowList, RowStore
from swift.llm.data.values import Json
from swift.llm.tasks.base import Mean, Pooled, Sums
from swift.llm.tasks.pooling.base import PoolingTask
from swift.llm.tasks.pooling.rows import PooledRow, paired

if TYPE_CHECKING:
    from swift.llm.data.batching.loader import BatchLoader, StepSource
    from swift.llm.data.batching.micro_batch import BatchRows

EXPECTED = "query, positive and negative, or sentence1, sentence2 and label, or messages and positive_messages"
POSITIVE, NEGATIVE = range(2)
_HEAVIEST = 512


@dataclass(frozen=True, kw_only=True)
class Reranker(PoolingTask):
    """A step draws groups from each row: a positive, followed by its negatives. A labelled pair is a group of one."""

    role_names = ("positive", "negative")
    target_names = ("label",)
    metrics = ("acc", "mrr", "ndcg")

    loss_type: str
    max_positive_samples: int
    max_negative_samples: int
    listwise_reranker_temperature: float
    listwise_reranker_min_group_size: int

    @property
    def is_listwise(self) -> bool:
        return self.loss_type == "listwise_reranker"

    def encode(self, row: Json, parse: Parse) -> Example:
        own = PooledRow(row, parse, EXPECTED)
        query, positives, negatives, label = own.first(), own.positives(), own.negatives(), own.score(low=0)
        if query.messages[-1].role == "assistant":
            raise BadRowError('the query ends in an answer. Put the documents in "positive_messages".')
        if label not in (None, 1) and (negatives or self.is_listwise):
            raise BadRowError(f"its label is {label:g}, so the row has no positive. Only pointwise pairs take labels.")
        size, least = 1 + min(len(negatives), self.max_negative_samples), self.listwise_reranker_min_group_size
        if self.is_listwise and size < least:
            raise BadRowError(f"the row gives a list of {size}, and a listwise loss needs {least}. Add negatives.")
        roles = (POSITIVE,) * len(positives) + (NEGATIVE,) * len(negatives)
        pairs = tuple(paired(query, document) for document in (*positives, *negatives))
        return Example(pairs, (1.0 if label is None else label,), roles=roles)

    def check_data(self, store: RowStore, order: RowOrder) -> None:
        has_negatives = self.max_negative_samples and any(store.totals(np.arange(len(store))).trained_by_role[1:])
        if not has_negatives and store.targets.min() == 1:
            raise UsageError(
                "Every pair is a positive one, so the reranker would learn to call everything relevant. "
                """Add negatives or labels. To rename a column: --columns '{"yours": "label"}'."""
            )

    def step_source(self, loader: BatchLoader) -> StepSource:
        return replace(loader, draw=self._drawn)

    def heaviest(self, store: RowStore) -> RowStore:
        by_size = [np.argsort(-sizes)[:_HEAVIEST] for sizes in (store.tokens, store.tokens / store.trained)]
        return RowList([self._with_longest(store[row]) for row in np.unique(by_size).tolist()], store)

    def denominator(self, step: StepTotals) -> float:
        return step.trained_by_role[POSITIVE] if self.is_listwise else step.trained_tokens

    def loss(self, outputs: Pooled, rows: BatchRows) -> Sums:
        import torch
        import torch.nn.functional as F

        scores, opens_group = outputs.values[:, 0], rows.owners % 2 == POSITIVE
        labels, groups = opens_group * rows.targets[rows.owners // 2, 0], opens_group.cumsum(0) - 1
        places = torch.arange(len(scores), device=scores.device) - torch.searchsorted(groups, groups)
        # Each group gets a line. There are no more groups than scores, and counting them would wait for the GPU.
        lists = scores.new_full((len(scores), min(len(scores), 1 + self.max_negative_samples)), -torch.inf)
        lists[:, 0] = 0
        lists = lists.index_put((groups, places), scores)
        if self.is_listwise:
            loss = -(lists / self.listwise_reranker_temperature).log_softmax(1)[:, 0].sum()
        else:
            loss = F.binary_cross_entropy_with_logits(scores, labels, reduction="sum")
        is_list = lists.isfinite().sum(1) > 1
        ranks = (lists >= lists[:, :1]).sum(1)  # A tie counts against the positive.
        metrics = {
            "acc": Mean.of(((scores > 0) == (labels >= 0.5)).float()),
            "mrr": Mean((is_list / ranks).sum(), is_list.sum()),
            "ndcg": Mean((is_list / (ranks + 1).log2()).sum(), is_list.sum()),
        }
        return Sums(loss, metrics)

    def _drawn(self, row: Row, rng: np.random.Generator) -> Row:
        return self._grouped(row, lambda places, most: sorted(rng.permutation(places)[:most].tolist()))

    def _with_longest(self, row: Row) -> Row:
        return self._grouped(row, lambda places, most: sorted(places, key=lambda at: -len(row.sequences[at]))[:most])

    def _grouped(self, row: Row, choose: Callable[[list[int], int], list[int]]) -> Row:
        positives, negatives = ([at for at, own in enumerate(row.roles) if own == role] for role in range(2))
        chosen = [
            place
            for positive in choose(positives, self.max_positive_samples)
            for place in (positive, *choose(negatives, self.max_negative_samples))
        ]
        sequences = tuple(row.sequences[place] for place in chosen)
        return replace(row, sequences=sequences, roles=tuple(row.roles[place] for place in chosen))
