"""What was planned: everything that is decided once, before the ranks load anything, and then sent to all of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.media import MediaLimits
from swift.llm.checkpoint.format import Checkpoint, Start, TrainerState
from swift.llm.checkpoint.reference_table import ReferenceTable
from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.settings import DataSettings, StreamSettings
from swift.llm.data.store.prepare import PreparedData
from swift.llm.data.store.row_store import RowStore
from swift.llm.data.stream.chunks import Chunk
from swift.llm.data.stream.screening import ChunkFindings
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.settings import LoadSettings, LossSettings, TuningSettings
from swift.llm.parallel.settings import EngineSettings, OptimizerSettings
from swift.llm.tasks.base import CrossEntropy, Task
from swift.llm.train.schedule import Schedule
from swift.llm.train.settings import MemorySettings, RateSettings, SaveSettings, SpeedSettings, TrackerSettings

_VALIDATION_ROWS_PER_RANK = 256  # After this many, the ranks vote on whether to stop early.


@dataclass(frozen=True)
class Placement:
    ranks: int
    on_gpu: bool
    gpus_per_rank: int = 1  # With more than one, a single process spreads the layers over them.
    on_one_machine: bool = True
    ranks_per_row: int = 1

    def __post_init__(self) -> None:
        if self.ranks % (size := self.ranks_per_row):
            raise UsageError(
                f"--sequence_parallel_size {size} does not divide the {self.ranks} rank{'s' * (self.ranks > 1)} that "
                f"the job has. Run it on a multiple of {size} (NPROC_PER_NODE), or change the flag: a checkpoint "
                "resumes with any size."
            )


@dataclass(frozen=True)
class Reference:
    """A frozen model whose log-probabilities are computed before training, so that it need not stay in memory."""

    source: ModelSource
    adapter: Path | None
    table: ReferenceTable


@dataclass(frozen=True, kw_only=True)
class RolloutPlan:
    """The job's `order` gives the prompts of each rollout, whose completions are then trained on in several steps."""

    group_size: int
    steps_per_pass: int
    passes: int
    completion_length: int
    context: int | None
    longest: RowStore  # These are the longest prompts with completions of full length, for sizing micro-batches.
    reference: tuple[ModelSource, Path | None] | None
    """A model and its adapter that stay in memory as the reference. With None it is the adapter turned off."""
    reference_sync: tuple[int, float] | None  # This often, the reference moves this share of the way to the policy.

    @property
    def steps(self) -> int:
        return self.steps_per_pass * self.passes

    def first_step(self, step: int) -> int:
        """The first step that trains on the same rollout as this one."""
        return step - (step - 1) % self.steps


