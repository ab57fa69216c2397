"""A rank's side of a snapshot: its master weights and optimizer state, kept in host memory for a restart.

Unlike a checkpoint it gathers nothing and converts nothing, so it fits only the same rank of the same job.
"""

import os
from collections.abc import Sequence

import torch

from swift.config.errors import first_line
from swift.llm.checkpoint.snapshot_file import SnapshotContent, read_snapshot, size_of
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import Engine
from swift.system.memory_files import MemoryFile
from swift.system.resources import free_memory, total_memory

# What is left is for a checkpoint's copy, and on CPUs for the activations too.
_SHARE_OF_FREE_MEMORY = {"cuda": 0.5, "cpu": 0.25}
_RESERVE = 0.1  # Ray kills workers once only 5% of a node's memory is free.
_BYTES_PER_WEIGHT = 12  # A float32 master weight has two moments in Adam.


class RankSnapshots:
    """`others` are the tensors that change in training although no optimizer steps them."""

    def __init__(self, engine: Engine, parallel: ParallelContext, others: Sequence[torch.Tensor]) -> None:
        self._engine, self._parallel = engine, parallel
        self._owners = list(dict.fromkeys(shard.owner for shard in engine.shards()))
        self._tensors = [*self._owners, *others]
        # Where all ranks have the same state, the first on each node keeps it for the others.
        local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._writer = parallel.rank if engine.sharded else parallel.rank - local_rank
        self._writers_on_node = local_size if engine.sharded else 1

    def expected_bytes(self) -> int:
        return _BYTES_PER_WEIGHT * sum(owner.numel() for owner in self._owners)

    def write(self, files: Sequence[Sequence[MemoryFile]], slot: int) -> str | None:
        """`files` has every rank's slots. Returns why no snapshot can be kept, if that is so."""
        if self._writer != self._parallel.rank:
            return None
        optimizer, own = self._engine.optimizer, files[self._writer]
        groups = [
            {name: value for name, value in group.items() if isinstance(value, int | float | torch.Tensor)}
            for group in optimizer.param_groups
        ]
        try:
            content = SnapshotContent(self._tensors, ([optimizer.state.get(one) for one in self._owners], groups))
            needed, held = (self._writers_on_node * size for size in (len(own) * content.size, sum(map(_size, own))))
            share = _SHARE_OF_FREE_MEMORY[self._parallel.device.type]
            if shortage := memory_shortage(needed, held, free_memory(), total_memory(), share):
                return shortage
            with own[slot].opened() as file:
                content.write(file)
        except Exception as error:  # Whatever a plug-in's optimizer keeps, a snapshot is not worth the job.
            return first_line(error).rstrip(".")
        return None

    def restore(self, files: Sequence[MemoryFile]) -> None:
        """`files` has one file of every rank."""
        with files[self._writer].opened() as file:
            states, groups = read_snapshot(file, self._tensors, self._parallel.device)
        optimizer = self._engine.optimizer
        for owner, state in zip(self._owners, states, strict=True):
            if state is not None:
                optimizer.state[owner] = state
        for group, saved in zip(optimizer.param_groups, groups, strict=True):
            group.update(saved)
        self._engine.refresh_weights()


def memory_shortage(needed: int, held: int, free: int, total: int, share: float) -> str | None:
    """All sizes are a node's. Of the `needed` bytes, snapshots have taken `held` already."""
    is_growing = held < 0.99 * needed  # The structure's size varies by a few bytes.
    room = min(share * (free + held) if is_growing else total, free + held - _RESERVE * total)
    if needed <= room:
        return None
    return f"they need {needed / 2**30:,.1f} GiB of a node's memory, which can spare {max(0, room) / 2**30:,.1f} GiB"


def running_statistics(model: torch.nn.Module) -> list[torch.Tensor]:
    """The buffers that batch norms update in the forward pass."""
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False)]


def _size(file: MemoryFile) -> int:
    with file.opened() as opened:
        return size_of(opened)
