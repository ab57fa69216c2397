"""Keeps the ranks' collectives the same in a mixture of experts, whichever experts their tokens are routed to."""

from typing import Any

import torch


def expert_blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the outermost modules that route tokens to experts."""
    if _routes(module):
        return [module]
    return [block for child in module.children() for block in expert_blocks(child)]


def _routes(module: torch.nn.Module) -> bool:
    """Looks for a child called experts, or for a list of modules beside a layer with one output for each."""
    children = dict(module.named_children())
    if any(name.endswith("experts") for name in children):
        return True
    lists = [child for child in children.values() if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)]
    outputs = {getattr(child, "out_features", None) for child in children.values()}
    return any(len(experts) > 1 and len(experts) in outputs for experts in lists)


def tie_gradients(block: torch.nn.Module, *, to_all_experts: bool) -> None:
    """Makes the block's backward pass end at its input, and with `to_all_experts` give each of them a gradient there.

    Sharded engines reduce gradients as they appear. Tied to one point, they appear on every rank, and in one order.
    """

    def before(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return None
        weights = [weight for weight in block.parameters() if weight.requires_grad and to_all_experts]
        if args:
            return (_tied(args[0], weights), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: _tied(kwargs[first], weights)}

    if any(weight.requires_grad for weight in block.parameters()):
        block.register_forward_pre_hook(before, with_kwargs=True)


def _tied(hidden: torch.Tensor, weights: list[torch.nn.Parameter]) -> Any:
    return _Tie.apply(hidden if hidden.requires_grad else hidden.detach().requires_grad_(), *weights)


class _Tie(torch.autograd.Function):
    """Acts as the identity, but also gives the weights a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.zeros = [weight.new_zeros(()).expand(weight.shape) for weight in weights]
        return hidden.clone()  # A view would break in a block that scales its input in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradient, *ctx.zeros
