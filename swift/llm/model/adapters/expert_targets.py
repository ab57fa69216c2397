"""Experts that are fused into one tensor have no modules, so PEFT adapts them through `target_parameters`."""

import copy
import logging
from collections.abc import Callable, Collection
from typing import Any

import peft
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

from swift.config.errors import UsageError
from swift.llm.model.parameters import full_shape

logger = logging.getLogger(__name__)

GATE_UP = "gate_up_proj"
# These are the projections in each fused weight, by the names they have where experts are separate modules.
_PROJECTIONS = {
    GATE_UP: (("gate_proj", "w1"), ("up_proj", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj", "w2"),),
}


def fused_weights(modules: dict[str, Any]) -> list[str]:
    """Names the parameters that hold one matrix per expert."""
    return [
        f"{name}.{own}"
        for name, module in modules.items()
        if name.endswith("experts") or type(module).__name__.endswith("Experts")
        for own, parameter in module.named_parameters(recurse=False)
        if len(full_shape(parameter)) == 3
    ]


def spellings(weight: str) -> list[list[str]]:
    """Lists, for each projection in a fused weight, the full names that select it."""
    parent, _, own = weight.rpartition(".")
    return [
        [weight, *(f"{parent}.{expert}{name}" for name in names for expert in ("", "0."))]
        if own in _PROJECTIONS
        else [weight, *([parent] if own == "weight" else [])]
        for names in _PROJECTIONS.get(own, ((),))
    ]


def select(weights: list[str], matches: Callable[[str], bool], dense: Collection[str]) -> list[str]:
    """Returns the weights whose projections all match. `dense` holds the ordinary modules that match."""
    found = {weight: [any(map(matches, names)) for names in spellings(weight)] for weight in weights}
    if halved := next((weight for weight, hits in found.items() if any(hits) and not all(hits)), None):
        problem = f"The experts' gate_proj and up_proj are one weight, such as {halved}, and only one is a target"
        remedy = f"Name both, or {GATE_UP}."
        if not any(name.endswith((".gate_proj", ".up_proj", ".w1", ".w3")) for name in dense):
            raise UsageError(f"{problem}. {remedy}")
        logger.warning("%s, so it is adapted only outside the experts. %s", problem, remedy)
    return [weight for weight, hits in found.items() if all(hits)]


def shortened(chosen: list[str], weights: list[str]) -> list[str]:
    """Shortens names to endings such as `experts.down_proj`, if those select no other weight."""
    endings = {".".join(name.split(".")[-2:]) for name in chosen}
    others = set(weights) - set(chosen)
    return chosen if any(name.endswith(tuple(endings)) for name in others) else sorted(endings)


def parameters_of(config: Any, model: Any) -> set[str]:
    """Returns the config's `target_parameters`, with those that PEFT derives from `target_modules`."""
    convert_peft_config_for_transformers(converted := copy.deepcopy(config), model, None)
    return set(converted.target_parameters or ())


def peft_renames_experts(model: Any) -> bool:
    """Tells whether PEFT reads module names as fused weights, and widens a regex to every layer."""
    return bool(parameters_of(peft.LoraConfig(target_modules=["down_proj", "w2"]), model))
