"""Measures parameters that may be sharded. Only metadata is read, so no rank waits for another."""

import math
from dataclasses import dataclass

import torch


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    if packed := getattr(parameter, "quant_state", None):  # bitsandbytes packs a 4-bit weight into another shape.
        return tuple(packed.shape)
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh")


@dataclass(frozen=True)
class ParameterCounts:
    model_class: str
    total: int
    trainable: int

    def __str__(self) -> str:
        trainable = f"{self.trainable / 1e6:.4f}M Trainable [{self.trainable / self.total:.4%}]"
        return f"{self.model_class}: {self.total / 1e6:.4f}M Params ({trainable})"


def count_parameters(model: torch.nn.Module) -> ParameterCounts:
    sizes = [(math.prod(full_shape(parameter)), parameter.requires_grad) for parameter in model.parameters()]
    trainable = sum(size for size, requires_grad in sizes if requires_grad)
    return ParameterCounts(type(model).__name__, sum(size for size, _ in sizes), trainable)
