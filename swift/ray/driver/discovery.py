"""What the driver can learn without importing Ray or torch: which cluster to use, and what this machine has."""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

from swift.config.devices import DeviceGroups
from swift.config.errors import UsageError
from swift.ray import topology
from swift.ray.network import unreachable
from swift.ray.protocol import Cluster
from swift.system import processes
from swift.system.resources import total_memory


def choose_cluster(address: str | None, private: bool) -> Cluster:
    """Returns the named cluster, the caller's own, one that `ray start` left here, or else a private one."""
    address = address or os.environ.get("RAY_ADDRESS")
    if private:
        return Cluster()
    if address and address.startswith(("http://", "https://")):
        raise UsageError(
            f"{address} is a Ray dashboard. Use `ray job submit -- swift ...` with it, "
            "or give the head's own address, such as HOST:6379."
        )
    if address and address not in ("auto", "local"):
        if problem := unreachable(address):
            raise UsageError(
                f"Cannot reach a Ray cluster at {address}: {problem}.\n"
                "Check --ray_address and RAY_ADDRESS, or leave both out to start a private cluster."
            )
        own = _callers_cluster()
        return own if own and own.address == address else Cluster(address, shared=True)
    if own := _callers_cluster():
        return own
    if address != "local" and (running := _started_here()):
        return Cluster(running, shared=True)
    return Cluster(address, shared=True) if address == "auto" else Cluster()


def local_gpus() -> list[str]:
    """Returns the usable GPUs, as CUDA_VISIBLE_DEVICES names them."""
    installed = [str(index) for index in range(_installed_gpus())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not installed:
        return installed
    names = dict.fromkeys(name.strip() for name in visible.split(","))
    # As in CUDA, the list ends at its first invalid entry.
    return list(takewhile(lambda name: name in installed or name.startswith(("GPU-", "MIG-")), names))


def local_groups(
    groups: DeviceGroups | None, count: int | None, use_cpu: bool, nodes: int = 1, roles: Sequence[str] = ()
) -> tuple[DeviceGroups, list[str]]:
    """Returns a private cluster's device groups and GPUs, or raises if this machine cannot hold them."""
    gpus = local_gpus()
    groups = groups or topology.default_groups(count, len(gpus), use_cpu, nodes, roles)
    return groups, topology.fit_machine(groups, gpus, total_memory())


def _installed_gpus() -> int:
    """Asks NVML, which unlike CUDA leaves the process free to fork."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value


def _callers_cluster() -> Cluster | None:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    runtime = ray.get_runtime_context()
    return Cluster(runtime.gcs_address, not _started_by_caller(), runtime.namespace, dict(runtime.runtime_env))


def _started_by_caller() -> bool:
    """A cluster that `ray.init()` started inside this process serves nobody else and cannot grow."""
    for child in processes.descendants(psutil.Process()):
        with suppress(psutil.Error):
            if child.name() == "gcs_server" and child.ppid() == os.getpid():
                return True
    return False


def _started_here() -> str | None:
    """Reads the file that `ray start` leaves. A search of processes would also find other jobs' private clusters."""
    root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None
    return None if unreachable(address) else address  # The file outlives a cluster that crashed.
