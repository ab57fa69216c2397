"""Which modules get an adapter."""

import logging
import re
from collections.abc import Set
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from swift.config.errors import UsageError
from swift.config.tuning import Part
from swift.llm.model.parts import parts_of
from swift.llm.model.source import is_multimodal

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"
NOTHING_TO_TRAIN = "Nothing would be trained. Set --freeze_llm, --freeze_vit or --freeze_aligner to false."
# Experts that are fused into one tensor have no modules. PEFT finds them by the names that they had as modules.
_EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def find_targets(model: Any, wanted: tuple[str, ...], untouched: Set[Part] = frozenset()) -> str | list[str]:
    parts, everything = parts_of(model), dict(model.named_modules())
    embedding = next(name for name, module in everything.items() if module is model.get_input_embeddings())
    wanted = tuple(embedding.rpartition(".")[2] if name == "all-embedding" else name for name in wanted)
    modules = {name: module for name, module in everything.items() if parts[module] not in untouched}
    head = model.get_output_embeddings()
    linear = {name for name, module in modules.items() if _is_linear(module) and module is not head}
    fused_experts = any(name.endswith("experts") and list(module.parameters(False)) for name, module in modules.items())
    for target in wanted:
        # PEFT only objects when no name at all matches, so one typo among several would pass.
        known = target == ALL_LINEAR or (fused_experts and not is_multimodal(model.config) and target in _EXPERT_NAMES)
        if not known and not any(f".{name}".endswith(f".{target}") for name in modules):
            endings = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            which = "module that is trained" if untouched else "module"
            raise UsageError(f"--target_modules {target} matches no {which}. The linear layers end in: {endings}.")
    adaptable = {name for name in linear if not _is_bypassed(name, everything)}
    if untouched:  # The same endings may occur in a frozen part, so only whole names will do.
        named = {name for name in modules if f".{name}".endswith(tuple(f".{target}" for target in wanted))}
        if targets := sorted(named | adaptable if ALL_LINEAR in wanted else named):
            return targets
        raise UsageError(NOTHING_TO_TRAIN)
    if wanted == (ALL_LINEAR,) and adaptable == linear:
        return ALL_LINEAR
    return sorted({*wanted, *(adaptable if ALL_LINEAR in wanted else ())} - {ALL_LINEAR})


def check_regex(model: Any, pattern: str, untouched: Set[Part]) -> None:
    parts, modules = parts_of(model), dict(model.named_modules())
    if not (matched := {parts[module] for name, module in modules.items() if re.fullmatch(pattern, name)}):
        example = next(name for name, module in modules.items() if _is_linear(module) and parts[module] == "llm")
        raise UsageError(f"--target_regex {pattern} matches no module. It must match a whole name, such as {example}.")
    for part in sorted(matched & untouched):
        logger.warning(
            "--target_regex matches modules of the %s, whose adapter learns only with --freeze_%s false.", part, part
        )


def find_whole_modules(model: Any, wanted: tuple[str, ...], has_new_tokens: bool) -> list[str]:
    """Those that are trained beside the adapter."""
    names = {module: name for name, module in model.named_modules()}
    ends = [
        names[module].rpartition(".")[2] for module in (model.get_input_embeddings(), model.get_output_embeddings())
    ]
    norms = {name.rpartition(".")[2] for module, name in names.items() if "Norm" in type(module).__name__}
    groups = {"all-embedding": ends[:1], "all-norm": sorted(norms)}
    found = [name for given in wanted for name in groups.get(given, [given])]
    for name in found:
        if not any(own.endswith(name) for own in names.values()):
            raise UsageError(
                f"--modules_to_save {name} matches no module. The model has {' and '.join(ends)}, for example."
            )
    if has_new_tokens and not {*ends} & {*found}:
        logger.warning("%s are trained in full too, or the new tokens could not be learned.", " and ".join(ends))
        found += ends
    return found


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def _is_bypassed(name: str, modules: dict[str, torch.nn.Module]) -> bool:
    """A state-space mixer or torch's own attention hands these layers' weights to a kernel without calling them."""
    parent, _, own = name.rpartition(".")
    return own in ("out_proj", "dt_proj") and type(modules[parent]).__name__.endswith(("Mixer", "MultiheadAttention"))
