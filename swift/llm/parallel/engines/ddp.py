"""Every rank holds the whole model. With one rank this is plain torch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.objective import Objective
from swift.llm.model.structure import has_device_map
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import Shard
from swift.llm.parallel.engines.update import TorchEngine
from swift.llm.parallel.optimizer import build_optimizer
from swift.llm.parallel.settings import OptimizerSettings


class DdpEngine(TorchEngine):
    sharded = False

    def __init__(self, optimizer: OptimizerSettings, parallel: ParallelContext, dtype: torch.dtype) -> None:
        super().__init__(optimizer, parallel, dtype)
        self.autocast = None if dtype == torch.float32 else dtype

    def attach(self, objective: Objective) -> None:
        self._objective = objective if has_device_map(objective.model) else objective.to(self._parallel.device)
        self._trainable = {name: weight for name, weight in objective.model.named_parameters() if weight.requires_grad}
        for parameter in self._trainable.values():
            parameter.data = parameter.data.float()  # A small update would be lost in 16 bits.
        self.optimizer = build_optimizer(objective.model, self._settings)
        self._ddp = None
        if self._parallel.size > 1:
            self._ddp = DistributedDataParallel(
                objective,
                init_sync=False,  # All ranks read the same files and use the same seed.
                broadcast_buffers=False,
                find_unused_parameters=True,  # Which experts or towers run depends on a rank's rows.
                gradient_as_bucket_view=True,
            )

    def forward(self, batch: MicroBatch, **options: Any) -> torch.Tensor:
        return torch.as_tensor(self._objective(batch.to(self._parallel.device), **options))

    def run(self, call: Callable[[], Any]) -> Any:
        return self._objective(call)

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        with self._ddp.no_sync() if self._ddp and not last else nullcontext():
            return self._backward((self._ddp or self._objective)(batch.to(self._parallel.device)), weight)

    def step(self, learning_rate: float) -> float:
        return self._update(learning_rate, sum_over_shards=lambda total: total)

    def shards(self) -> list[Shard]:
        return [Shard(name, 0, parameter.numel(), parameter, 0) for name, parameter in self._trainable.items()]

    def named_weights(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._objective.model.named_parameters():
            if name in names and self._parallel.rank == 0:
                yield name, parameter.detach().to("cpu", copy=True)

    def close(self) -> None:
        self._ddp = None
