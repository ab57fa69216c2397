"""Chooses where AWQ may move scales from one layer to the next without changing what the model computes."""

import re
import string
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from llmcompressor.modifiers.transform.awq import AWQMapping
from llmcompressor.modifiers.transform.awq.dynamic_mappings import get_layer_mappings_from_model

from swift.config.errors import UsageError
from swift.llm.model.experts import expert_blocks
from swift.llm.model.structure import language_layers
from swift.llm.quantization.layers import routers

_PROBE_TOKENS = 8


def safe_mappings(model: Any, input_ids: torch.Tensor) -> list[AWQMapping]:
    """llm-compressor gives a model that it does not know Llama's mappings, which may ruin it. So each is tried."""
    names = {module: name for name, module in model.named_modules()}
    layers = language_layers(model)
    prefix = re.escape(names[layers[0]].rstrip(string.digits))
    routed = {module for layer in layers for block in expert_blocks(layer) for module in block.modules()}
    gates = [re.escape(names[module]) + "$" for module in routers(model) if hasattr(module, "weight")]

    def in_layers(target: str) -> str:
        return f"(?={prefix})(?:{target.removeprefix('re:')})"

    def matching(*patterns: str) -> list[torch.nn.Module]:
        pattern = re.compile("|".join(patterns))
        return [module for module, name in names.items() if pattern.match(name)]

    probe, kept = input_ids[:1, -_PROBE_TOKENS:], []
    expected = _logits(model, probe)
    for mapping in get_layer_mappings_from_model(model):
        source, readers = in_layers(mapping.smooth_layer), [in_layers(one) for one in mapping.balance_layers]
        sources = matching(source)
        if not sources or not all(map(matching, readers)):
            continue
        if not isinstance(sources[0], torch.nn.Linear):
            if not routed.isdisjoint(found := matching(*readers)):  # What feeds the experts feeds their router too.
                missed = [gate for gate in gates if matching(gate)[0] not in found]
                readers[-1] = "|".join([readers[-1], *missed])
            if not torch.allclose(_logits(model, probe, sources, matching(*readers)), expected, rtol=1e-3, atol=1e-3):
                continue
        kept.append(AWQMapping(f"re:{source}", [f"re:{one}" for one in readers], mapping.activation_hook_target))
    if not kept:
        raise UsageError(f"AWQ knows no layer of {type(model).__name__} that it may scale. Use --quant_method gptq.")
    return kept


@torch.no_grad()
def _logits(
    model: Any, ids: torch.Tensor, doubled: Iterable[torch.nn.Module] = (), halved: Iterable[torch.nn.Module] = ()
) -> torch.Tensor:
    """Doubles some modules' outputs and halves others' inputs, which is exact in floating point."""
    with ExitStack() as hooks:
        for module in doubled:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: output * 2))
        for module in halved:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, given: (given[0] / 2, *given[1:])))
        logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits
        return logits.float()
