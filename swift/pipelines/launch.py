"""Starts the ranks that the flags and the environment ask for."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from swift.config.devices import DEFAULT_ROLE, parse_device_groups
from swift.config.errors import UsageError
from swift.config.launch import LaunchFlags
from swift.config.nodes import NodePlan, given_ranks, ranks_per_node, under_torchrun
from swift.pipelines.launch_role import PER_NODE_FLAGS, LaunchRole, node_resources
from swift.ray import RayHelper
from swift.ray.driver import discovery

logger = logging.getLogger(__name__)

ROLE, ROLLOUT_ROLE, REWARD_ROLE = DEFAULT_ROLE, "rollout", "reward"
_NEED_RAY = ("ray_exp_name", "forward_env", "placement_timeout", "stall_timeout", "max_restarts", "min_ranks")


def _need_ray(flags: LaunchFlags) -> list[str]:
    """A stream is watched for stalls without Ray too."""
    return [name for name in _NEED_RAY if name != "stall_timeout" or not getattr(flags, "streams", False)]


@dataclass(frozen=True)
class Ranks:
    count: int
    on_gpu: bool
    on_ray: bool
    on_one_machine: bool = True
    gpus_of_each: int = 1


@contextmanager
def launch(
    flags: LaunchFlags, part: LaunchRole | None = None, roles: Sequence[str] = (), preload: Sequence[str] = ()
) -> Iterator[Ranks]:
    """One rank runs in place. Several run on Ray, where the guard watches them, unless a torchrun owns them.

    `roles` are those that the job has beside the default one. They always need Ray.
    """
    part, roles = part or LaunchRole(), [role for role in roles if role != ROLE]
    if part.leader is not None:
        if roles:
            raise UsageError(
                f"This job also needs ranks for {', '.join(map(repr, roles))}, which an outside torchrun cannot give. "
                "Run it without torchrun, with NPROC_PER_NODE and NNODES."
            )
        logger.warning(
            "Under torchrun there is no guard: a rank that stalls or falls out of step is not named, the others wait "
            "up to %g s (--ddp_timeout), and nothing is restarted. Use NPROC_PER_NODE and NNODES in its place.",
            flags.ddp_timeout,
        )
        report_idle(
            flags, (*_need_ray(flags), *PER_NODE_FLAGS, "use_ray", "device_groups", "ray_address"), "under torchrun"
        )
        RayHelper.lead(part.leader)
        try:
            yield Ranks(part.leader.size, _gpu_count(flags) > 0, on_ray=False, on_one_machine=False)
        finally:
            RayHelper.lead(None)
    elif part.head is None and ranks_per_node(flags) == 1 and not flags.use_ray and not roles:
        report_idle(flags, (*_need_ray(flags), "ddp_timeout", "master_addr", "master_port"), "in one process")
        gpus = _gpu_count(flags)
        yield Ranks(1, gpus > 0, on_ray=False, gpus_of_each=1 if given_ranks(flags) else max(1, gpus))
    else:
        with cluster(flags, part, roles=roles, preload=preload) as ranks:
            yield ranks


@contextmanager
def cluster(
    flags: LaunchFlags,
    part: LaunchRole,
    for_scripts: bool = False,
    roles: Sequence[str] = (),
    preload: Sequence[str] = (),
) -> Iterator[Ranks]:
    """Starts the ranks on Ray, even if there is only one."""
    roles = (ROLE, *roles)
    try:
        RayHelper.initialize(
            **_placement(flags, part, for_scripts, roles),
            roles=roles,
            use_cpu=flags.use_cpu,
            placement_timeout=flags.placement_timeout,
            stall_timeout=flags.stall_timeout,
            ddp_timeout=flags.ddp_timeout,
            forward_env=flags.forward_env,
            exp_name=flags.ray_exp_name,
            start_ahead=not for_scripts,
            preload=preload,
        )
        count = RayHelper.world_size(ROLE)
        if (flags.min_ranks or 0) > count:
            raise UsageError(f"--min_ranks {flags.min_ranks} is more than the job's {count} ranks.")
        yield Ranks(count, RayHelper.device(ROLE) == "GPU", True, not flags.use_ray and part.head is None)
    finally:
        RayHelper.teardown()


def planned_ranks(flags: LaunchFlags) -> Ranks:
    """Returns what `launch` would give. It asks a cluster that is running, starts none, and waits for no other node."""
    if under_torchrun(os.environ):
        return Ranks(int(os.environ["WORLD_SIZE"]), _gpu_count(flags) > 0, on_ray=False, on_one_machine=False)
    joins = flags.use_ray and not discovery.choose_cluster(flags.ray_address, private=False).private
    if (plan := NodePlan.read(flags, os.environ)) and not joins:
        resources = node_resources(flags)
        return Ranks(plan.nodes * resources.ranks, bool(resources.gpus), on_ray=True, on_one_machine=False)
    if joins or (ranks_per_node(flags) == 1 and not flags.use_ray):
        with cluster(flags, LaunchRole(), for_scripts=True) if joins else launch(flags) as ranks:
            return ranks
    groups = parse_device_groups(flags.device_groups) if flags.device_groups else None
    group = discovery.local_groups(groups, ranks_per_node(flags), flags.use_cpu)[0].group_of(ROLE)
    return Ranks(group.size, group.device == "GPU", on_ray=True)


def _placement(flags: LaunchFlags, part: LaunchRole, for_scripts: bool, roles: tuple[str, ...]) -> dict[str, Any]:
    if part.head is not None:
        address, all_ranks = part.head.form(roles)
        return {"device_groups": flags.device_groups or all_ranks, "address": address}
    count, plan = ranks_per_node(flags), NodePlan.read(flags, os.environ)
    if plan is None:
        report_idle(flags, ("master_addr",) if for_scripts else ("master_addr", "master_port"), "on a single node")
    return {
        "device_groups": flags.device_groups,
        "nproc_per_node": flags.nproc_per_node if flags.device_groups else count,
        "nnodes": plan.nodes if plan else 1,
        "address": flags.ray_address,
        "private": not flags.use_ray,
    }


def _gpu_count(flags: LaunchFlags) -> int:
    import torch

    return 0 if flags.use_cpu else torch.cuda.device_count()


def report_idle(flags: LaunchFlags, names: tuple[str, ...], where: str) -> None:
    for name in flags.changed(*names):
        logger.warning("--%s has no effect %s.", name, where)
