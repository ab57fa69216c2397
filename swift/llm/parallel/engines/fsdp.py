"""torch's FSDP2: every weight is sharded along its first axis, and gathered a layer at a time."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.experts import expert_blocks, tie_gradients
from swift.llm.model.objective import Objective
from swift.llm.model.structure import layers_of
from swift.llm.parallel.engines.base import Shard
from swift.llm.parallel.engines.update import TorchEngine
from swift.llm.parallel.optimizer import build_optimizer


class FsdpEngine(TorchEngine):
    sharded = True
    autocast: torch.dtype | None = None  # Weights are cast as they are gathered.

    def attach(self, objective: Objective) -> None:
        self._objective: Any = objective
        for block in expert_blocks(objective):
            tie_gradients(block, to_all_experts=True)
        mesh = init_device_mesh(self._parallel.device.type, (self._parallel.size,))
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        for unit in (*layers_of(objective.base), objective):
            for parameter in unit.parameters():  # Casting unit by unit avoids a whole float32 copy.
                if parameter.requires_grad and parameter.dtype != torch.float32:
                    parameter.data = parameter.data.float()
            fully_shard(unit, mesh=mesh, mp_policy=precision)
        self._trainable: dict[str, Any] = {n: p for n, p in objective.model.named_parameters() if p.requires_grad}
        # The optimizer steps plain tensors, which every optimizer can.
        self._local = {n: own.detach() for n, p in self._trainable.items() if (own := p.to_local()).numel()}
        self.optimizer = build_optimizer(objective.model, self._settings, self._local)

    def forward(self, batch: MicroBatch, **options: Any) -> torch.Tensor:
        output: torch.Tensor = self._objective(batch.to(self._parallel.device), **options)
        self._objective.reshard()  # The root would wait for a backward pass to do this.
        return output

    def run(self, call: Callable[[], Any]) -> Any:
        output = self._objective(call)
        self._objective.reshard()
        return output

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        return self._backward(self._objective(batch.to(self._parallel.device)), weight)

    def step(self, learning_rate: float) -> float:
        for name, local in self._current_shards().items():
            gradient = self._trainable[name].grad
            local.grad = None if gradient is None else gradient.to_local()
        self._objective.zero_grad()
        return self._update(learning_rate, lambda total: self._parallel.sum(total.to(self._parallel.device)))

    def shards(self) -> list[Shard]:
        def offset(shape: torch.Size) -> int:
            return self._parallel.rank * math.ceil(shape[0] / self._parallel.size) * math.prod(shape[1:])

        return [
            Shard(name, offset(self._trainable[name].shape), local.numel(), local, 0)
            for name, local in self._current_shards().items()
        ]

    def named_weights(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._objective.model.named_parameters():
            if name in names:
                whole = parameter.detach().full_tensor()
                if self._parallel.rank == 0:
                    yield name, whole.to("cpu", copy=True)

    def close(self) -> None:
        pass

    def _current_shards(self) -> dict[str, torch.Tensor]:
        """FSDP may move a shard to padded storage at its first use."""
        for name, local in self._local.items():
            local.data = self._trainable[name].to_local().data
        return self._local
