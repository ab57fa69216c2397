"""Causal attention over padding-free batches, plugged into transformers' attention interface."""

import inspect
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention import varlen
from transformers import AttentionInterface

from swift.config.errors import first_line
from swift.llm.model.kernels.failures import Failures, is_out_of_memory

logger = logging.getLogger(__name__)

PADDING_FREE = "padding_free"
# sdpa takes one sequence at a time on any device. The others are torch's variable-length kernel, for 16 bits on GPUs.
Kernel = Literal["sdpa", "FA2", "FA3", "FA4"]

_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_BY_GENERATION: dict[int, tuple[Kernel, ...]] = {9: ("FA3", "FA4"), 10: ("FA4",)}


class UnsupportedAttention(Exception):
    """The model asks attention for something that this kernel would get wrong."""


@dataclass(frozen=True)
class SequenceLayout:
    """Compiled code reads only the tensor and `longest`, so that other lengths need no new code."""

    lengths: tuple[int, ...]
    boundaries: torch.Tensor
    longest: int
    kernel: Kernel
    failures: Failures = field(default_factory=Failures)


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
    if sequence_layout.kernel != "sdpa" and not dropout:
        if torch.compiler.is_compiling():  # A failure then reruns the layer uncompiled, and is caught below.
            return _all_at_once(query, key, value, sequence_layout, window, scaling), None
        # Each module is marked by itself, so that a recomputed layer takes the kernel of its forward pass.
        if module not in sequence_layout.failures.attention_modules:
            try:
                return _all_at_once(query, key, value, sequence_layout, window, scaling), None
            except (RuntimeError, ValueError, TypeError, AssertionError, ImportError) as error:
                if is_out_of_memory(error):
                    raise
                sequence_layout.failures.record("kernel", error)
                sequence_layout.failures.attention_modules.add(module)
    return _one_by_one(query, key, value, sequence_layout, window, dropout, scaling), None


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
    layout = SequenceLayout((37, 5, 150), torch.tensor([0, 37, 42, 192], dtype=torch.int32, device=device), 150, "FA2")
    inputs = [torch.randn(1, heads, 192, head_size, device=device).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    query, key, value = inputs
    for window in (None, 16):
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
    # Under autocast the rotary embedding may have made two of them float32.
    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _SHARES_HEADS:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    output: Any = varlen.varlen_attn(
        q, k, v, layout.boundaries, layout.boundaries, layout.longest, layout.longest, **options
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
    if query.is_cuda and (query.dtype == torch.float32 or window or torch.cuda.get_device_capability()[0] < 8):
        # Only the flash kernel shares heads, and where it cannot run torch would take one of quadratic memory.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    parts = zip(*(tensor.split(list(layout.lengths), dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([_attend_one(q, k, v, window, dropout, scale).transpose(1, 2) for q, k, v in parts], dim=1)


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
    if not window or hasattr(module, "sliding_window"):  # Reading `layer_idx` would compile each layer anew.
        return getattr(module, "sliding_window", None)
    return window if not kinds or kinds[module.layer_idx] == "sliding_attention" else None


AttentionInterface.register(PADDING_FREE, attend)
