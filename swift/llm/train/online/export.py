"""Writes the weights that a rollout engine takes over."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

_SHARD_BYTES = 2**29
_LAYER = re.compile(r".*?\.\d+\.")


def write_shards(model: Any, weights: Iterator[tuple[str, torch.Tensor]], folder: Path, as_published: bool) -> None:
    """Takes one tensor at a time, and holds no more than a shard. `as_published` gives the names of a model's files."""
    for number, shard in enumerate(_shards(weights), start=1):
        tensors = revert_weight_conversion(model, shard) if as_published else shard
        save_file({name: one.contiguous() for name, one in tensors.items()}, folder / f"model-{number:05}.safetensors")


def _shards(weights: Iterator[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    """A layer stays in one shard, since a model's files may join several of its tensors into one."""
    shard, size, last = dict[str, torch.Tensor](), 0, None
    for name, tensor in weights:
        layer = found[0] if (found := _LAYER.match(name)) else name
        if size >= _SHARD_BYTES and layer != last:
            yield shard
            shard, size = {}, 0
        shard[name], size, last = tensor, size + tensor.nbytes, layer
    if shard:
        yield shard
