"""Starts the ranks that the flags and the environment ask for."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from swift.config.errors import UsageError
from swift.config.launch import LaunchFlags
from swift.ray import RayHelper

logger = logging.getLogger(__name__)

ROLE = "default"
_NEED_RAY = ("ray_exp_name", "forward_env", "placement_timeout", "stall_timeout", "ddp_timeout")


@dataclass(frozen=True)
class Ranks:
    count: int
    on_gpu: bool
    on_ray: bool


@contextmanager
def launch(flags: LaunchFlags) -> Iterator[Ranks]:
    """One rank runs in place. Several always run on Ray, where the guard watches them."""
    if _rank_count(flags) == 1 and not flags.use_ray:
        for name in flags.changed(*_NEED_RAY):
            logger.warning("--%s has no effect in one process.", name)
        yield Ranks(1, _has_gpu(flags), on_ray=False)
    else:
        with cluster(flags) as ranks:
            yield ranks


@contextmanager
def cluster(flags: LaunchFlags, for_scripts: bool = False) -> Iterator[Ranks]:
    """Ranks on Ray, even if there is only one."""
    count = _rank_count(flags)
    try:
        RayHelper.initialize(
            flags.device_groups,
            nproc_per_node=flags.nproc_per_node if flags.device_groups else count,
            address=flags.ray_address,
            private=not flags.use_ray,
            use_cpu=flags.use_cpu,
            placement_timeout=flags.placement_timeout,
            stall_timeout=flags.stall_timeout,
            ddp_timeout=flags.ddp_timeout,
            forward_env=flags.forward_env,
            exp_name=flags.ray_exp_name,
            start_ahead=not for_scripts,
        )
        yield Ranks(RayHelper.world_size(ROLE), RayHelper.device(ROLE) == "GPU", on_ray=True)
    finally:
        RayHelper.teardown()


def _rank_count(flags: LaunchFlags) -> int | None:
    """None leaves it to the cluster."""
    if (_count_in("NNODES") or 1) > 1 or ("LOCAL_RANK" in os.environ and (_count_in("WORLD_SIZE") or 1) > 1):
        raise UsageError(
            "NNODES and torchrun are not supported. Start Ray on the nodes, and run one job with --use_ray."
        )
    if not flags.use_ray and (given := flags.changed("device_groups", "ray_address")):
        raise UsageError(f"--{given[0]} needs --use_ray.")
    return flags.nproc_per_node or _count_in("NPROC_PER_NODE") or (None if flags.use_ray else 1)


def _count_in(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    if value and not (value.isdecimal() and int(value) > 0):
        raise UsageError(f"{variable} must be a whole number above 0, not {value!r}.")
    return int(value) if value else None


def _has_gpu(flags: LaunchFlags) -> bool:
    import torch

    gpus = 0 if flags.use_cpu else torch.cuda.device_count()
    if gpus > 1:
        logger.warning("Only one of the %d GPUs is used. Add --use_ray to use them all.", gpus)
    return gpus > 0
