"""What was planned: everything that is decided once, before the ranks load anything, and then sent to all of them."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from swift.config.media import MediaLimits
from swift.llm.checkpoint.format import Checkpoint, Start, TrainerState
from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.store.prepare import PreparedData
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.settings import LoadSettings, LossSettings, TuningSettings
from swift.llm.parallel.settings import EngineSettings, OptimizerSettings
from swift.llm.tasks.base import Task
from swift.llm.train.schedule import Schedule
from swift.llm.train.settings import MemorySettings, RateSettings, SaveSettings, SpeedSettings, TrackerSettings


@dataclass(frozen=True)
class Placement:
    ranks: int
    on_gpu: bool
    gpus_per_rank: int = 1  # With more than one, a single process spreads the layers over them.
    on_one_machine: bool = True
    ranks_per_row: int = 1


@dataclass(frozen=True, kw_only=True)
class Job:
    task: Task[Any]
    source: ModelSource
    start: Start
    data: PreparedData
    media_limits: MediaLimits
    placement: Placement
    order: RowOrder
    schedule: Schedule
    seed: int
    first_started: datetime
    loading: LoadSettings
    tuning: TuningSettings
    loss: LossSettings
    engine: EngineSettings
    optimizer: OptimizerSettings
    rates: RateSettings
    speed: SpeedSettings
    memory: MemorySettings
    saving: SaveSettings
    trackers: TrackerSettings
    recorded_args: dict[str, Any]  # This is only written to `args.json`, and decides nothing.
    generation_config: dict[str, Any]  # Checkpoints get the model's own, with training's stop tokens.
    new_stop_token: str | None
    """A token that ends answers, that the model does not list as a stop token, and whose weights are not trained."""

    @property
    def resume(self) -> Checkpoint | None:
        return self.start.resume

    @property
    def first_step(self) -> int:
        return self.resume.state.global_step if self.resume else 0

    @property
    def longest_row(self) -> int:
        return max(int(store.tokens.max()) for store in (self.data.train, self.data.validation) if store)

    def initial_state(self) -> TrainerState:
        return replace(
            self.resume.state if self.resume else TrainerState(),
            max_steps=self.schedule.steps,
            rows_per_step=self.order.rows_per_step,
            rows_left_out=self.order.left_out,
            ranks=self.placement.ranks,
            data_fingerprint=self.data.train.fingerprint,
            first_started=self.first_started.isoformat(),
        )
