"""Turns gradient checkpointing on for some of a model's layers."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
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


def offload_checkpoints(layers: list[Any]) -> None:
    """Keeps each checkpointed layer's input in host memory, until gradient checkpointing is next enabled."""
    for layer in layers:
        if checkpoint := getattr(layer, "_gradient_checkpointing_func", None):
            layer._gradient_checkpointing_func = partial(_offloading, checkpoint)


def _offloading(checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The memory is not pinned, since torch rounds pinned blocks up to a power of two."""
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.detach().to("cpu", copy=True), tensor.device), lambda saved: saved[0].to(saved[1])
    ):
        return checkpoint(*args, **kwargs)
