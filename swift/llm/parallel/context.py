"""This rank's place among the others, and the small collectives by which they decide things together."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from swift.config.errors import SwiftError
from swift.llm.model.gpu import require_kernels
from swift.llm.parallel.device_memory import use_expandable_segments

# Timeouts belong to the guard, which can tell slow from stuck. Where there is a guard, torch's own is far longer.
_TORCH_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class ParallelContext:
    """`rank` and `size` count processes. Ranks with the same `data_rank` get the same rows, and split their tokens."""

    rank: int
    size: int
    device: torch.device
    mesh: DeviceMesh | None = None  # Its first axis is `data`. A single process without a process group has none.
    timeout: timedelta = _TORCH_TIMEOUT

    @classmethod
    def join(
        cls, size: int, on_gpu: bool, needs_group: bool, timeout: float | None = None, ranks_per_row: int = 1
    ) -> Self:
        """Several ranks connect as the environment says. One rank gets a process group only if it `needs_group`."""
        rank, local_rank = (int(os.environ[name]) if size > 1 else 0 for name in ("RANK", "LOCAL_RANK"))
        device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
        alone = cls(rank, size, device)
        if on_gpu:
            require_kernels(device)
            torch.cuda.set_device(device)
            use_expandable_segments(device)
        if size == 1 and not needs_group:
            return alone
        limit = timedelta(seconds=timeout) if timeout else _TORCH_TIMEOUT
        if size > 1 and not dist.is_initialized():
            dist.init_process_group(alone.backend, timeout=limit, device_id=device if on_gpu else None)
        elif not dist.is_initialized():
            for name, value in {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}.items():
                os.environ.setdefault(name, value)
            dist.init_process_group(alone.backend, store=dist.HashStore(), rank=0, world_size=1)
        world: Any = dist.group.WORLD
        if ranks_per_row == 1:  # Built on the default group, the mesh costs no communicator of its own.
            mesh = DeviceMesh.from_group(world, device.type, mesh_dim_names=("data",))
        else:
            mesh = _mesh_with_rows(size, ranks_per_row, device, limit)
        return cls(rank, size, device, mesh, limit)

    @property
    def data_rank(self) -> int:
        return self.mesh.get_local_rank("data") if self.mesh else 0

    @property
    def data_size(self) -> int:
        return self.mesh.size(0) if self.mesh else 1

    @property
    def row_group(self) -> dist.ProcessGroup | None:
        """The ranks that share this rank's rows, or None if it has them alone."""
        return self.mesh.get_group("row") if self.mesh and self.mesh.ndim > 1 else None

    def check_links(self) -> None:
        """Runs one short collective, so that a broken link shows before minutes are spent on loading."""
        total = self.sum(torch.tensor(self.rank + 1, device=self.device)).item()
        if total != self.size * (self.size + 1) // 2:
            raise SwiftError(f"The ranks summed 1 to {self.size} and got {total}: the {self.backend} link is faulty.")

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    def new_group(self, name: str) -> Any:
        """Another group of all ranks, or None for one rank. It would not inherit the first group's timeout."""
        return dist.new_group(timeout=self.timeout, group_desc=name) if self.size > 1 else None

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_over_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Counts each row once, however many ranks share it."""
        return self.sum(tensor) / (self.size // self.data_size)

    def maximum(self, numbers: list[float]) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def minimum(self, number: float) -> float:
        return -self.maximum([-number])[0]

    def first_failure(self, cause: str | None) -> str | None:
        """Returns, on every rank, the cause of the lowest rank that has one."""
        if self.size == 1 or self.all_agree(cause is None):
            return cause
        causes: list[str | None] = [None] * self.size
        dist.all_gather_object(causes, cause)
        rank = next(rank for rank, text in enumerate(causes) if text is not None)
        return f"{causes[rank]} (on rank {rank})" if None in causes else causes[rank]

    def all_agree(self, vote: bool) -> bool:
        return self.sum(torch.tensor(int(vote), device=self.device)).item() == self.size


def _mesh_with_rows(size: int, ranks_per_row: int, device: torch.device, timeout: timedelta) -> DeviceMesh:
    """Neighbours share a row, since they are on one node. `init_device_mesh` would give the groups torch's timeout."""
    ranks, names = torch.arange(size).view(-1, ranks_per_row), ("data", "row")
    groups: list[Any] = [
        dist.new_subgroups_by_enumeration(members.tolist(), timeout, group_desc=name)[0]
        for name, members in zip(names, (ranks.T, ranks), strict=True)
    ]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=names)
