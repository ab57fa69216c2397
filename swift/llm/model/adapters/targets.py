"""Chooses what gets an adapter. Experts that are fused into one tensor have no modules, and are `target_parameters`."""

import copy
import logging
import re
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from transformers.pytorch_utils import Conv1D

from swift.config.choices import ModelPart
from swift.config.errors import UsageError
from swift.llm.model.adapters.module_paths import ends_in
from swift.llm.model.parameters import full_shape
from swift.llm.model.structure import head_of, parts_of

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"
NOTHING_TO_TRAIN = "Nothing would be trained. Set --freeze_llm, --freeze_vit or --freeze_aligner to false."
GATE_UP = "gate_up_proj"
# These are the projections in each fused weight, by the names they have where experts are separate modules.
_PROJECTIONS = {
    GATE_UP: (("gate_proj", "w1"), ("up_proj", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj", "w2"),),
}


@dataclass(frozen=True)
class Targets:
    modules: str | list[str]
    parameters: list[str] = field(default_factory=list)  # These are the fused weights of experts.
    doubles_rank: bool = False  # PEFT doubles the rank of a fused gate_up_proj whose two halves were named separately.


def find_targets(model: Any, wanted: tuple[str, ...], frozen: Set[ModelPart] = frozenset()) -> Targets:
    parts, everything = parts_of(model), dict(model.named_modules())
    embedding = next(name for name, module in everything.items() if module is model.get_input_embeddings())
    wanted = tuple(embedding.rpartition(".")[2] if name == "all-embedding" else name for name in wanted)
    modules = {name: module for name, module in everything.items() if parts[module] not in frozen}
    head = head_of(model)
    linear = {name for name, module in modules.items() if _is_linear(module) and module is not head}
    fused = fused_weights(modules)
    known = [*modules, *(name for weight in fused for names in _spellings(weight) for name in names)]
    for target in wanted:
        # PEFT only objects when no name at all matches, so one typo among several would pass.
        if target != ALL_LINEAR and not any(ends_in(name, target) for name in known):
            which = "module that is trained" if frozen else "module"
            experts = f" The experts' weights end in: {_endings(fused)}." if fused else ""
            hint = f"The linear layers end in: {_endings(linear)}.{experts}"
            raise UsageError(f"--target_modules {target} matches no {which}. {hint}")
    adaptable = {name for name in linear if not _is_bypassed(name, everything)}
    is_renamed = bool(fused) and _peft_renames_experts(model)
    is_shorthand = wanted == (ALL_LINEAR,) and adaptable == linear and not frozen
    named = {name for name in modules if ends_in(name, *wanted)}
    chosen = _select_fused(fused, lambda name: ends_in(name, *wanted), named)
    named -= {name.rpartition(".")[0] for name in chosen}
    if fused and not chosen and ALL_LINEAR in wanted and not (is_shorthand and is_renamed):
        logger.warning(
            "all-linear leaves out this model's fused experts. To adapt them too, add %s to --target_modules.",
            " ".join(sorted({".".join(name.split(".")[-2:]) for name in fused})),
        )
    if is_shorthand:
        return Targets(ALL_LINEAR)
    # An ending may also occur in a frozen part, or be read by PEFT as an expert's. Only whole names will do then.
    left_out = [name for weight in {*fused} - {*chosen} for names in _spellings(weight) for name in names]
    if not frozen and not (is_renamed and any(ends_in(name, *wanted) for name in left_out)):
        named = {target for target in wanted if any(ends_in(name, target) for name in named)}
    targets = sorted(named | adaptable if ALL_LINEAR in wanted else named)
    if not targets and not chosen:
        raise UsageError(NOTHING_TO_TRAIN)
    by_halves = any(not ends_in(name, *wanted) for name in chosen if name.endswith(GATE_UP))
    parameters = _shortened(chosen, fused_weights(everything))
    return Targets(targets, parameters, is_renamed and by_halves)


def find_regex_targets(model: Any, pattern: str, frozen: Set[ModelPart]) -> Targets:
    parts, modules, regex = parts_of(model), dict(model.named_modules()), re.compile(pattern)
    named, fused = [name for name in modules if regex.fullmatch(name)], fused_weights(modules)
    chosen = _select_fused(fused, lambda name: bool(regex.fullmatch(name)), named)
    holders = {name.rpartition(".")[0] for name in chosen}
    if not (matched := {parts[modules[name]] for name in {*named, *holders}}):
        example = next(name for name, module in modules.items() if _is_linear(module) and parts[module] == "llm")
        raise UsageError(f"--target_regex {pattern} matches no module. It must match a whole name, such as {example}.")
    for part in sorted(matched & frozen):
        logger.warning("--target_regex matches the %s, whose adapter learns only with --freeze_%s false.", part, part)
    is_renamed = bool(fused) and _peft_renames_experts(model)
    is_exact = named and not is_renamed and holders.isdisjoint(named)
    gate_ups = [weight for weight in chosen if weight.endswith(GATE_UP)]
    halves = (name for weight in gate_ups for names in _spellings(weight) for name in names[1:])
    targets = pattern if is_exact else sorted({*named} - holders)
    return Targets(targets, _shortened(chosen, fused), is_renamed and any(map(regex.fullmatch, halves)))


def find_whole_modules(model: Any, wanted: tuple[str, ...], has_new_tokens: bool) -> list[str]:
    """Resolves `--modules_to_save`, the modules that are trained in full beside the adapter."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), head_of(model)
    ends = [names[module].rpartition(".")[2] for module in (embedding, head) if module is not None]
    norms = {name.rpartition(".")[2] for module, name in names.items() if "Norm" in type(module).__name__}
    groups = {"all-embedding": ends[:1], "all-norm": sorted(norms)}
    found = [name for given in wanted for name in groups.get(given, [given])]
    for name in found:
        if not any(ends_in(own, name) for own in names.values()):
            raise UsageError(f"--modules_to_save {name} matches no module. Examples are {' and '.join(ends)}.")
    if has_new_tokens and not {*ends} & {*found}:
        logger.warning("%s are trained in full too, or the new tokens could not be learned.", " and ".join(ends))
        found += ends
    return found


def _endings(names: Iterable[str]) -> str:
    return ", ".join(sorted({name.rpartition(".")[2] for name in names}))


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def _is_bypassed(name: str, modules: dict[str, torch.nn.Module]) -> bool:
    """A state-space mixer or torch's own attention hands these layers' weights to a kernel without calling them."""
    parent, _, own = name.rpartition(".")
    return own in ("out_proj", "dt_proj") and type(modules[parent]).__name__.endswith(("Mixer", "MultiheadAttention"))


def fused_weights(modules: dict[str, Any]) -> list[str]:
    """Names the parameters that hold one matrix per expert."""
    return [
        f"{name}.{own}"
        for name, module in modules.items()
        if name.endswith("experts") or type(module).__name__.endswith("Experts")
        for own, parameter in module.named_parameters(recurse=False)
        if len(full_shape(parameter)) == 3
    ]


def _spellings(weight: str) -> list[list[str]]:
    """Lists, for each projection in a fused weight, the full names that select it."""
    parent, _, own = weight.rpartition(".")
    return [
        [weight, *(f"{parent}.{expert}{name}" for name in names for expert in ("", "0."))]
        if own in _PROJECTIONS
        else [weight, *([parent] if own == "weight" else [])]
        for names in _PROJECTIONS.get(own, ((),))
    ]


def _select_fused(weights: list[str], matches: Callable[[str], bool], dense: Collection[str]) -> list[str]:
    """Returns the weights whose projections all match. `dense` holds the ordinary modules that match."""
    found = {weight: [any(map(matches, names)) for names in _spellings(weight)] for weight in weights}
    if halved := next((weight for weight, hits in found.items() if any(hits) and not all(hits)), None):
        problem = f"The experts' gate_proj and up_proj are one weight, such as {halved}, and only one is a target"
        remedy = f"Name both, or {GATE_UP}."
        if not any(name.endswith((".gate_proj", ".up_proj", ".w1", ".w3")) for name in dense):
            raise UsageError(f"{problem}. {remedy}")
        logger.warning("%s, so it is adapted only outside the experts. %s", problem, remedy)
    return [weight for weight, hits in found.items() if all(hits)]


def _shortened(chosen: list[str], weights: list[str]) -> list[str]:
    """Shortens names to endings such as `experts.down_proj`, if those select no other weight."""
    endings = {".".join(name.split(".")[-2:]) for name in chosen}
    others = set(weights) - set(chosen)
    return chosen if any(name.endswith(tuple(endings)) for name in others) else sorted(endings)


def parameters_of(config: Any, model: Any) -> set[str]:
    """Returns the config's `target_parameters`, with those that PEFT derives from `target_modules`."""
    convert_peft_config_for_transformers(converted := copy.deepcopy(config), model, None)
    return set(converted.target_parameters or ())


def _peft_renames_experts(model: Any) -> bool:
    """Tells whether PEFT reads module names as fused weights, and widens a regex to every layer."""
    return bool(parameters_of(peft.LoraConfig(target_modules=["down_proj", "w2"]), model))
