"""Builds the optimizer."""

from typing import Any

import torch

from swift.config.train import TrainArguments
from swift.llm.model.counts import full_shape


def build_optimizer(model: torch.nn.Module, args: TrainArguments) -> torch.optim.Optimizer:
    by_decay: dict[float, list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_matrix = len(full_shape(parameter)) > 1 and "bias" not in name
            by_decay.setdefault(args.weight_decay if is_matrix else 0.0, []).append(parameter)
    groups: list[dict[str, Any]] = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=args.peak_learning_rate)
    return torch.optim.AdamW(
        groups,
        lr=args.peak_learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
        fused=args.optim == "adamw_torch_fused",
    )
