"""What this layer is told of the data. Fields are named for the flags that they come from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from swift.llm.hub import HubSettings


@dataclass(frozen=True, kw_only=True)
class ReaderSettings(HubSettings):
    encoding: str | None = None
    columns: Mapping[str, str] | None = None
    external_plugins: tuple[str, ...] = ()
    streams: bool = False
    stall_timeout: float = math.inf  # Only a stream is watched.


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    rows_per_step: int
    data_seed: int
    shuffle_buffer_size: int
    dataset_shuffle: bool
    train_dataloader_shuffle: bool
    interleave_prob: tuple[float, ...] | None
    stopping_strategy: str | None
    packing_length: int | None
    steps_per_rollout: int | None = None  # In GRPO, `rows_per_step` prompts make a rollout of this many steps.


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReaderSettings):
    train_specs: tuple[str, ...]
    validation_specs: tuple[str, ...]
    split_dataset_ratio: float
    data_seed: int
    strict: bool
    system: str | None
    use_chat_template: bool
    agent_template: str | None
    loss_scope: str
    loss_scale_names: tuple[str, ...]
    is_binary_loss_scale: bool | None
    skips_empty_think: bool
    truncation_strategy: str
    model_name: tuple[str, ...]
    model_author: tuple[str, ...]
    dataset_num_proc: int | None
    load_from_cache_file: bool
    cache_key: str

    @property
    def loss_scale(self) -> str:
        """The flag's value in one spelling."""
        return "+".join([self.loss_scope, *self.loss_scale_names, *["ignore_empty_think"] * self.skips_empty_think])
