"""Flags that say where a job's ranks run, and those that `swift run` adds to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swift.config.flags import Flags, neutral_flag


@dataclass(frozen=True, kw_only=True)
class LaunchFlags(Flags):
    """Ranks and Ray"""

    nproc_per_node: int | None = neutral_flag(
        None, "Ranks on this node; also NPROC_PER_NODE. Unset: one process, or every GPU with --use_ray.", at_least=1
    )
    nnodes: int | None = neutral_flag(None, "Nodes that each run this command; also NNODES.", at_least=1)
    node_rank: int | None = neutral_flag(None, "This node's number among them, from 0; also NODE_RANK.", at_least=0)
    master_addr: str | None = neutral_flag(None, "Where the other nodes reach node 0; also MASTER_ADDR.")
    master_port: int = neutral_flag(
        0, "Its port; also MASTER_PORT. Unset: 29500, or a free one on a single node.", at_least=0, below=65536
    )
    use_ray: bool = neutral_flag(False, "Join the named or local Ray cluster, or else start a private one.")
    device_groups: Mapping[str, Any] | None = neutral_flag(None, "Placement of the ranks, as JSON or in the YAML file.")
    ray_address: str | None = neutral_flag(None, "The cluster that --use_ray joins; also RAY_ADDRESS.")
    ray_exp_name: str | None = neutral_flag(None, "Prefix of the actors' names.")
    use_cpu: bool = neutral_flag(False, "Run on CPUs even where there are GPUs.")
    forward_env: tuple[str, ...] = neutral_flag((), "More environment variables to pass on to the ranks.")
    placement_timeout: float = neutral_flag(300.0, "Seconds to wait for nodes, or for room on a cluster.", above=0)
    min_ranks: int | None = neutral_flag(None, "After losing a node, go on with at least this many ranks.", at_least=1)
    stall_timeout: float = neutral_flag(180.0, "Seconds in which nothing moves before the job is stopped.", above=0)
    ddp_timeout: float = neutral_flag(1800.0, "Seconds that ranks wait for one that is slow but working.", above=0)


@dataclass(frozen=True, kw_only=True)
class RunArguments(LaunchFlags):
    """The script"""

    module: bool = neutral_flag(False, "SCRIPT is a module's name, as in `python -m`. Also -m.")
    output_dir: str | None = neutral_flag(None, "Folder for logs and failure.json. Unset: a new one in swift-runs/.")
    max_restarts: int = neutral_flag(0, "Times to start again after a dead rank, a lost node or a stall.", at_least=0)
