"""torch's FSDP2: every weight is cut along its first axis, and gathered a layer at a time."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from swift.config.train import TrainArguments
from swift.llm.checkpoint.optimizer_state import Shard
from swift.llm.data.batching.loader import MicroBatch
from swift.llm.model.experts import expert_blocks, tie_gradients
from swift.llm.model.objective import Objective
from swift.llm.model.structure import layers_of
from swift.llm.parallel.context import World
from swift.llm.parallel.engines.update import first_loss_scale, update
from swift.llm.parallel.optimizer import build_optimizer


class FsdpEngine:
    sharded = True
    autocast: torch.dtype | None = None  # weights are cast as they are gathered

    def __init__(self, args: TrainArguments, world: World, dtype: torch.dtype) -> None:
        self._args, self._world, self._dtype = args, world, dtype
        self.loss_scale = first_loss_scale(dtype)

    def writable(self, parameter: torch.Tensor) -> AbstractContextManager[Any]:
        return nullcontext()

    def attach(self, objective: Objective) -> None:
        self._objective: Any = objective
        for block in expert_blocks(objective):
            tie_gradients(block, to_all_experts=True)
        mesh = init_device_mesh(self._world.device.type, (self._world.size,))
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        for unit in (*layers_of(objective.base), objective):
            for parameter in unit.parameters():  # one unit at a time, so that no whole float32 copy ever exists
                if parameter.requires_grad and parameter.dtype != torch.float32:
                    parameter.data = parameter.data.float()
            fully_shard(unit, mesh=mesh, mp_policy=precision)
        self._trainable: dict[str, Any] = {n: p for n, p in objective.model.named_parameters() if p.requires_grad}
        # The optimizer steps plain tensors, which every optimizer can.
        self._local = {n: own.detach() for n, p in self._trainable.items() if (own := p.to_local()).numel()}
        self.optimizer = build_optimizer(objective.model, self._args, self._local)

    def forward(self, batch: MicroBatch, **options: Any) -> torch.Tensor:
        output: torch.Tensor = self._objective(batch.to(self._world.device), **options)
        self._objective.reshard()  # the root waits for a backward pass to do that
        return output

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        totals: torch.Tensor = self._objective(batch.to(self._world.device))
        scale = self.loss_scale.scale if self.loss_scale else 1.0
        (totals[0] * weight * scale * self._world.size).backward()  # FSDP takes the mean over ranks
        return totals.detach()

    def step(self, learning_rate: float) -> float:
        for name, local in self._current_shards().items():
            gradient = self._trainable[name].grad
            local.grad = None if gradient is None else gradient.to_local()
        self._objective.zero_grad()
        norm, self.loss_scale = update(
            self.optimizer,
            learning_rate,
            self._args.max_grad_norm,
            self.loss_scale,
            lambda total: self._world.sum(total.to(self._world.device)),
        )
        return norm

    def shards(self) -> list[Shard]:
        def offset(shape: torch.Size) -> int:
            return self._world.rank * math.ceil(shape[0] / self._world.size) * math.prod(shape[1:])

        return [
            Shard(name, offset(self._trainable[name].shape), local.numel(), local, 0)
            for name, local in self._current_shards().items()
        ]

    def gather(self, parameter: Any) -> torch.Tensor | None:
        whole: torch.Tensor = parameter.detach().full_tensor()
        return whole.to("cpu", copy=True) if self._world.rank == 0 else None

    def close(self) -> None:
        pass

    def _current_shards(self) -> dict[str, torch.Tensor]:
        """FSDP may move a shard to padded storage at its first use."""
        for name, local in self._local.items():
            local.data = self._trainable[name].to_local().data
        return self._local
