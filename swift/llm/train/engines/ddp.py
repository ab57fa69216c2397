"""Every rank holds the whole model. With one rank this is plain torch."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from swift.config.train import TrainArguments
from swift.llm.data.batches import MicroBatch
from swift.llm.model.objective import Objective
from swift.llm.train.engines.base import LossScale
from swift.llm.train.optimizer import build_optimizer
from swift.llm.train.optimizer_state import Shard
from swift.llm.train.world import World


class DdpEngine:
    shards_optimizer = False

    def __init__(self, args: TrainArguments, world: World, dtype: torch.dtype) -> None:
        self._args, self._world = args, world
        self.autocast = None if dtype == torch.float32 else dtype
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=dtype == torch.float16)

    def attach(self, objective: Objective) -> None:
        self._objective = objective.to(self._world.device)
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
            self._scaler.scale(totals[0] * weight * self._world.size).backward()  # DDP takes the mean over ranks
        return totals.detach()

    def step(self, learning_rate: float) -> float:
        parameters = list(self._trainable.values())
        for parameter in parameters:
            if parameter.grad is None:  # sharded engines cannot tell unused from zero, and all must agree
                parameter.grad = torch.zeros_like(parameter)
        self._scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(parameters, self._args.max_grad_norm or math.inf).item()
        if math.isfinite(norm):
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
        self._scaler.update()
        self.optimizer.zero_grad()
        return norm

    @property
    def loss_scale(self) -> LossScale | None:
        state = self._scaler.state_dict()
        return LossScale(state["scale"], state["_growth_tracker"]) if state else None

    @loss_scale.setter
    def loss_scale(self, value: LossScale | None) -> None:
        if value and (state := self._scaler.state_dict()):
            self._scaler.load_state_dict(state | {"scale": value.scale, "_growth_tracker": value.steady_steps})

    def shards(self) -> list[Shard]:
        return [Shard(name, 0, parameter.numel(), parameter, 0) for name, parameter in self._trainable.items()]

    def gather(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return parameter.detach().cpu() if self._world.rank == 0 else None

    def close(self) -> None:
        self._ddp = None
