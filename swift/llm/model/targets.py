"""Which modules get an adapter."""

from collections.abc import Set
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from swift.config.errors import UsageError
from swift.config.train import Part
from swift.llm.model.parts import parts_of
from swift.llm.model.source import is_multimodal

ALL_LINEAR = "all-linear"
# Experts that are fused into one tensor have no modules. PEFT finds them by the names that they had as modules.
_EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def find_targets(model: Any, wanted: tuple[str, ...], untouched: Set[Part] = frozenset()) -> str | list[str]:
    parts, everything = parts_of(model), dict(model.named_modules())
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
        raise UsageError("Nothing would be trained. Set --freeze_llm, --freeze_vit or --freeze_aligner to false.")
    if wanted == (ALL_LINEAR,) and adaptable == linear:
        return ALL_LINEAR
    return sorted({*wanted, *(adaptable if ALL_LINEAR in wanted else ())} - {ALL_LINEAR})


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def _is_bypassed(name: str, modules: dict[str, torch.nn.Module]) -> bool:
    """A state-space mixer or torch's own attention hands these layers' weights to a kernel without calling them."""
    parent, _, own = name.rpartition(".")
    return own in ("out_proj", "dt_proj") and type(modules[parent]).__name__.endswith(("Mixer", "MultiheadAttention"))
