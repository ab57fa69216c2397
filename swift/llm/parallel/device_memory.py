"""A device's free and peak memory, offloading from it, and the setting of its CUDA allocator."""

import logging
import os
import resource
from collections.abc import Iterable
from typing import Any

import psutil
import torch

from swift.config.errors import first_line
from swift.system.resources import free_memory

logger = logging.getLogger(__name__)

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def free_bytes(device: torch.device) -> int:
    """The memory that this rank alone may still use."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = free_memory() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return free if limit == resource.RLIM_INFINITY else min(free, limit - psutil.Process().memory_info().vms)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def own_part(value: Any) -> Any:
    """This rank's shard of a weight, which ZeRO-3 and FSDP2 each keep in their own way, or else the value itself."""
    own = getattr(value, "ds_tensor", None)
    return getattr(value, "_local_tensor", value) if own is None else own


class HostOffload:
    """Moves the storage of tensors to host memory and back, so that all views of it stay valid in any engine."""

    def __init__(self, device_type: str = "cuda") -> None:
        self._device_type = device_type
        self._moved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def move_out(self, values: Iterable[object]) -> None:
        for value in values:
            own = own_part(value)
            if not isinstance(own, torch.Tensor) or own.device.type != self._device_type:
                continue
            if (storage := own.untyped_storage()).nbytes() and storage.resizable():
                (copy := torch.UntypedStorage(storage.nbytes())).copy_(storage)
                self._moved.append((storage, copy))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def move_back(self) -> None:
        while self._moved:
            storage, copy = self._moved.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)


def use_expandable_segments(device: torch.device) -> None:
    """Micro-batches of many sizes fragment fixed segments. A user's own allocator setting is left as it is."""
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
