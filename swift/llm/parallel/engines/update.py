"""The optimizer's step, for the engines that have none of their own."""

import math
from collections.abc import Callable

import torch

from swift.llm.parallel.engines.base import LossScale
from swift.llm.parallel.optimizer import set_learning_rate

_FIRST_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 2000


def first_loss_scale(dtype: torch.dtype) -> LossScale | None:
    return LossScale(_FIRST_SCALE, 0) if dtype == torch.float16 else None


def update(
    optimizer: torch.optim.Optimizer,
    learning_rate: float,
    max_norm: float,
    loss_scale: LossScale | None,
    sum_over_shards: Callable[[torch.Tensor], torch.Tensor] = lambda total: total,
) -> tuple[float, LossScale | None]:
    """Unscales, clips and applies the gradients unless they are not finite. Returns their norm and the next scale."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        if parameter.grad is None:  # Sharded engines cannot tell unused from zero, and all engines must agree.
            parameter.grad = torch.zeros_like(parameter)
    gradients = [parameter.grad for parameter in parameters]
    scale = loss_scale.scale if loss_scale else 1.0
    norm = sum_over_shards(torch.nn.utils.get_total_norm(gradients).double().square()).sqrt().item() / scale
    if math.isfinite(norm):
        if gradients and (factor := min(1.0, (max_norm or math.inf) / (norm + 1e-6)) / scale) != 1:
            torch._foreach_mul_(gradients, factor)
        set_learning_rate(optimizer, learning_rate)
        optimizer.step()
    optimizer.zero_grad()
    return norm, loss_scale and _next_scale(loss_scale, overflowed=not math.isfinite(norm))


def _next_scale(now: LossScale, overflowed: bool) -> LossScale:
    if overflowed:
        return LossScale(max(1.0, now.scale / 2), 0)
    if now.steady_steps + 1 == _STEPS_TO_DOUBLE:
        return LossScale(now.scale * 2, 0)
    return LossScale(now.scale, now.steady_steps + 1)
