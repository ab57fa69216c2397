"""Reads a model's weight files one tensor at a time, dequantizing MXFP4, and writes them in transformers' format."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from swift.config.errors import UsageError
from swift.llm.model.loading.source import weight_paths

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def read_files(folder: Path, mxfp4_as: torch.dtype | None = None, shapes_only: bool = False) -> Iterator[NamedTensors]:
    """Yields the tensors of each file. With `shapes_only` they are on the meta device."""
    halves: dict[str, dict[str, torch.Tensor]] = {}  # A weight's blocks and scales may lie in different files.
    for path in weight_paths(folder):
        tensors = ((key, tensor.to("meta") if shapes_only else tensor.clone()) for key, tensor in _mapped(path))
        yield _dequantized(tensors, halves, mxfp4_as) if mxfp4_as else tensors
    for name, found in halves.items():
        raise UsageError(f"{folder} is damaged: {name} needs blocks and scales, and has only its {min(found)}.")


def _dequantized(tensors: NamedTensors, halves: dict[str, dict[str, torch.Tensor]], dtype: torch.dtype) -> NamedTensors:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for key, tensor in tensors:
        name, _, half = key.rpartition("_")
        if half not in ("blocks", "scales") or tensor.is_floating_point():
            yield key, tensor
            continue
        halves.setdefault(name, {})[half] = tensor
        if len(halves[name]) == 2:
            pair = halves.pop(name)
            experts, outputs, groups, pairs = pair["blocks"].shape
            if tensor.is_meta:
                yield name, torch.empty(experts, 2 * groups * pairs, outputs, dtype=dtype, device="meta")
            else:
                yield name, convert_moe_packed_tensors(pair["blocks"], pair["scales"], dtype=dtype)


def _mapped(path: Path) -> NamedTensors:
    try:
        if path.suffix == ".bin":
            yield from torch.load(path, "cpu", weights_only=True, mmap=True).items()
            return
        with safe_open(path, "pt") as file:
            keys = list(file.keys())
        for key in keys:
            with safe_open(path, "pt") as file:  # Without reopening, all that has been read would stay mapped.
                yield key, file.get_tensor(key)
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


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
