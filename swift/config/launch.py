"""Flags that say where a job's ranks run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swift.config.flags import Flags, flag


@dataclass(frozen=True, kw_only=True)
class LaunchFlags(Flags):
    """Ranks and Ray"""

    nproc_per_node: int | None = flag(
        None, "Number of ranks; also NPROC_PER_NODE. Unset: one process, or every GPU with --use_ray.", at_least=1
    )
    use_ray: bool = flag(
        False, "Join the Ray cluster that is named or runs on this machine, or else start a private one."
    )
    device_groups: Mapping[str, Any] | None = flag(None, "Placement of the ranks, as JSON or in the YAML file.")
    ray_address: str | None = flag(None, "The cluster that --use_ray joins; also RAY_ADDRESS.")
    ray_exp_name: str | None = flag(None, "Prefix of the actors' names.")
    use_cpu: bool = flag(False, "Run on CPUs even where there are GPUs.")
    forward_env: tuple[str, ...] = flag((), "More environment variables to pass on to the ranks.")
    placement_timeout: float = flag(300.0, "Seconds to wait for room on a shared cluster.", above=0)
    stall_timeout: float = flag(180.0, "Seconds in which nothing moves before the job is stopped.", above=0)
    ddp_timeout: float = flag(1800.0, "Seconds that ranks wait for one that is slow but working.", above=0)
