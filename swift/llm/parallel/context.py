"""This rank's place among the others."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from swift.config.errors import SwiftError
from swift.llm.model.gpu import require_kernels
from swift.llm.parallel.cuda_allocator import use_expandable_segments

# Deadlines belong to the guard, which can tell slow from stuck. Where there is one, torch's own lies beyond.
_TORCH_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, size: int, on_gpu: bool, needs_group: bool, patience: float | None = None) -> "World":
        """Several ranks meet as the environment says. One rank gets a process group only if it `needs_group`."""
        rank, local_rank = (int(os.environ[name]) if size > 1 else 0 for name in ("RANK", "LOCAL_RANK"))
        world = cls(rank, size, torch.device("cuda", local_rank) if on_gpu else torch.device("cpu"))
        if on_gpu:
            require_kernels(world.device)
            torch.cuda.set_device(world.device)
            use_expandable_segments(world.device)
        if size > 1 and not dist.is_initialized():
            timeout = timedelta(seconds=patience) if patience else _TORCH_TIMEOUT
            dist.init_process_group(world.backend, timeout=timeout, device_id=world.device if on_gpu else None)
        elif needs_group and not dist.is_initialized():
            for name, value in {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}.items():
                os.environ.setdefault(name, value)
            dist.init_process_group(world.backend, store=dist.HashStore(), rank=0, world_size=1)
        return world

    def probe(self) -> None:
        """One short collective, so that a broken link shows before minutes are spent on loading."""
        total = self.sum(torch.tensor(self.rank + 1, device=self.device)).item()
        if total != self.size * (self.size + 1) // 2:
            raise SwiftError(f"The ranks summed 1 to {self.size} and got {total}: the {self.backend} link is faulty.")

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def least(self, number: float) -> float:
        tensor = torch.tensor(number, dtype=torch.float64, device=self.device)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor.item()

    def greatest(self, numbers: list[float]) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def first_failure(self, cause: str | None) -> str | None:
        """The cause of the lowest rank that has one, on every rank."""
        if self.size == 1 or self.all_agree(cause is None):
            return cause
        causes: list[str | None] = [None] * self.size
        dist.all_gather_object(causes, cause)
        rank = next(rank for rank, text in enumerate(causes) if text is not None)
        return f"{causes[rank]} (on rank {rank})" if None in causes else causes[rank]

    def all_agree(self, vote: bool) -> bool:
        return self.sum(torch.tensor(int(vote), device=self.device)).item() == self.size
