"""ZeRO stages 1 to 3. This is the only module that imports DeepSpeed."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from swift.config.errors import UsageError
from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.experts import expert_blocks, tie_gradients
from swift.llm.model.objective import Objective
from swift.llm.model.parameters import is_sharded
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import GradScale, Shard
from swift.llm.parallel.engines.gradient_order import GradientOrder
from swift.llm.parallel.engines.zero3_trace import Zero3Trace
from swift.llm.parallel.optimizer import build_optimizer, set_learning_rate
from swift.llm.parallel.settings import EngineSettings, OptimizerSettings


def import_deepspeed(device: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device  # DeepSpeed reads this once, at import.
    import deepspeed

    # These would fill the log, step after step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    # This CPU op takes minutes to compile, and its all-reduce is hidden from the guard.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device == "cpu":  # DeepSpeed asks for native float16, but torch's emulation is enough.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


class DeepSpeedEngine:
    sharded = True
    autocast: torch.dtype | None = None  # DeepSpeed computes in the weights' own precision.

    def __init__(
        self, optimizer: OptimizerSettings, parallel: ParallelContext, dtype: torch.dtype, engine: EngineSettings
    ) -> None:
        self._settings, self._parallel, self._dtype = optimizer, parallel, dtype
        self._stage = engine.zero_stage
        self._config = (engine.deepspeed_config or {}) | {"train_batch_size": parallel.size}
        self._deepspeed = import_deepspeed(parallel.device.type)
        self._deepspeed.init_distributed(dist_backend=parallel.backend, auto_mpi_discovery=False)
        try:
            self._deepspeed.runtime.zero.config.get_zero_config(self._config)
        except (ValueError, AssertionError) as error:
            cause = " ".join(str(error).split("[type=")[0].split())
            raise UsageError(f"DeepSpeed refuses zero_optimization in {engine.deepspeed}: {cause}") from None
        # While this object lives, transformers shards each weight as it loads under stage 3.
        self._loading = HfDeepSpeedConfig(self._config)
        self._engine: Any = None
        self.trace: Zero3Trace | None = None

    def writable(self, parameter: torch.Tensor) -> AbstractContextManager[Any]:
        gathered: AbstractContextManager[Any] = self._deepspeed.zero.GatheredParameters([parameter], modifier_rank=0)
        return gathered

    def attach(self, objective: Objective) -> None:
        stage3 = self._stage == 3
        for block in expert_blocks(objective):
            # Stage 3 gathers a leaf's weights as one, whichever of them run, and fills in their missing gradients.
            self._deepspeed.utils.set_z3_leaf_module(block, stage3)
            tie_gradients(block, to_all_experts=not stage3)
        self._trainable = {name: weight for name, weight in objective.model.named_parameters() if weight.requires_grad}
        for parameter in self._trainable.values():
            if not is_sharded(parameter):  # PEFT's adapters are float32, and DeepSpeed keeps its own such copy.
                parameter.data = parameter.data.to(self._dtype)
        self.optimizer = build_optimizer(objective.model, self._settings)
        self._engine, self._zero, _, _ = self._deepspeed.initialize(
            model=objective, optimizer=self.optimizer, config=self._config, dist_init_required=False
        )
        self._zero.loss_scaler.raise_error_at_min_scale = False  # The loop decides when to give up.
        if not stage3:  # Its layers are never compiled.
            GradientOrder(self._zero, objective)
        else:
            internals = self._deepspeed.runtime.zero.partitioned_param_coordinator
            self.trace = Zero3Trace(self._zero.parameter_offload.get_param_coordinator(), internals, objective)

    def forward(self, batch: MicroBatch, **options: Any) -> torch.Tensor:
        return torch.as_tensor(self._engine(batch.to(self._parallel.device), **options))

    def run(self, call: Callable[[], Any]) -> Any:
        return self._engine(call)

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        if self.trace:
            self.trace.before_training_pass()
        self._engine.set_gradient_accumulation_boundary(last)
        totals = self.forward(batch)
        # DeepSpeed takes the mean over ranks.
        self._engine.backward(totals[0] * weight * self._parallel.data_size, scale_wrt_gas=False)
        if not last:
            self._engine.step()  # This only counts the micro-batch.
        return totals.detach()

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.nan

    @property
    def loss_scale(self) -> GradScale | None:
        scaler = self._zero.loss_scaler
        return GradScale(scaler.cur_scale, scaler.cur_iter - scaler.last_overflow_iter - 1) if scaler.dynamic else None

    @loss_scale.setter
    def loss_scale(self, value: GradScale | None) -> None:
        scaler = self._zero.loss_scaler
        if value and scaler.dynamic:
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = value.scale, value.steady_steps, -1

    def shards(self) -> list[Shard]:
        shard_of = self._stage3_shard if self._stage == 3 else self._flat_shard
        return [shard for name, parameter in self._trainable.items() if (shard := shard_of(name, parameter))]

    def _stage3_shard(self, name: str, parameter: Any) -> Shard | None:
        """Each parameter is cut into equal parts, the last ones padded."""
        group, start, part = self._zero.grad_position[self._zero.get_param_id(parameter)]
        offset = self._parallel.rank * part
        length = min(part, parameter.ds_numel - offset)
        owner = self._zero.fp32_partitioned_groups_flat[group]
        return Shard(name, offset, length, owner, start) if length > 0 else None

    def _flat_shard(self, name: str, parameter: Any) -> Shard | None:
        """A group's parameters are concatenated, and that flat tensor is cut into equal parts."""
        if (mapping := parameter._hp_mapping) is None:
            return None
        owner = self._zero.single_partition_of_fp32_groups[mapping.param_group_index]
        place = mapping.lp_fragment_address
        return Shard(name, place.start, place.numel, owner, mapping.hp_fragment_address.start)

    def refresh_weights(self) -> None:
        """Does what DeepSpeed's step does after the optimizer's."""
        zero = self._zero
        if self._stage != 3:
            zero.update_lp_params()
            return
        zero._partition_all_parameters()
        for group in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        zero.invalidate_secondary_tensor()  # hpZ would gather from its copy of the earlier weights.
        if kept_whole := zero.persistent_parameters:
            kept_whole[0].all_gather(kept_whole)

    def named_weights(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._engine.module.model.named_parameters():
            if name in names:
                with self._deepspeed.zero.GatheredParameters([parameter]):
                    whole = parameter.detach().to("cpu", copy=True) if self._parallel.rank == 0 else None
                if whole is not None:
                    yield name, whole

    def close(self) -> None:
        unset_hf_deepspeed_config()
        if self._engine is not None:
            self._engine.destroy()
        # hpZ refuses to make its group twice, and a policy is loaded after its reference in the same process.
        self._deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
