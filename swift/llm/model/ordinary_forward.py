"""Lets code outside the training loop call the model with padded inputs, as it would any transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from swift.llm.model.objective import Objective


@contextmanager
def ordinary_forward(objective: Objective) -> Iterator[None]:
    """Compiled layers run uncompiled meanwhile, so that new shapes cost no new graphs."""
    path = objective.path
    objective.take(replace(path, padded=True, mlp_tiles=1))
    try:
        with torch.compiler.set_stance("force_eager") if path.compiled else nullcontext():
            yield
    finally:
        objective.take(path)
