"""Reads how many nodes and ranks the user asked for, and whether an outside torchrun launched this process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from swift.config.errors import UsageError
from swift.config.launch import LaunchFlags

_TORCHRUNS_PORT = 29500


@dataclass(frozen=True)
class NodePlan:
    """This node's place among those that run the same command."""

    nodes: int
    rank: int
    master: str
    port: int

    @classmethod
    def read(cls, flags: LaunchFlags, variables: Mapping[str, str]) -> Self | None:
        """Returns None on a single node. A flag wins over its variable."""
        nodes = flags.nnodes or number_in(variables, "NNODES") or 1
        if nodes == 1 and not flags.node_rank:
            return None
        rank = flags.node_rank if flags.node_rank is not None else number_in(variables, "NODE_RANK", least=0) or 0
        if rank >= nodes:
            raise UsageError(f"NODE_RANK is {rank}, and with NNODES={nodes} it must be from 0 to {nodes - 1}.")
        port = flags.master_port or number_in(variables, "MASTER_PORT") or _TORCHRUNS_PORT
        if port > 65535:
            raise UsageError(f"MASTER_PORT must be from 1 to 65535, not {port}.")
        master = flags.master_addr or variables.get("MASTER_ADDR", "").strip() or "127.0.0.1"
        return cls(nodes, rank, master.strip("[]"), port)


def given_ranks(flags: LaunchFlags) -> int | None:
    """Returns the ranks per node, if the user has given a number."""
    if not flags.use_ray and (given := flags.changed("device_groups", "ray_address")):
        raise UsageError(f"--{given[0]} needs --use_ray.")
    return flags.nproc_per_node or number_in(os.environ, "NPROC_PER_NODE")


def ranks_per_node(flags: LaunchFlags) -> int | None:
    """None leaves the number to the cluster."""
    return given_ranks(flags) or (None if flags.use_ray else 1)


def under_torchrun(variables: Mapping[str, str]) -> bool:
    return "LOCAL_RANK" in variables and "RANK" in variables and (number_in(variables, "WORLD_SIZE") or 1) > 1


def number_in(variables: Mapping[str, str], name: str, least: int = 1) -> int | None:
    value = variables.get(name, "").strip()
    if value and not (value.isdecimal() and int(value) >= least):
        raise UsageError(f"{name} must be a whole number {'above 0' if least else 'from 0 up'}, not {value!r}.")
    return int(value) if value else None
