"""Connects the controller to Ray."""

import logging
import os
import re
from collections.abc import Set
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from swift.config.devices import Device, DeviceGroups
from swift.config.errors import SwiftError, UsageError
from swift.ray import topology
from swift.ray.protocol import JobSpec

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.WARNING}


def connect(job: JobSpec, folder: Path) -> DeviceGroups:
    """Start or join the job's cluster, and return its device groups."""
    if job.cluster.private:
        assert job.groups is not None
        _start(job.groups, folder)
        return job.groups
    address, namespace, runtime_env = job.cluster.address, job.cluster.namespace, job.cluster.runtime_env or None
    try:
        ray.init(address, namespace=namespace, runtime_env=runtime_env, _node_ip_address=job.cluster.node_ip, **_QUIET)
    except Exception as error:
        raise UsageError(f"Cannot join the Ray cluster at {address}: {_why(error)}") from None
    options, gpus = job.options, int(sum(capacity("GPU")))
    return job.groups or topology.default_groups(options.count, gpus, options.use_cpu, options.nodes, options.roles)


def capacity(device: Device, without: Set[str] = frozenset()) -> list[float]:
    """Returns how many of a device each living node has."""
    return [
        node["Resources"].get(device, 0.0) for node in ray.nodes() if node["Alive"] and node["NodeID"] not in without
    ]


def ping(node: str) -> Any:
    """Returns a reference that is resolved once the node has run a task."""
    there: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, max_retries=-1, scheduling_strategy=there)(lambda: None).remote()


def free(device: Device) -> float:
    return float(ray.available_resources().get(device, 0.0))


def _why(error: Exception) -> str:
    if not re.search("token|unauthenticated", str(error), re.IGNORECASE):
        return str(error)
    given = next((name for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH") if os.environ.get(name)), None)
    fault = f"it refuses the token in {given}" if given else "it needs a token, and the right one was not given"
    return (
        f"{fault}.\nSet RAY_AUTH_TOKEN to the cluster's token, or RAY_AUTH_TOKEN_PATH to a file that holds it. "
        "RAY_AUTH_MODE must be as on the cluster: token, or disabled."
    )


def _start(groups: DeviceGroups, folder: Path) -> None:
    # Ray starts a worker for each CPU ahead of need, so this is one for each rank and each monitor.
    cpus = sum(group.size + 1 for group in groups.groups)
    gpus = sum(group.size for group in groups.groups if group.device == "GPU")
    try:
        ray.init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, _temp_dir=str(folder), **_QUIET)
    except Exception as error:
        raise SwiftError(f"Ray could not start on this machine: {error}") from None
