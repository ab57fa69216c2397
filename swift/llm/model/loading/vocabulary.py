"""Resizes a model's embedding and head."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from swift.llm.model.loading.source import ModelSource
from swift.llm.model.parameters import full_shape

Writable = Callable[[torch.Tensor], AbstractContextManager[Any]]


def grow_vocabulary(model: Any, source: ModelSource, writable: Writable = nullcontext) -> None:
    """Adds rows for the tokens of `--new_special_tokens`."""
    if source.overrides.new_tokens:
        resize_vocabulary(model, max(len(source.tokenizer()), vocabulary_rows(model)), writable)


def vocabulary_rows(model: Any) -> int:
    return full_shape(model.get_input_embeddings().weight)[0]


def resize_vocabulary(model: Any, size: int, writable: Writable = nullcontext) -> None:
    """A new token's row starts as the mean of the others, which is the same under every engine."""
    if size == (before := vocabulary_rows(model)):
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    weights = [model.get_input_embeddings().weight, model.get_output_embeddings().weight] if size > before else []
    for weight in dict.fromkeys(weights):
        with writable(weight):
            weight.data[before:] = weight.data[:before].mean(0, dtype=torch.float32)
