"""The FLOPs that a model needs for a row, and a GPU's peak FLOP/s."""

import math
import re
from typing import Any

import torch

from swift.llm.data.batching.step_plan import RowFlops
from swift.llm.model.experts import expert_blocks
from swift.llm.model.parameters import full_shape
from swift.llm.model.structure import base_of, language_layers

# These are dense 16-bit TFLOP/s from the makers' data sheets. The first match holds.
_PEAKS = {
    "H100 PCIe|H800 PCIe": 756,
    "H100 NVL|H200 NVL": 835,
    "H100|H200|H800": 989,
    "H20": 148,
    "B200": 2250,
    "A100|A800": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "RTX 4090": 165,
    "MI300X": 1307,
}


def flops_of(model: Any) -> RowFlops:
    """Counts the language model alone, without gradient checkpointing."""
    base = base_of(model)
    config = base.config.get_text_config(decoder=True)
    layers, head = language_layers(base), base.get_output_embeddings()
    experts = _first(config, "num_experts", "num_local_experts", "n_routed_experts")
    unused = 1 - _first(config, "num_experts_per_tok") / experts if experts else 0.0
    per_token = sum(_flops(layer) - unused * sum(map(_flops, expert_blocks(layer))) for layer in layers)
    width = _first(config, "head_dim") * _first(config, "num_attention_heads") or _first(config, "hidden_size")
    return RowFlops(per_token or 1.0, _flops(head) if head is not None else 0.0, 6.0 * len(layers) * width)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The GPU's peak FLOP/s, or None for an unknown GPU."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b({pattern})\b", name)), None)


def _flops(module: torch.nn.Module) -> float:
    """Per token, a weight takes two FLOPs forward, two for its input's gradient, and two for its own."""
    return sum(math.prod(full_shape(weight)) * (6 if weight.requires_grad else 4) for weight in module.parameters())


def _first(config: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)
