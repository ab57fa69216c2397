"""Causal attention over padding-free batches, plugged into transformers' attention interface."""

import inspect
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention import varlen
from transformers import AttentionInterface

from swift.config.errors import first_line
from swift.llm.data.batching.micro_batch import KeyPaths
from swift.llm.model.kernels.all_to_all import HeadExchange
from swift.llm.model.kernels.failures import Failures, is_out_of_memory

logger = logging.getLogger(__name__)

PADDING_FREE = "padding_free"
# sdpa takes one sequence at a time on any device. The others are torch's variable-length kernel, for 16 bits on GPUs.
Kernel = Literal["sdpa", "FA2", "FA3", "FA4"]
QUERIES_AT_A_TIME = 256
"""sdpa skips no masked key, so a segment with a shared prefix is taken in blocks, each with the keys up to its end."""

_MASK_ALIGNMENT = 16  # On a GPU, sdpa would copy a mask whose rows do not start at multiples of this.
_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_BY_GENERATION: dict[int, tuple[Kernel, ...]] = {9: ("FA3", "FA4"), 10: ("FA4",)}


class UnsupportedAttention(Exception):
    """The model asks attention for something that this kernel would get wrong."""


@dataclass(frozen=True)
class SequenceLayout:
    """Compiled code reads only the tensors and `longest`, so that other lengths need no new code."""

    lengths: tuple[int, ...]
    boundaries: torch.Tensor
    longest: int
    kernel: Kernel
    failures: Failures = field(default_factory=Failures)
    paths: KeyPaths | None = None
    """With them, `lengths` and `boundaries` describe the queries, and `longest` is the longest path."""
    masks: dict[tuple[object, ...], torch.Tensor] = field(default_factory=dict)
    """All layers use the same masks, so that the backward pass keeps only one of each."""
    is_causal: bool = True
    exchange: HeadExchange | None = None
    """With it, the layers get a slice of the tokens, and the fields above still describe the whole line."""


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sequence_layout: SequenceLayout | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size)."""
    if sequence_layout is None:
        raise UnsupportedAttention("its attention is not told where sequences end")
    if attention_mask is not None or any(
        options.get(name) is not None for name in ("position_bias", "s_aux", "softcap")
    ):
        raise UnsupportedAttention("its attention has a bias, sinks or a soft cap")
    window = options.get("sliding_window") or _configured_window(module)
    if window and not sequence_layout.is_causal:
        raise UnsupportedAttention("its attention has a window in both directions")
    if (exchange := sequence_layout.exchange) is None:
        return _attend(module, query, key, value, sequence_layout, window, dropout, scaling), None
    if not query.shape[2] == key.shape[2] == exchange.width:
        raise UnsupportedAttention("its attention sees other tokens than the rows'")
    output = _attend(module, *exchange.to_heads(query, key, value), sequence_layout, window, dropout, scaling)
    return exchange.to_tokens(output, query.shape[1]), None


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: SequenceLayout,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    if layout.kernel != "sdpa" and not dropout:
        if torch.compiler.is_compiling():  # A failure then reruns the layer uncompiled, and is caught below.
            return _all_at_once(query, key, value, layout, window, scale)
        # Each module is marked by itself, so that a recomputed layer takes the kernel of its forward pass.
        if module not in layout.failures.attention_modules:
            try:
                return _all_at_once(query, key, value, layout, window, scale)
            except (RuntimeError, ValueError, TypeError, AssertionError, ImportError) as error:
                if is_out_of_memory(error):
                    raise
                layout.failures.record("kernel", error)
                layout.failures.attention_modules.add(module)
    output: torch.Tensor = _one_by_one(query, key, value, layout, window, dropout, scale)
    return output


def best_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    """Activates the newest kernel whose outputs and gradients equal sdpa's here."""
    if device.type != "cuda" or dtype == torch.float32:
        return "sdpa"
    for kernel in (*_BY_GENERATION.get(torch.cuda.get_device_capability(device)[0], ()), "FA2"):
        try:
            if kernel != "FA2":
                attention.activate_flash_attention_impl(kernel)
            if kernel_agrees(device, dtype, head_size):
                return kernel
            cause = "its results would differ"
        except Exception as error:  # It is not installed, or does not take this GPU or this head size.
            cause = first_line(error).rstrip(".")
        with suppress(Exception):  # The next kernel's own check shows whether this has worked.
            if attention.current_flash_attention_impl():
                attention.restore_flash_attention_impl()
    logger.warning("The variable-length attention kernel is not used, which is slower: %s.", cause)
    return "sdpa"


