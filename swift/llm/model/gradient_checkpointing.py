"""Turns gradient checkpointing on for some of a model's layers."""

import logging
from typing import Any

from torch.nn import Module

from swift.llm.model.structure import layers_of

logger = logging.getLogger(__name__)


def enable_gradient_checkpointing(model: Any, layers: list[Module], count: int, towers: bool | None = None) -> None:
    """Checkpoints the first `count` layers, and the vision towers unless `towers` is False."""
    if not count and not towers:
        return
    if not model.supports_gradient_checkpointing:
        logger.warning("%s has no gradient checkpointing, so it is off.", type(model).__name__)
        return
    # The method was renamed in the range of transformers that we support.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # Only reentrant checkpointing needs a gradient for the embeddings.
    in_towers = [layer for layer in layers_of(model) if layer not in layers]
    for layer in layers[count:] + (in_towers if towers is False else []):
        layer.gradient_checkpointing = False  # type: ignore[assignment]
