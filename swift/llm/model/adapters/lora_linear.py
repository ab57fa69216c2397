"""PEFT's LoRA layer, with fewer passes over its wide inputs and outputs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora

from swift.llm.model.parameters import is_sharded


class LoraLinear(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or kwargs or self.lora_variant or self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        own: Any = self
        base, down, up = own.base_layer, own.lora_A["default"], own.lora_B["default"]
        dropout, scale = own.lora_dropout["default"], own.scaling["default"]
        if _can_fuse(x, base, down, up):
            rate = getattr(dropout, "p", 0.0) if self.training else 0.0
            return torch.as_tensor(_Fused.apply(x, base.weight, base.bias, down.weight, up.weight, scale, rate))
        output: torch.Tensor = base(x)
        change: torch.Tensor = up(down(dropout(x)) * scale)  # Scaled while it is narrow.
        return output + change.to(output.dtype)


def _can_fuse(x: torch.Tensor, base: Any, down: Any, up: Any) -> bool:
    """On GPUs the compiler does it. ZeRO-3 gathers a module's weights only when that is called."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or is_sharded(down.weight):
        return False
    frozen = not any(parameter.requires_grad for parameter in base.parameters())
    return (
        frozen and type(base) is torch.nn.Linear and up.bias is None and x.dtype == base.weight.dtype == up.weight.dtype
    )


class _Fused(torch.autograd.Function):
    """`x Wᵀ + b + scale * dropout(x) Aᵀ Bᵀ`. Each sum happens inside a matrix product."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scale: float,
        rate: float,
    ) -> torch.Tensor:
        dropped = dropped_places(x.numel(), rate)
        narrow = _without(x, dropped) @ down.T
        output = F.linear(x, weight, bias).contiguous()
        ctx.scale = scale / (1 - rate)
        output.view(-1, len(weight)).addmm_(narrow, up.T, alpha=ctx.scale)
        ctx.save_for_backward(x, weight, down, up, narrow, dropped)
        return output.detach()  # Or it would be a view, which callers may not change in place.

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, down, up, narrow, dropped = ctx.saved_tensors
        of_output = of_output.reshape(-1, len(weight))
        of_narrow = (of_output @ up).mul_(ctx.scale)
        of_down, of_up = of_narrow.T @ _without(x, dropped), (of_output.T @ narrow).mul_(ctx.scale)
        of_x = None
        if ctx.needs_input_grad[0]:
            of_x = of_narrow @ down
            of_x.view(-1).index_fill_(0, dropped, 0)
            of_x = of_x.addmm_(of_output, weight).view(x.shape)
        return of_x, None, None, of_down, of_up, None, None


def dropped_places(size: int, rate: float) -> torch.Tensor:
    """Each of `size` places with probability `rate`. Drawing the gaps between them takes far fewer random numbers."""
    if not rate:
        return torch.empty(0, dtype=torch.long)
    enough = math.ceil(size * rate + 8 * math.sqrt(size * rate) + 16)
    gaps = torch.rand(enough).neg_().log1p_().div_(math.log1p(-rate)).long().add_(1)
    places = gaps.cumsum_(0).sub_(1)
    return places[: int(torch.searchsorted(places, size))]


def _without(x: torch.Tensor, dropped: torch.Tensor) -> torch.Tensor:
    flat = x.reshape(-1)
    return (flat.index_fill(0, dropped, 0) if len(dropped) else flat).view(-1, x.shape[-1])
