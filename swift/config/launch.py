"""Flags that say where a job's ranks run, and those that `swift run` adds to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swift.config.flags import Flags, flag


@dataclass(frozen=True, kw_only=True)
class LaunchFlags(Flags):
    """Ranks and Ray"""

    nproc_per_node: int | None = flag(
        None,
        "Ranks on this node; also NPROC_PER_NODE. Unset: one process, or every GPU with --use_ray.",
        affects="nothing",
        at_least=1,
    )
    nnodes: int | None = flag(None, "Nodes that each run this command; also NNODES.", affects="nothing", at_least=1)
    node_rank: int | None = flag(
        None, "This node's number among them, from 0; also NODE_RANK.", affects="nothing", at_least=0
    )
    master_addr: str | None = flag(None, "Where the other nodes reach node 0; also MASTER_ADDR.", affects="nothing")
    master_port: int = flag(
        0,
        "Its port; also MASTER_PORT. Unset: 29500, or a free one on a single node.",
        affects="nothing",
        at_least=0,
        below=65536,
    )
    use_ray: bool = flag(
        False,
        "Join the Ray cluster that is named or runs on this machine, or else start a private one.",
        affects="nothing",
    )
    device_groups: Mapping[str, Any] | None = flag(
        None, "Placement of the ranks, as JSON or in the YAML file.", affects="nothing"
    )
    ray_address: str | None = flag(None, "The cluster that --use_ray joins; also RAY_ADDRESS.", affects="nothing")
    ray_exp_name: str | None = flag(None, "Prefix of the actors' names.", affects="nothing")
    use_cpu: bool = flag(False, "Run on CPUs even where there are GPUs.", affects="nothing")
    forward_env: tuple[str, ...] = flag((), "More environment variables to pass on to the ranks.", affects="nothing")
    placement_timeout: float = flag(
        300.0, "Seconds to wait for other nodes, or for room on a cluster.", affects="nothing", above=0
    )
    min_ranks: int | None = flag(
        None, "After losing a node, go on with at least this many ranks.", affects="nothing", at_least=1
    )
    stall_timeout: float = flag(
        180.0, "Seconds in which nothing moves before the job is stopped.", affects="nothing", above=0
    )
    ddp_timeout: float = flag(
        1800.0, "Seconds that ranks wait for one that is slow but working.", affects="nothing", above=0
    )


@dataclass(frozen=True, kw_only=True)
class RunArguments(LaunchFlags):
    """The script"""

    module: bool = flag(False, "SCRIPT is a module's name, as in `python -m`. Also -m.", affects="nothing")
    output_dir: str | None = flag(
        None, "Folder for the logs and failure.json. Unset: a new one under swift-runs/.", affects="nothing"
    )
    max_restarts: int = flag(
        0, "Times to start again after a dead rank, a lost node or a stall.", affects="nothing", at_least=0
    )
