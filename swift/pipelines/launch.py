"""Starts the ranks that the flags and the environment ask for."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift.config.devices import parse_device_groups
from swift.config.errors import UsageError, outcome
from swift.config.launch import LaunchFlags
from swift.config.nodes import NodePlan, number_in, under_torchrun
from swift.ray import RayHelper, topology
from swift.ray.driver import discovery
from swift.system.resources import total_memory

if TYPE_CHECKING:
    from swift.ray.launch.handshake import NodeResources
    from swift.ray.launch.head import Head
    from swift.ray.launch.torchrun import Leader

logger = logging.getLogger(__name__)

ROLE = "default"
_NEED_RAY = ("ray_exp_name", "forward_env", "placement_timeout", "stall_timeout", "max_restarts", "min_ranks")
_OF_EACH_NODE = ("node_rank", "master_addr", "nproc_per_node", "nnodes", "master_port")


@dataclass(frozen=True)
class Ranks:
    count: int
    on_gpu: bool
    on_ray: bool
    on_one_machine: bool = True
    gpus_of_each: int = 1


@dataclass(frozen=True)
class LaunchRole:
    """This process's part in a job that several have launched."""

    drives: bool = True
    head: "Head | None" = None
    leader: "Leader | None" = None


@contextmanager
def taking_part(
    flags: LaunchFlags, shared_folder: Path, divert: Callable[[Path], AbstractContextManager[object]] = nullcontext
) -> Iterator[LaunchRole]:
    """Of the processes that NNODES or a torchrun has started, one drives. The others have served when this yields."""
    part = _take_part(flags, shared_folder, divert)
    try:
        yield part
    finally:
        if host := part.head or part.leader:
            host.announce_exit(*outcome(sys.exception()))


@contextmanager
def launch(flags: LaunchFlags, part: LaunchRole | None = None, roles: Sequence[str] = ()) -> Iterator[Ranks]:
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
        report_idle(flags, (*_NEED_RAY, *_OF_EACH_NODE, "use_ray", "device_groups", "ray_address"), "under torchrun")
        RayHelper.lead(part.leader)
        try:
            yield Ranks(part.leader.size, _gpu_count(flags) > 0, on_ray=False, on_one_machine=False)
        finally:
            RayHelper.lead(None)
    elif part.head is None and _rank_count(flags) == 1 and not flags.use_ray and not roles:
        report_idle(flags, (*_NEED_RAY, "ddp_timeout", "master_addr", "master_port"), "in one process")
        gpus = _gpu_count(flags)
        yield Ranks(1, gpus > 0, on_ray=False, gpus_of_each=1 if given_ranks(flags) else max(1, gpus))
    else:
        with cluster(flags, part, roles=roles) as ranks:
            yield ranks


@contextmanager
def cluster(
    flags: LaunchFlags, part: LaunchRole, for_scripts: bool = False, roles: Sequence[str] = ()
) -> Iterator[Ranks]:
    """Ranks on Ray, even if there is only one."""
    roles = (ROLE, *roles)
    try:
        RayHelper.initialize(
            **_placement(flags, part.head, for_scripts, roles),
            roles=roles,
            use_cpu=flags.use_cpu,
            placement_timeout=flags.placement_timeout,
            stall_timeout=flags.stall_timeout,
            ddp_timeout=flags.ddp_timeout,
            forward_env=flags.forward_env,
            exp_name=flags.ray_exp_name,
            start_ahead=not for_scripts,
        )
        count = RayHelper.world_size(ROLE)
        if (flags.min_ranks or 0) > count:
            raise UsageError(f"--min_ranks {flags.min_ranks} is more than the job's {count} ranks.")
        yield Ranks(count, RayHelper.device(ROLE) == "GPU", True, not flags.use_ray and part.head is None)
    finally:
        RayHelper.teardown()


