"""Speeds up PEFT's LoRA layer by reading its wide inputs and outputs fewer times."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor

from swift.llm.model.parameters import is_sharded


class LoraLinear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.lora_variant or self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        own: Any = self
        base, down, up = own.base_layer, own.lora_A["default"], own.lora_B["default"]
        dropout, scale = own.lora_dropout["default"], own.scaling["default"]
        if _can_fuse(x, base, down, up):
            rate = getattr(dropout, "p", 0.0) if self.training else 0.0
            return torch.as_tensor(_Fused.apply(x, base.weight, base.bias, down.weight, up.weight, scale, rate))
        output: Tensor = base(x)
        change: Tensor = up(down(dropout(x)) * scale)  # Scaling is cheapest at the low rank.
        return output + change.to(output.dtype)


def _can_fuse(x: Tensor, base: Any, down: Any, up: Any) -> bool:
    """On GPUs torch.compile fuses it. ZeRO-3 gathers a module's weights only when that module is called."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or is_sharded(down.weight):
        return False
    frozen = not any(parameter.requires_grad for parameter in base.parameters())
    is_plain = type(base) is torch.nn.Linear and up.bias is None
    return frozen and is_plain and x.dtype == base.weight.dtype == up.weight.dtype


class _Fused(torch.autograd.Function):
    """Computes `x Wᵀ + b + scale * dropout(x) Aᵀ Bᵀ`, with each sum inside a matrix product."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float, rate: float
    ) -> Tensor:
        dropped = dropped_places(x.numel(), rate)
        narrow = _without(x, dropped) @ down.T
        output = F.linear(x, weight, bias).contiguous()
        ctx.scale = scale / (1 - rate)
        output.view(-1, len(weight)).addmm_(narrow, up.T, alpha=ctx.scale)
        ctx.save_for_backward(x, weight, down, up, narrow, dropped)
        return output.detach()  # Otherwise it would be a view, which callers may not change in place.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, narrow, dropped = ctx.saved_tensors
        grad_output = grad_output.reshape(-1, len(weight))
        grad_narrow = (grad_output @ up).mul_(ctx.scale)
        grad_down, grad_up = grad_narrow.T @ _without(x, dropped), (grad_output.T @ narrow).mul_(ctx.scale)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = grad_narrow @ down
            grad_x.view(-1).index_fill_(0, dropped, 0)
            grad_x = grad_x.addmm_(grad_output, weight).view(x.shape)
        return grad_x, None, None, grad_down, grad_up, None, None


def dropped_places(size: int, rate: float) -> Tensor:
    """Draws each of `size` indices with probability `rate`, by their gaps, which needs few random numbers."""
    if not rate:
        return torch.empty(0, dtype=torch.long)
    enough = math.ceil(size * rate + 8 * math.sqrt(size * rate) + 16)
    gaps = torch.rand(enough).neg_().log1p_().div_(math.log1p(-rate)).long().add_(1)
    places = gaps.cumsum_(0).sub_(1)
    return places[: int(torch.searchsorted(places, size))]


def _without(x: Tensor, dropped: Tensor) -> Tensor:
    flat = x.reshape(-1)
    return (flat.index_fill(0, dropped, 0) if len(dropped) else flat).view(-1, x.shape[-1])
