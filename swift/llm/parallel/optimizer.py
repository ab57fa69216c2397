"""Builds the optimizer."""

from collections.abc import Mapping
from typing import Any

import torch

from swift.llm.model.parameters import full_shape
from swift.llm.model.structure import parts_of
from swift.llm.parallel.plugin_optimizer import plugin_optimizer
from swift.llm.parallel.settings import OptimizerSettings


def build_optimizer(
    model: torch.nn.Module, settings: OptimizerSettings, shards: Mapping[str, torch.Tensor] | None = None
) -> torch.optim.Optimizer:
    """The optimizer steps the trainable parameters, or this rank's `shards` of them."""
    if settings.optimizer:
        return plugin_optimizer(model, settings, lambda: _by_flags(model, settings, None), shards)
    return _by_flags(model, settings, shards)


def _by_flags(
    model: torch.nn.Module, settings: OptimizerSettings, shards: Mapping[str, torch.Tensor] | None
) -> torch.optim.Optimizer:
    parts, peak = parts_of(model), settings.peak_learning_rate
    rates = {"llm": None, "vit": settings.vit_lr, "aligner": settings.aligner_lr}
    alike: dict[tuple[float, float], list[torch.Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = (len(full_shape(parameter)) > 1 or "lora_magnitude" in name) and "bias" not in name
            rate = rates[parts[parameter]]
            share = 1.0 if rate is None else rate and rate / peak
            members = alike.setdefault((settings.weight_decay if decays else 0.0, share), [])
            members += [parameter] if shards is None else [shards[name]] if name in shards else []
    groups: list[dict[str, Any]] = [
        {"params": members, "weight_decay": decay, "lr": peak * share, "share_of_rate": share}
        for (decay, share), members in alike.items()
    ]
    if settings.optim == "sgd":
        return torch.optim.SGD(groups, lr=peak)
    betas = settings.adam_beta1, settings.adam_beta2
    adam: dict[str, Any] = {"lr": peak, "betas": betas, "eps": settings.adam_epsilon}
    if settings.optim.endswith("8bit"):
        from bitsandbytes import optim

        kind: type[torch.optim.Optimizer] = optim.PagedAdamW8bit if "paged" in settings.optim else optim.AdamW8bit
        return kind(groups, **adam)
    return torch.optim.AdamW(groups, **adam, fused=settings.optim == "adamw_torch_fused")


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["share_of_rate"]
