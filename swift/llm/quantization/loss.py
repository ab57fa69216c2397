"""The validation loss of a model as transformers runs it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.rows import Row, Sequence
from swift.llm.model.structure import gives_scores
from swift.llm.quantization.batches import batch_of, model_inputs
from swift.llm.tasks.pairs import CHOSEN, logistic_loss


@torch.no_grad()
def validation_loss(model: Any, rows: Iterable[Row], vision: MediaProcessor | None) -> float:
    """The mean cross-entropy of the trained tokens, of the chosen answer in a pair. A reward model's is pairwise."""

    def predictions(sequence: Sequence) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        batch = batch_of([sequence], vision).to(model.device)
        logits = model(**model_inputs(batch), use_cache=False).logits[0]
        return logits, batch.predictors.to(logits.device), batch.targets.to(logits.device)

    total, count = 0.0, 0
    for row in rows:
        if gives_scores(model):
            chosen, rejected = (predictions(sequence)[0].float() for sequence in row.sequences)
            total, count = total + logistic_loss(chosen - rejected).item(), count + 1
            continue
        for logits, predictors, targets in map(predictions, row.side(CHOSEN).sequences):
            total += cross_entropy(logits[predictors].float(), targets, reduction="sum").item()
            count += len(targets)
    return total / count
