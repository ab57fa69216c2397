"""Attention for decoding, which reads the keys that several heads share only once."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from swift.llm.model.config import is_multimodal

_NAME = "swift_grouped_decoding"


def use_grouped_decoding(model: Any) -> None:
    decoder = model.get_decoder() if is_multimodal(model.config) else model
    if decoder.config._attn_implementation == "sdpa" and decoder.is_backend_compatible():
        decoder.set_attn_implementation(_NAME)


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """With padding, transformers would copy the KV cache for each head. Here a group's heads pass for its queries."""
    rows, heads, tokens, size = query.shape
    is_by_head = options.get("position_bias") is not None or (
        attention_mask is not None and attention_mask.shape[1] > 1
    )
    if tokens > 1 or is_by_head:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped, mask = query.reshape(rows, key.shape[1], -1, size), attention_mask
    output = F.scaled_dot_product_attention(grouped, key, value, mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
