"""Who launched this process: the same command on several nodes, an outside torchrun, or neither."""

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
        """None on a single node. A flag wins over its variable."""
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


def under_torchrun(variables: Mapping[str, str]) -> bool:
    return "LOCAL_RANK" in variables and "RANK" in variables and (number_in(variables, "WORLD_SIZE") or 1) > 1


def number_in(variables: Mapping[str, str], name: str, least: int = 1) -> int | None:
    value = variables.get(name, "").strip()
    if value and not (value.isdecimal() and int(value) >= least):
        raise UsageError(f"{name} must be a whole number {'above 0' if least else 'from 0 up'}, not {value!r}.")
    return int(value) if value else None
