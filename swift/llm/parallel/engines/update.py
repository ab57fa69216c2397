"""The loss scale and the optimizer's step, which DDP and FSDP2 share. DeepSpeed has its own."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import GradScale
from swift.llm.parallel.optimizer import set_learning_rate
from swift.llm.parallel.settings import OptimizerSettings

_FIRST_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 2000


class TorchEngine:
    optimizer: torch.optim.Optimizer

    def __init__(self, optimizer: OptimizerSettings, parallel: ParallelContext, dtype: torch.dtype) -> None:
        self._settings, self._parallel, self._dtype = optimizer, parallel, dtype
        self.loss_scale = GradScale(_FIRST_SCALE, 0) if dtype == torch.float16 else None

    @property
    def _scale(self) -> float:
        return self.loss_scale.scale if self.loss_scale else 1.0

    def writable(self, parameter: torch.Tensor) -> AbstractContextManager[Any]:
        return nullcontext()

    def refresh_weights(self) -> None:
        """The optimizer steps the model's own tensors."""

    def _backward(self, totals: torch.Tensor, weight: float) -> torch.Tensor:
        (totals[0] * weight * self._scale * self._parallel.data_size).backward()  # torch takes the mean over ranks.
        return totals.detach()

    def _update(self, learning_rate: float, sum_over_shards: Callable[[torch.Tensor], torch.Tensor]) -> float:
        """Unscales, clips and applies the gradients unless they are not finite. Returns their norm."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            if parameter.grad is None:  # Sharded engines cannot tell unused from zero, and all engines must agree.
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        norm = sum_over_shards(torch.nn.utils.get_total_norm(gradients).double().square()).sqrt().item() / self._scale
        if math.isfinite(norm):
            factor = min(1.0, (self._settings.max_grad_norm or math.inf) / (norm + 1e-6)) / self._scale
            if gradients and factor != 1:
                torch._foreach_mul_(gradients, factor)
            set_learning_rate(self.optimizer, learning_rate)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss_scale = self.loss_scale and _next_scale(self.loss_scale, overflowed=not math.isfinite(norm))
        return norm


def _next_scale(now: GradScale, overflowed: bool) -> GradScale:
    if overflowed:
        return GradScale(max(1.0, now.scale / 2), 0)
    if now.steady_steps + 1 == _STEPS_TO_DOUBLE:
        return GradScale(now.scale * 2, 0)
    return GradScale(now.scale, now.steady_steps + 1)