@torch.enable_grad()
def kernel_agrees(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    starts, path_starts = torch.tensor([[0, 37, 42, 192], [0, 37, 62, 234]], dtype=torch.int32, device=device)
    # The second segment follows 20 tokens of the first, and the third follows those and 2 tokens of the second.
    ranges = (0, 37), (0, 20), (37, 42), (0, 20), (37, 39), (42, 192)
    paths = KeyPaths(torch.cat([torch.arange(*ends, device=device) for ends in ranges]), (37, 25, 172), path_starts)
    separate = SequenceLayout((37, 5, 150), starts, 150, "FA2")
    shared = SequenceLayout((37, 5, 150), starts, 172, "FA2", paths=paths)
    inputs = [torch.randn(1, heads, 192, head_size, device=device).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    query, key, value = inputs
    for layout, window in product((separate, shared), (None, 16)):
        outputs = (
            _all_at_once(query, key, value, layout, window, 0.2),
            _one_by_one(query.float(), key.float(), value.float(), layout, window, 0.0, 0.2),
        )
        results = [
            (output, *torch.autograd.grad(output.float().square().sum(), inputs, materialize_grads=True))
            for output in outputs
        ]
        if not all(
            (ours - own.float()).norm() <= 0.03 * own.float().norm() for ours, own in zip(*results, strict=True)
        ):
            return False
    return True


def _all_at_once(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: SequenceLayout,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    key_boundaries = layout.boundaries
    if layout.paths is not None:  # With more keys than queries, the kernel aligns its mask to the lower right.
        key, value = _gather(key, value, layout.paths)
        key_boundaries = layout.paths.boundaries
    # Under autocast the rotary embedding may have made two of them float32.
    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    options: dict[str, Any] = {
        "scale": scale,
        "window_size": (window - 1 if window else -1, 0 if layout.is_causal else -1),
    }
    if _SHARES_HEADS:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    output: Any = varlen.varlen_attn(
        q, k, v, layout.boundaries, key_boundaries, layout.longest, layout.longest, **options
    )
    return torch.unsqueeze(output, 0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _one_by_one(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: SequenceLayout,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    if sum(layout.lengths) != key.shape[2]:
        raise UnsupportedAttention("its attention sees other tokens than the rows'")
    key_lengths = layout.lengths
    if layout.paths is not None:
        key, value = _gather(key, value, layout.paths)
        key_lengths = layout.paths.lengths
    has_masks = bool(window or layout.paths)
    if query.is_cuda and (query.dtype == torch.float32 or has_masks or torch.cuda.get_device_capability()[0] < 8):
        # Only the flash kernel shares heads, and where it cannot run torch would take one of quadratic memory.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    keys, values = (tensor.split(list(key_lengths), dim=2) for tensor in (key, value))
    outputs = []
    for q, k, v in zip(query.split(list(layout.lengths), dim=2), keys, values, strict=True):
        if q.shape[2] == k.shape[2]:
            outputs.append(_attend_one(q, k, v, window, dropout, scale, layout.is_causal))
        else:
            outputs += _attend_after_prefix(q, k, v, _mask(layout, q.shape[2], v, window), dropout, scale)
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _gather(key: torch.Tensor, value: torch.Tensor, paths: KeyPaths) -> tuple[torch.Tensor, torch.Tensor]:
    """An embedding lookup sums a repeated token's gradients in a fixed order, which `index_select` does not on GPUs."""

    def along_paths(tensor: torch.Tensor) -> torch.Tensor:
        by_token = tensor[0].transpose(0, 1).to(value.dtype)
        gathered = F.embedding(paths.positions.to(tensor.device), by_token.flatten(1))
        return gathered.view(-1, *by_token.shape[1:]).transpose(0, 1)[None]

    return along_paths(key), along_paths(value)


def _mask(layout: SequenceLayout, queries: int, value: torch.Tensor, window: int | None) -> torch.Tensor:
    """The additive mask of a segment's last block of queries. Those of its other blocks are corners of it."""
    rows, columns = min(queries, QUERIES_AT_A_TIME), value.shape[2]
    if (name := (rows, columns, window, value.device, value.dtype)) not in layout.masks:
        width = columns + -columns % _MASK_ALIGNMENT
        seen = torch.ones(rows, width, dtype=torch.bool, device=value.device).tril(columns - rows)
        if window:
            seen = seen.triu(columns - rows + 1 - window)
        layout.masks[name] = value.new_zeros(rows, width).masked_fill_(~seen, -torch.inf)[:, :columns]
    return layout.masks[name]


def _attend_after_prefix(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, dropout: float, scale: float | None
) -> list[torch.Tensor]:
    """The queries belong to the last of the keys. Returns the output of each block of queries."""
    whole_blocks, rest = divmod(query.shape[2], len(mask))
    sizes = ([rest] if rest else []) + [len(mask)] * whole_blocks
    outputs, end, shares_heads = [], key.shape[2] - query.shape[2], query.shape[1] != key.shape[1]
    for block in query.split(sizes, dim=2):
        end += block.shape[2]
        k, v, corner = key[:, :, :end], value[:, :, :end], mask[-block.shape[2] :, -end:]
        outputs.append(
            F.scaled_dot_product_attention(block, k, v, corner, dropout, scale=scale, enable_gqa=shares_heads)
        )
    return outputs


def _attend_one(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    window: int | None,
    dropout: float,
    scale: float | None,
    is_causal: bool,
) -> torch.Tensor:
    length, mask = query.shape[2], None
    if window and length > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        is_causal=is_causal and mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )


def _configured_window(module: Any) -> int | None:
    """Some models put their window only in the mask, and none is built for this kernel."""
    config = getattr(module, "config", None)
    window: int | None = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not window or hasattr(module, "sliding_window"):  # Reading `layer_idx` would compile each layer anew.
        return getattr(module, "sliding_window", None)
    return window if not kinds or kinds[module.layer_idx] == "sliding_attention" else None


AttentionInterface.register(PADDING_FREE, attend)
