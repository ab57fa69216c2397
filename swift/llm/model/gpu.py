"""Checks that the installed torch has kernels for a GPU, and whether that GPU computes in bfloat16."""

import logging
import re
from collections.abc import Sequence

import torch

from swift.config.errors import UsageError

logger = logging.getLogger(__name__)

_FIRST_WITH_BFLOAT16 = (8, 0)


def capability_of(device: torch.device) -> tuple[int, int] | None:
    """Returns the compute capability, or None unless the device is a visible NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability(device)


def emulates_bfloat16(device: torch.device) -> bool:
    return (capability_of(device) or _FIRST_WITH_BFLOAT16) < _FIRST_WITH_BFLOAT16


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on all later ones."""
    for name in architectures:
        if not (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", name)):
            return True  # An architecture with an unknown name is assumed to work.
        built_for = int(found[2]), int(found[3])
        if found[4] == "a":
            runs = built_for == capability
        else:
            is_portable = found[1] == "compute" and not found[4]
            runs = built_for <= capability and (is_portable or built_for[0] == capability[0])
        if runs:
            return True
    return not architectures


def require_kernels(device: torch.device) -> None:
    """Without this check, the first kernel fails with "no kernel image is available"."""
    if (capability := capability_of(device)) and not has_kernels(capability, built := torch.cuda.get_arch_list()):
        raise UsageError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} (compute "
            f"capability {capability[0]}.{capability[1]}): it is built for {', '.join(built)}. "
            f"Install a build of torch that has sm_{capability[0]}{capability[1]}, or add --use_cpu true."
        )


def warn_of_emulation(device: torch.device, dtype: str | None) -> None:
    if dtype == "bfloat16" and emulates_bfloat16(device):
        logger.warning(
            "The %s has no bfloat16 arithmetic. It is emulated, which is slow, and attention takes memory that is "
            "quadratic in a row's length. Use --torch_dtype float16.",
            torch.cuda.get_device_name(device),
        )
