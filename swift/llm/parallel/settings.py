"""What the engines and the optimizer are told. Most fields are named for the flags that they come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    fsdp: str | None = None
    deepspeed: str | None = None
    deepspeed_config: dict[str, Any] | None = None  # It has no "auto" left. It is None without DeepSpeed.

    @property
    def zero_stage(self) -> int:
        return int(self.deepspeed_config["zero_optimization"]["stage"]) if self.deepspeed_config else 0

    @property
    def is_sharded(self) -> bool:
        return bool(self.fsdp or self.zero_stage)

    @property
    def shards_weights(self) -> bool:
        return bool(self.fsdp) or self.zero_stage == 3


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optim: str
    optim_was_given: bool = False
    peak_learning_rate: float
    vit_lr: float | None
    aligner_lr: float | None
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float
    optimizer: str | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)  # Only a plug-in's optimizer reads these.
    steps_shards: bool = False
    steps_in_turns: bool = False  # ZeRO-3 calls the optimizer once for each part of the model.

    @property
    def state_bytes(self) -> int:
        """The optimizer's memory per trained parameter. A plug-in's is taken to need as much as Adam."""
        if self.optimizer:
            return 8
        return 0 if self.optim == "sgd" else 2 if self.optim.endswith("8bit") else 8