@dataclass(frozen=True, kw_only=True)
class StreamPlan:
    """The job's `data.train` and `order` are those of `head`, the stream's first chunk. The driver feeds the others."""

    settings: StreamSettings
    data_settings: DataSettings
    max_length: int
    head: Chunk
    findings: ChunkFindings  # These are the head's.
    max_epochs: int | None
    saves_epochs: bool  # The schedule does not know where an epoch ends.
    evaluates_epochs: bool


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
    recorded_args: dict[str, Any]  # This is for `args.json` and for plug-ins, and decides nothing.
    generation_config: dict[str, Any]  # Checkpoints get the model's own, with training's stop tokens.
    new_stop_token: str | None
    """A token that ends answers, that the model does not list as a stop token, and whose weights are not trained."""
    reference: Reference | None = None
    resident_reference: tuple[ModelSource, Path | None] | None = None
    """A model and its adapter that stay in memory instead of `reference`, since a stream's rows are not known yet."""
    companions: Mapping[Path, RowStore] = field(default_factory=dict)
    """By the path of a store, the rows that `ReferenceTask.companions` gives its rows."""
    rollouts: RolloutPlan | None = None
    stream: StreamPlan | None = None
    callbacks: tuple[str, ...] = ()
    events: frozenset[str] = frozenset()  # The callbacks have methods for these, such as on_log.

    @property
    def resume(self) -> Checkpoint | None:
        return self.start.resume

    @property
    def first_step(self) -> int:
        return self.resume.state.global_step if self.resume else 0

    @property
    def longest_row(self) -> int:
        return max(int(store.tokens.max()) for store in (self.data.train, self.data.validation) if store)

    @property
    def longest_possible_row(self) -> int:
        """A stream's later rows may have any length up to its limit."""
        return self.stream.max_length if self.stream else self.longest_row

    def validation_order(self, store: RowStore) -> RowOrder:
        """Any other loss than the cross-entropy may depend on the other rows of its step, so it keeps their number."""
        if self.task.outputs is not CrossEntropy:
            return RowOrder(len(store), max(2, self.order.rows_per_step))
        return RowOrder(len(store), _VALIDATION_ROWS_PER_RANK * self.placement.ranks // self.placement.ranks_per_row)

    def splits(self) -> list[tuple[RowStore, RowOrder, range]]:
        """Each store that the rest of the run reads, with its order and the steps of that order that are taken."""
        splits = [(self.data.train, self.order, range(self.first_step + 1, self.schedule.steps + 1))]
        if (store := self.data.validation) and self.schedule.evaluate_every:
            splits.append((store, order := self.validation_order(store), range(1, order.steps_per_epoch + 1)))
        return splits + [(other, *split[1:]) for split in splits if (other := self.companions.get(split[0].path))]

    def steps_to_score(self) -> list[list[int]]:
        """For each of `splits`, the steps in which the reference model has rows left to score."""
        return [self.reference.table.steps_to_score(*split) for split in self.splits()] if self.reference else []

    def of_reference(self) -> "Job | None":
        """A job that loads the reference model, or None if this job's model is still equal to it."""
        assert self.reference is not None
        source, adapter = self.reference.source, self.reference.adapter
        is_unchanged = not self.resume and (self.tuning.init_weights != "false" or adapter)
        if is_unchanged and source.folder == self.source.folder and adapter == self.start.weights:
            return None
        return self.of_frozen(source, adapter)

    def of_frozen(self, source: ModelSource, adapter: Path | None) -> "Job":
        # Engines need something to train. A new adapter changes no output, and takes next to no memory.
        tuning = replace(
            self.tuning, tuner_type="lora", frozen_parts=frozenset({"vit", "aligner"}), init_weights="true"
        )
        tuning = replace(tuning, lora_rank=1, target_modules=("all-linear",), target_regex=None, modules_to_save=())
        tuning, speed = replace(tuning, use_dora=False), replace(self.speed, torch_compile=False)
        optimizer = replace(self.optimizer, optimizer=None)
        job = replace(self, source=source, start=Start(adapter), resident_reference=None)
        return replace(job, tuning=tuning, speed=speed, optimizer=optimizer)

    def on_completions(self) -> "Job":
        """The job with the rows that it trains on at most, where its data are prompts."""
        if (plan := self.rollouts) is None:
            return self
        per_step = self.order.rows_per_step * plan.group_size // plan.steps_per_pass
        data = replace(self.data, train=plan.longest, validation=None)
        stream = self.stream and replace(self.stream, max_length=self.stream.max_length + plan.completion_length)
        return replace(self, data=data, order=RowOrder(len(plan.longest), per_step), stream=stream)

    def initial_state(self) -> TrainerState:
        state, metric = self.resume.state if self.resume else TrainerState(), self.saving.metric_for_best_model
        if self.resume and str(self.resume.args.get("metric_for_best_model") or metric) != metric:
            state = replace(state, best_metric=None, best_model_checkpoint=None, saves_without_gain=0)
        return replace(
            state,
            max_steps=self.schedule.steps,
            rows_per_step=self.order.rows_per_step,
            rows_left_out=self.order.left_out,
            ranks=self.placement.ranks,
            data_fingerprint=self.data.train.fingerprint,
            first_started=self.first_started.isoformat(),
        )
