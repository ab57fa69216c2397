"""Chooses the weights to quantize by a model's structure: not a tower, a projector, a router or the head."""

import re
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.pytorch_utils import Conv1D

from swift.llm.model.experts import expert_blocks
from swift.llm.model.structure import language_layers
from swift.llm.quantization.scheme import Scheme

_ONE_EXPERT = re.compile(r"experts\.\*\.(\w+)\.weight")


@dataclass(frozen=True)
class LayerChoice:
    """It is made on the meta device, so before any weights load."""

    layers: int
    widths: frozenset[int]
    """The numbers of inputs of the quantized layers."""
    unquantized: tuple[str, ...]
    """The names of the other linear layers."""
    unquantized_experts: tuple[str, ...]
    """The names of the fused experts that keep their precision."""
    expert_names: dict[str, str]
    """What the model's files call an expert's gate_proj, up_proj and down_proj."""

    @classmethod
    def of(cls, model: Any, scheme: Scheme) -> Self:
        names = {module: name for name, module in model.named_modules()}
        kinds = (torch.nn.Linear, Conv1D) if scheme.method == "bnb" else (torch.nn.Linear,)
        inside = {module for layer in language_layers(model) for module in layer.modules()} - {*routers(model)}
        linear = [module for module in names if isinstance(module, kinds)]
        widths = {module.weight.shape[1] for module in linear if module in inside}
        fused = [module for module in names if module in inside and _holds_fused_experts(names[module], module)]
        # transformers reads quantized experts only where its files hold each expert by itself.
        expert_names = {} if scheme.method == "bnb" else _expert_names_in_files(model)
        if expert_names:
            widths |= {weight.shape[-1] for module in fused for weight in module.parameters() if weight.dim() == 3}
        return cls(
            len(language_layers(model)),
            frozenset(widths),
            tuple(names[module] for module in linear if module not in inside),
            () if expert_names else tuple(names[module] for module in fused),
            expert_names,
        )


def routers(model: Any) -> list[torch.nn.Module]:
    """Returns the modules that weigh experts, which are all that lies beside the experts themselves."""
    blocks = [block for layer in language_layers(model) for block in expert_blocks(layer)]
    beside = (pair for block in blocks for pair in block.named_children())
    return [module for name, child in beside if re.search("gate|router", name) for module in child.modules()]


def _holds_fused_experts(name: str, module: torch.nn.Module) -> bool:
    return name.endswith("experts") and any(weight.dim() == 3 for weight in module.parameters(recurse=False))


def _expert_names_in_files(model: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for rule in get_model_conversion_mapping(model):
        stored = _ONE_EXPERT.findall(" ".join(rule.source_patterns)) if isinstance(rule, WeightConverter) else []
        fused = rule.target_patterns[0].rpartition(".")[2].removesuffix("_proj")
        found |= {f"{part}_proj": name for part, name in zip(fused.split("_"), stored, strict=False)}
    return found
