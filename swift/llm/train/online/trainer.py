"""A trainer whose steps come from rollouts, and which hands its weights to the engines that sample them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from swift.config.errors import UsageError
from swift.llm.checkpoint.background_writer import RankCopy
from swift.llm.data.store.row_store import RowStore
from swift.llm.data.stream.chunks import Chunk
from swift.llm.model.adapters.files import adapter_writer
from swift.llm.model.adapters.lora import adapter_turned_off
from swift.llm.model.adapters.module_paths import PREFIX
from swift.llm.model.loading.weight_files import model_writer
from swift.llm.model.parameters import full_shape
from swift.llm.parallel.device_memory import HostOffload, own_part
from swift.llm.tasks.base import Statistic
from swift.llm.tasks.grpo import Grpo
from swift.llm.train.job import Job
from swift.llm.train.loop import Vote, never
from swift.llm.train.metrics import RankChoices, StepMetrics, ValidationMetrics
from swift.llm.train.online.experience import Experience
from swift.llm.train.online.export import write_shards
from swift.llm.train.online.steps import RolloutSteps, score_tokens
from swift.llm.train.reference import StepScorer
from swift.llm.train.trainer import Trainer

_SYNCED_REFERENCE = "reference"  # A checkpoint keeps a reference model that moves in this folder.


class OnlineTrainer(Trainer):
    def __init__(self, job: Job, note: Callable[[str], None], timeout: float | None = None) -> None:
        assert job.rollouts is not None
        assert isinstance(job.task, Grpo)
        self._plan, self._task, job = job.rollouts, job.task, job.on_completions()
        self._offload, self._held, self._reference = HostOffload(), ExitStack(), None
        self._chunk: Chunk | None = None
        if self._plan.reference:  # It comes first, so that the policy's micro-batches are sized for what it leaves.
            source, adapter = self._plan.reference
            if self._plan.reference_sync and job.resume and (job.resume.folder / _SYNCED_REFERENCE).is_dir():
                source = source.with_weights_of(job.resume.folder / _SYNCED_REFERENCE)
            self._reference = Trainer(job.of_frozen(source, adapter), note, timeout)
            self._reference.prepare()
        super().__init__(job, note, timeout)

    def prepare(self) -> RankChoices:
        choices = super().prepare()
        self._twins = self._pair_with_the_reference() if self._plan.reference_sync else {}
        if self.job.start.snapshot and self._twins and self._reference:
            self._reference.engine.refresh_weights()
        self._held.enter_context(super()._heap_for_steps())
        return choices

    def take(self, experience: Experience, for_validation: bool) -> None:
        loader = self.validation_loader if for_validation else self._loader_for(self._chunk)
        steps = RolloutSteps(self._task, StepScorer(self.objective, self.engine, self.parallel), loader, experience)
        if for_validation:
            self._validation = steps
        else:
            self._source, self._experience, self._unreported = steps, experience, dict(experience.seconds)

    def train(self, until: int, sink: Callable[[StepMetrics], None], wants_pause: Vote = never) -> int:
        def after_step(metrics: StepMetrics) -> None:
            if (sync := self._plan.reference_sync) and metrics.step % sync[0] == 0:
                self._move_reference(sync[1])
            # The first step of a rollout bears the time that it took.
            seconds, self._unreported = self._unreported, dict.fromkeys(self._unreported, 0.0)
            seconds["time/training"] += metrics.seconds
            total, own = sum(seconds.values()), {**self._experience.metrics, **metrics.task_metrics, **seconds}
            utilization = metrics.utilization * metrics.seconds / total
            sink(replace(metrics, seconds=total, utilization=utilization, task_metrics=own))

        return super().train(until, after_step, wants_pause)

    def evaluate(self, wants_pause: Vote = never) -> ValidationMetrics | None:
        experience = self._validation.experience
        if (metrics := self.loop.evaluate(self._validation, experience.steps, wants_pause)) is None:
            return None
        seconds = metrics.seconds + sum(experience.seconds.values())
        return replace(metrics, seconds=seconds, task_metrics={**experience.metrics, **metrics.task_metrics})

    def score(
        self, store: RowStore, rows: NDArray[np.int64], by_reference: bool, progress: Callable[[], None]
    ) -> dict[int, NDArray[np.float32]]:
        """Returns the log-probabilities of this rank's share of the rows: at the temperature, and at 1."""
        own: Trainer = (by_reference and self._reference) or self
        scorer = StepScorer(own.objective, own.engine, own.parallel)
        loader = replace(own._loader_for(self._chunk), store=store)
        statistic: Statistic = "mean_logit" if by_reference else "untempered"
        scores: dict[int, NDArray[np.float32]] = {}
        per_step = self.job.order.rows_per_step
        with adapter_turned_off(self.model) if by_reference and own is self else nullcontext():
            for start in range(0, len(rows), per_step):
                scores |= score_tokens(scorer, loader.of_rows(0, rows[start : start + per_step]), statistic)
                progress()
        return scores

    def export(self, folder: Path, as_published: bool, progress: Callable[[], None]) -> None:
        """Rank 0 writes the adapter, or all weights in the precision of the forward pass."""

        def gathered(dtype: torch.dtype | None) -> Iterator[tuple[str, torch.Tensor]]:
            for name, whole in self.engine.named_weights(self._saved):
                progress()
                yield name, whole.to(dtype or self._saved_dtypes[name])

        if self.job.tuning.tuner_type == "full":
            write_shards(self.model, gathered(self.dtype), folder, as_published)
        elif weights := dict(gathered(None)):
            adapter_writer(self.model, weights, self.job.source.name)(folder)

    def leave_the_gpu(self, with_model: bool, with_optimizer: bool) -> None:
        """Frees memory for an engine on the same GPU, until `return_to_the_gpu`."""
        trainers = filter(None, [self, self._reference]) if with_model else ()
        tensors = [weight for trainer in trainers for weight in trainer.model.parameters()]
        if with_optimizer:
            tensors += [value for state in self.engine.optimizer.state.values() for value in state.values()]
        self._offload.move_out(tensors)

    def return_to_the_gpu(self) -> None:
        self._offload.move_back()

    def copy_state(self) -> RankCopy:
        copy = super().copy_state()
        if not self._twins or self._reference is None:
            return copy
        names = {twin: name for name, twin in self._twins.items()}
        weights = {names[twin]: whole for twin, whole in self._reference.engine.named_weights(names)}
        if self.parallel.rank:
            return copy
        write = model_writer(self.model, weights, self.dtype)
        return replace(copy, writers=[*copy.writers, lambda folder: write(folder / _SYNCED_REFERENCE)])

    def close(self) -> None:
        self._held.close()
        super().close()
        if self._reference:
            self._reference.close()

    def _use_chunk(self, chunk: Chunk) -> None:
        """The steps still come from `take`, and may be in the middle of a rollout."""
        self._chunk = chunk

    def _changed_without_gradients(self) -> list[torch.Tensor]:
        moving = self._reference.model.parameters() if self._reference and self._plan.reference_sync else ()
        return [*super()._changed_without_gradients(), *(own_part(one) for one in moving if not one.requires_grad)]

    def _heap_for_steps(self) -> AbstractContextManager[None]:
        """It is held from `prepare` on, since the heap would otherwise be trimmed after every rollout's steps."""
        return nullcontext()

    def _pair_with_the_reference(self) -> dict[str, str]:
        """Maps each weight's name to its name in the reference, which has an adapter that changes nothing."""
        assert self._reference is not None
        theirs: dict[str, Any] = dict(self._reference.model.named_parameters())
        twins = {name.removeprefix(PREFIX).replace(".base_layer", ""): name for name in theirs}
        for name, weight in self.model.named_parameters():
            if name not in twins or full_shape(theirs[twins[name]]) != full_shape(weight):
                raise UsageError(f"--sync_ref_model needs a reference of the model's shape, and they differ in {name}.")
        return {name: twins[name] for name, _ in self.model.named_parameters()}

    @torch.no_grad()
    def _move_reference(self, share: float) -> None:
        assert self._reference is not None
        theirs = dict(self._reference.model.named_parameters())
        for name, weight in self.model.named_parameters():
            twin = theirs[self._twins[name]]
            with self.engine.writable(weight), self._reference.engine.writable(twin):
                twin.data.lerp_(weight.data.to(twin), share)
