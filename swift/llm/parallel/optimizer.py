"""Builds the optimizer."""

from collections.abc import Mapping
from typing import Any

import torch

from swift.config.train import TrainArguments
from swift.llm.model.parameters import full_shape
from swift.llm.model.structure import parts_of


def build_optimizer(
    model: torch.nn.Module, args: TrainArguments, shards: Mapping[str, torch.Tensor] | None = None
) -> torch.optim.Optimizer:
    """It steps the trainable parameters, or in their place the `shards` of those that this rank has a part of."""
    parts, peak = parts_of(model), args.peak_learning_rate
    rates = {"llm": None, "vit": args.vit_lr, "aligner": args.aligner_lr}
    alike: dict[tuple[float, float], list[torch.Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = (len(full_shape(parameter)) > 1 or "lora_magnitude" in name) and "bias" not in name
            rate = rates[parts[parameter]]
            share = 1.0 if rate is None else rate and rate / peak
            members = alike.setdefault((args.weight_decay if decays else 0.0, share), [])
            members += [parameter] if shards is None else [shards[name]] if name in shards else []
    groups: list[dict[str, Any]] = [
        {"params": members, "weight_decay": decay, "share_of_rate": share} for (decay, share), members in alike.items()
    ]
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=peak)
    adam: dict[str, Any] = {"lr": peak, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim.endswith("8bit"):
        from bitsandbytes import optim

        optimizer: torch.optim.Optimizer = (optim.PagedAdamW8bit if "paged" in args.optim else optim.AdamW8bit)(
            groups, **adam
        )
        return optimizer
    return torch.optim.AdamW(groups, **adam, fused=args.optim == "adamw_torch_fused")


def state_bytes(args: TrainArguments) -> int:
    """What the optimizer keeps for each trained number."""
    return 0 if args.optim == "sgd" else 2 if args.optim.endswith("8bit") else 8


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["share_of_rate"]
