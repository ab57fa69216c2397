"""Decides which of the processes that NNODES or a torchrun has started drives the job, and lets the others serve."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from swift.config.errors import UsageError, outcome
from swift.config.launch import LaunchFlags
from swift.config.nodes import NodePlan, given_ranks, number_in, under_torchrun
from swift.ray.driver import discovery

if TYPE_CHECKING:
    from swift.ray.launch.handshake import NodeResources
    from swift.ray.launch.head import Head
    from swift.ray.launch.torchrun import Leader

logger = logging.getLogger(__name__)

PER_NODE_FLAGS = ("node_rank", "master_addr", "nproc_per_node", "nnodes", "master_port")
Divert = Callable[[Path], AbstractContextManager[object]]


@dataclass(frozen=True)
class LaunchRole:
    """What this process does in a job that several have launched: node 0 has a `head`, and torchrun's rank 0 leads."""

    drives: bool = True
    head: "Head | None" = None
    leader: "Leader | None" = None


@contextmanager
def taking_part(flags: LaunchFlags, shared_folder: Path, divert: Divert = nullcontext) -> Iterator[LaunchRole]:
    """Yields at once in the process that drives. In the others it yields when the job has succeeded."""
    part = _take_part(flags, shared_folder, divert)
    try:
        yield part
    finally:
        if host := part.head or part.leader:
            host.announce_exit(*outcome(sys.exception()))


def _take_part(flags: LaunchFlags, shared_folder: Path, divert: Divert) -> LaunchRole:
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
        return LaunchRole(head=head.Head(plan, node_resources(flags), shared_folder, flags.placement_timeout))
    member.serve(plan, node_resources(flags), shared_folder, flags.placement_timeout)
    return LaunchRole(drives=False)


def node_resources(flags: LaunchFlags) -> "NodeResources":
    from swift.ray.launch.handshake import NodeResources

    gpus = [] if flags.use_cpu else discovery.local_gpus()
    ranks = given_ranks(flags) or len(gpus) or 1
    if 0 < len(gpus) < ranks:
        raise UsageError(f"NPROC_PER_NODE is {ranks}, and this node has {len(gpus)} GPUs.")
    if not gpus and not flags.use_cpu:
        logger.warning("There is no GPU, so this node runs %d CPU rank%s.", ranks, "s" * (ranks > 1))
    common = {name: value for name, value in asdict(flags).items() if name not in PER_NODE_FLAGS}
    digests = {name: hashlib.sha256(ascii(value).encode()).hexdigest()[:8] for name, value in common.items()}
    return NodeResources(ranks, tuple(gpus[:ranks]), digests)
