"""Turns on the CUDA allocator's expandable segments, since micro-batches of many sizes fragment fixed ones."""

import logging
import os

import torch

from swift.config.errors import first_line

logger = logging.getLogger(__name__)

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def use_expandable_segments(device: torch.device) -> None:
    """Any allocator setting in the environment is the user's choice, and is left as it is."""
    if device.type != "cuda" or torch.version.hip or any(name in os.environ for name in _VARIABLES):
        return
    try:
        _configure("expandable_segments:True")
        torch.empty(1, device=device)  # Virtual GPUs may lack the driver's calls, which shows only on first use.
    except Exception as error:
        logger.warning("Expandable segments are off, so GPU memory may fragment: %s.", first_line(error).rstrip("."))
        _configure("expandable_segments:False")


def _configure(setting: str) -> None:
    os.environ[_VARIABLES[0]] = setting
    # torch reads the variable once, and may have done so already.
    if apply := getattr(torch._C, "_accelerator_setAllocatorSettings", None):
        apply(setting)
