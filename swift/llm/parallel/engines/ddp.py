"""Every rank holds the whole model. With one rank this is plain torch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from swift.config.train import TrainArguments
from swift.llm.checkpoint.optimizer_state import Shard
from swift.llm.data.batching.loader import MicroBatch
from swift.llm.model.objective import Objective
from swift.llm.model.structure import has_device_map
from swift.llm.parallel.context import World
from swift.llm.parallel.engines.update import first_loss_scale, update
from swift.llm.parallel.optimizer import build_optimizer


class DdpEngine:
    sharded = False

    def __init__(self, args: TrainArguments, world: World, dtype: torch.dtype) -> None:
        self._args, self._world = args, world
        self.autocast = None if dtype == torch.float32 else dtype
        self.loss_scale = first_loss_scale(dtype)

    def writable(self, parameter: torch.Tensor) -> AbstractContextManager[Any]:
        return nullcontext()

    def attach(self, objective: Objective) -> None:
        self._objective = objective if has_device_map(objective.model) else objective.to(self._world.device)
        self._trainable = {name: weight for name, weight in objective.model.named_parameters() if weight.requires_grad}
        for parameter in self._trainable.values():
            parameter.data = parameter.data.float()  # a small update is lost in 16 bits
        self.optimizer = build_optimizer(objective.model, self._args)
        self._ddp = None
        if self._world.size > 1:
            self._ddp = DistributedDataParallel(
                objective,
                init_sync=False,  # all ranks read the same files and use the same seed
                broadcast_buffers=False,
                find_unused_parameters=True,  # which experts or towers run depends on a rank's rows
                gradient_as_bucket_view=True,
            )

    def forward(self, batch: MicroBatch, **options: Any) -> torch.Tensor:
        return torch.as_tensor(self._objective(batch.to(self._world.device), **options))

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        with self._ddp.no_sync() if self._ddp and not last else nullcontext():
            totals: torch.Tensor = (self._ddp or self._objective)(batch.to(self._world.device))
            scale = self.loss_scale.scale if self.loss_scale else 1.0
            (totals[0] * weight * scale * self._world.size).backward()  # DDP takes the mean over ranks
        return totals.detach()

    def step(self, learning_rate: float) -> float:
        norm, self.loss_scale = update(self.optimizer, learning_rate, self._args.max_grad_norm, self.loss_scale)
        return norm

    def shards(self) -> list[Shard]:
        return [Shard(name, 0, parameter.numel(), parameter, 0) for name, parameter in self._trainable.items()]

    def gather(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return parameter.detach().to("cpu", copy=True) if self._world.rank == 0 else None

    def close(self) -> None:
        self._ddp = None
