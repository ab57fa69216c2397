"""What the parts of training are told. Most fields are named for the flags that they come from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RateSettings:
    peak_learning_rate: float
    lr_scheduler_type: str
    lr_scheduler_kwargs: Mapping[str, Any] | None
    warmup_ratio: float
    warmup_steps: int


@dataclass(frozen=True, kw_only=True)
class SpeedSettings:
    torch_compile: bool | None
    must_compile: bool  # A compiler failure ends the job. This is so if the flag asks for it on a sharded engine.
    padding_free: bool | None
    share_prefixes: bool | None
    use_logits_to_keep: bool | None
    dataloader_num_workers: int


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    max_tokens_per_micro_batch: int | None
    per_device_eval_batch_size: int | None
    gradient_checkpointing: bool | None
    vit_gradient_checkpointing: bool | None
    torch_empty_cache_steps: int | None


@dataclass(frozen=True, kw_only=True)
class SaveSettings:
    save_minutes: float | None
    save_only_model: bool
    save_total_limit: int | None
    create_checkpoint_symlink: bool
    early_stop_interval: int | None
    metric_for_best_model: str
    greater_is_better: bool | None

    @property
    def prefers_greater(self) -> bool:
        is_a_loss = self.metric_for_best_model.endswith("loss")
        return not is_a_loss if self.greater_is_better is None else self.greater_is_better

    def is_better(self, metric: float, best: float | None) -> bool:
        return math.isfinite(metric) and (best is None or (metric > best if self.prefers_greater else metric < best))


@dataclass(frozen=True, kw_only=True)
class TrackerSettings:
    report_to: tuple[str, ...]
    run_name: str | None
    swanlab_project: str
    swanlab_workspace: str | None
    swanlab_mode: str | None
    swanlab_token: str | None = field(repr=False)
    hub_token: str | None = field(repr=False)
