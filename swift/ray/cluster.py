"""Connects the controller to Ray."""

import logging
from pathlib import Path

import ray

from swift.config.devices import Device, DeviceGroups
from swift.config.errors import SwiftError, UsageError
from swift.ray import topology
from swift.ray.protocol import Job


def connect(job: Job, folder: Path) -> DeviceGroups:
    """Start or join the job's cluster, and return its device groups."""
    if job.cluster.private:
        assert job.groups is not None
        _start(job.groups, folder)
        return job.groups
    try:
        ray.init(
            address=job.cluster.address,
            namespace=job.cluster.namespace,
            runtime_env=job.cluster.runtime_env or None,
            log_to_driver=False,
            logging_level=logging.WARNING,
        )
    except Exception as error:
        raise UsageError(f"Cannot join the Ray cluster at {job.cluster.address}: {error}") from None
    return job.groups or topology.default_groups(job.count, int(sum(capacity("GPU"))), job.use_cpu)


def capacity(device: Device) -> list[float]:
    """How many of a device each living node has."""
    return [node["Resources"].get(device, 0.0) for node in ray.nodes() if node["Alive"]]


def free(device: Device) -> float:
    return float(ray.available_resources().get(device, 0.0))


def _start(groups: DeviceGroups, folder: Path) -> None:
    try:
        ray.init(
            address="local",
            # Ray starts a worker for each CPU ahead of need, so this is one for each rank and each monitor.
            num_cpus=sum(group.size + 1 for group in groups.groups),
            num_gpus=sum(group.size for group in groups.groups if group.device == "GPU"),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.WARNING,
            _temp_dir=str(folder),
        )
    except Exception as error:
        raise SwiftError(f"Ray could not start on this machine: {error}") from None
