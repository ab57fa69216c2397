"""Turns prepared rows into a transformers model's own inputs. Nothing is padded."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from swift.llm.data.batching.micro_batch import MicroBatch, collate
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.rows import Row, Sequence


def batch_of(sequences: list[Sequence], vision: MediaProcessor | None) -> MicroBatch:
    return collate([vision.expand(one) if vision else one for one in sequences], padded=True)


def model_inputs(batch: MicroBatch) -> dict[str, Any]:
    return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, **batch.media}


def calibration_inputs(rows: Iterable[Row], vision: MediaProcessor | None, batch_size: int) -> list[dict[str, Any]]:
    """Only texts of equal length share a pass, since padding would enter the statistics. -1 sets no limit."""
    sequences = [sequence for row in rows for sequence in row.sequences]
    passes = [[sequence] for sequence in sequences if sequence.attachment]
    for _, group in groupby(sorted((one for one in sequences if not one.attachment), key=len), key=len):
        equal = list(group)
        size = batch_size if batch_size > 0 else len(equal)
        passes += [equal[start : start + size] for start in range(0, len(equal), size)]
    inputs = [model_inputs(batch_of(one, vision)) for one in passes]
    # The model is traced once, so every pass has to name the same inputs.
    absent = dict.fromkeys(name for one in inputs for name in one)
    return [absent | one for one in inputs]
