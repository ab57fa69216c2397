"""Causal attention over sequences laid end to end, plugged into transformers' attention interface."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

END_TO_END = "end_to_end"


class UnsupportedAttention(Exception):
    """The model asks attention for something that this kernel would get wrong."""


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sequence_lengths: tuple[int, ...] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size)."""
    if sequence_lengths is None or sum(sequence_lengths) != key.shape[2]:
        raise UnsupportedAttention("its attention is not told where sequences end")
    if attention_mask is not None or any(
        options.get(name) is not None for name in ("position_bias", "s_aux", "softcap")
    ):
        raise UnsupportedAttention("its attention has a bias, sinks or a soft cap")
    window = options.get("sliding_window") or _configured_window(module)
    if query.is_cuda and (query.dtype == torch.float32 or window or torch.cuda.get_device_capability()[0] < 8):
        # Only the flash kernel shares heads, and where it cannot run torch would take one of quadratic memory.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    parts = zip(*(tensor.split(list(sequence_lengths), dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [_attend_one(q, k, v, window, dropout, scaling).transpose(1, 2) for q, k, v in parts]
    return torch.cat(outputs, dim=1), None


def _attend_one(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, dropout: float, scale: float | None
) -> torch.Tensor:
    length, mask = query.shape[2], None
    if window and length > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )


def _configured_window(module: Any) -> int | None:
    """Some models put their window only in the mask, and none is built for this kernel."""
    config = getattr(module, "config", None)
    window: int | None = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    return window if window and (not kinds or kinds[module.layer_idx] == "sliding_attention") else None


AttentionInterface.register(END_TO_END, attend)
