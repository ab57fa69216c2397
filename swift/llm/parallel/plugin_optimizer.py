"""Builds a plug-in's optimizer, and fits it to what the engines and the schedule need."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer

from swift.config.errors import UsageError, first_line
from swift.llm.parallel.settings import OptimizerSettings
from swift.optimizers import optimizers_map
from swift.system.plugin_lines import defined_at


def plugin_optimizer(
    model: torch.nn.Module,
    settings: OptimizerSettings,
    usual: Callable[[], Optimizer],
    shards: Mapping[str, torch.Tensor] | None,
) -> Optimizer:
    assert settings.optimizer is not None
    trainer = SimpleNamespace(model=model, args=SimpleNamespace(**settings.flags), create_optimizer=usual)
    create = optimizers_map[settings.optimizer](trainer.args, trainer).create_optimizer
    named = f"--optimizer {settings.optimizer} ({defined_at(create)})"

    def created() -> Optimizer:
        with _whole_shapes(model):
            optimizer = create(model) if inspect.signature(create).parameters else create()
        if not isinstance(optimizer, Optimizer):
            raise UsageError(f"{named} returned {type(optimizer).__name__}, and must return a torch optimizer.")
        return optimizer

    if settings.steps_shards and (cause := _why_not_elementwise(created(), settings.steps_in_turns)):
        raise UsageError(
            f"{named} cannot step the flat shards that ZeRO and FSDP2 give it: {cause}. "
            "Leave out --deepspeed and --fsdp, or use an optimizer that updates each element by itself."
        )
    optimizer = created()
    trainable = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
    held = [set(group["params"]) for group in optimizer.param_groups]
    if left_out := [name for parameter, name in trainable.items() if not any(parameter in own for own in held)]:
        raise UsageError(f"{named} leaves out {len(left_out)} trainable parameters, such as {left_out[0]}.")
    groups = []
    for group, own in zip(optimizer.param_groups, held, strict=True):
        # The model's order is the same on all ranks, even if the plug-in collected its parameters in a set.
        if members := {name: parameter for parameter, name in trainable.items() if parameter in own}:
            stepped = members if shards is None else shards
            group["params"] = [stepped[name] for name in members if name in stepped]
            peak = settings.peak_learning_rate
            group["share_of_rate"] = float(group["lr"]) / peak if peak else 0.0
            groups.append(group)
    optimizer.param_groups[:] = groups
    return optimizer


@contextmanager
def _whole_shapes(model: torch.nn.Module) -> Iterator[None]:
    """ZeRO-3's parameters are empty, and a plug-in that groups them by shape would put all in one group."""
    emptied: dict[Any, torch.Tensor] = {one: one.data for one in model.parameters() if hasattr(one, "ds_shape")}
    for parameter in emptied:
        parameter.data = parameter.new_zeros(()).expand(parameter.ds_shape)
    try:
        yield
    finally:
        for parameter, data in emptied.items():
            parameter.data = data


def _why_not_elementwise(optimizer: Optimizer, in_turns: bool) -> str | None:
    """Steps a small matrix, and then two flat parts of it, in each of the optimizer's groups."""
    groups = [group for group in optimizer.param_groups if group["params"]]
    values = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0))

    def stepped(group: dict[str, Any], cut: Callable[[torch.Tensor], list[torch.Tensor]]) -> torch.Tensor:
        first, *gradients = values.to(group["params"][0].device)
        parts = [part.clone() for part in cut(first)]
        optimizer.param_groups, optimizer.state = [trial := group | {"lr": 0.1}], defaultdict(dict)
        for gradient in gradients:
            for part, own in zip(parts, cut(gradient), strict=True):
                part.grad = own.clone()
            for turn in [[part] for part in parts] if in_turns else [parts]:
                trial["params"] = turn
                optimizer.step()
        return torch.cat([part.flatten() for part in parts])

    try:
        for group in groups:
            whole, flat = stepped(group, lambda one: [one]), stepped(group, lambda one: [*one.flatten().split(40)])
            if not torch.allclose(whole, flat, atol=1e-5):
                return "its update depends on whole tensors" + ", or on how often step() is called" * in_turns
    except Exception as error:
        return f"a trial raised {type(error).__name__}: {first_line(error).rstrip('.')}"
    return None
