"""Writes a whole model in transformers' format."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def model_writer(model: Any, parameters: dict[str, torch.Tensor], dtype: torch.dtype) -> Callable[[Path], None]:
    """Writes the model with these whole parameters in place of its own, which may be shards or float32 copies."""
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    state = {
        name: parameters[first_names[id(tensor)]] if id(tensor) in first_names else tensor.to("cpu", copy=True)
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    snapshot = copy.copy(model)  # Saving changes the config, and the model trains on meanwhile.
    snapshot.config = copy.deepcopy(model.config)

    def write(folder: Path) -> None:
        snapshot.save_pretrained(folder, state_dict=state, max_shard_size="5GB")
        snapshot.config.dtype = dtype  # save_pretrained took the dtype from the live parameters.
        snapshot.config.save_pretrained(folder)

    return write