def planned_ranks(flags: LaunchFlags) -> Ranks:
    """What `launch` would give. It asks a cluster that is running, starts none, and waits for no other node."""
    if under_torchrun(os.environ):
        return Ranks(int(os.environ["WORLD_SIZE"]), _gpu_count(flags) > 0, on_ray=False, on_one_machine=False)
    joins = flags.use_ray and not discovery.choose_cluster(flags.ray_address, private=False).private
    if (plan := NodePlan.read(flags, os.environ)) and not joins:
        resources = _node_resources(flags)
        return Ranks(plan.nodes * resources.ranks, bool(resources.gpus), on_ray=True, on_one_machine=False)
    if joins or (_rank_count(flags) == 1 and not flags.use_ray):
        with cluster(flags, LaunchRole(), for_scripts=True) if joins else launch(flags) as ranks:
            return ranks
    gpus, count = discovery.local_gpus(), _rank_count(flags)
    groups = parse_device_groups(flags.device_groups) if flags.device_groups else None
    groups = groups or topology.default_groups(count, len(gpus), flags.use_cpu, 1)
    topology.fit_machine(groups, gpus, total_memory())
    return Ranks(groups.group_of(ROLE).size, groups.group_of(ROLE).device == "GPU", on_ray=True)


def _take_part(
    flags: LaunchFlags, shared_folder: Path, divert: Callable[[Path], AbstractContextManager[object]]
) -> LaunchRole:
    if under_torchrun(os.environ):
        from swift.ray.launch.torchrun import Follower, Leader

        if number_in(os.environ, "RANK", least=0) == 0:
            return LaunchRole(leader=Leader(flags.ddp_timeout))
        Follower(flags.ddp_timeout).follow(divert)
        return LaunchRole(drives=False)
    if (plan := NodePlan.read(flags, os.environ)) is None:
        return LaunchRole()
    if flags.use_ray and (address := flags.ray_address or os.environ.get("RAY_ADDRESS")):
        if plan.rank:
            raise UsageError(f"A job on the Ray cluster at {address} is started once. Run it on node 0 alone.")
        return LaunchRole()
    from swift.ray.launch import head, member

    if plan.rank == 0:
        return LaunchRole(head=head.Head(plan, _node_resources(flags), shared_folder, flags.placement_timeout))
    member.serve(plan, _node_resources(flags), shared_folder, flags.placement_timeout)
    return LaunchRole(drives=False)


def _node_resources(flags: LaunchFlags) -> "NodeResources":
    from swift.ray.launch.handshake import NodeResources

    gpus = [] if flags.use_cpu else discovery.local_gpus()
    ranks = given_ranks(flags) or len(gpus) or 1
    if 0 < len(gpus) < ranks:
        raise UsageError(f"NPROC_PER_NODE is {ranks}, and this node has {len(gpus)} GPUs.")
    if not gpus and not flags.use_cpu:
        logger.warning("There is no GPU, so this node runs %d CPU rank%s.", ranks, "s" * (ranks > 1))
    common = {name: value for name, value in asdict(flags).items() if name not in _OF_EACH_NODE}
    digests = {name: hashlib.sha256(ascii(value).encode()).hexdigest()[:8] for name, value in common.items()}
    return NodeResources(ranks, tuple(gpus[:ranks]), digests)


def _placement(flags: LaunchFlags, head: "Head | None", for_scripts: bool, roles: tuple[str, ...]) -> dict[str, Any]:
    if head is not None:
        address, offered = head.form(roles)
        return {"device_groups": flags.device_groups or offered, "address": address}
    count, plan = _rank_count(flags), NodePlan.read(flags, os.environ)
    if plan is None:
        report_idle(flags, ("master_addr",) if for_scripts else ("master_addr", "master_port"), "on a single node")
    return {
        "device_groups": flags.device_groups,
        "nproc_per_node": flags.nproc_per_node if flags.device_groups else count,
        "nnodes": plan.nodes if plan else 1,
        "address": flags.ray_address,
        "private": not flags.use_ray,
    }


def given_ranks(flags: LaunchFlags) -> int | None:
    """Of each node, where the user has counted them."""
    if not flags.use_ray and (given := flags.changed("device_groups", "ray_address")):
        raise UsageError(f"--{given[0]} needs --use_ray.")
    return flags.nproc_per_node or number_in(os.environ, "NPROC_PER_NODE")


def _rank_count(flags: LaunchFlags) -> int | None:
    """None leaves it to the cluster."""
    return given_ranks(flags) or (None if flags.use_ray else 1)


def _gpu_count(flags: LaunchFlags) -> int:
    import torch

    return 0 if flags.use_cpu else torch.cuda.device_count()


def report_idle(flags: LaunchFlags, names: tuple[str, ...], where: str) -> None:
    for name in flags.changed(*names):
        logger.warning("--%s has no effect %s.", name, where)
