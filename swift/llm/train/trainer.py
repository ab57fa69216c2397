"""One rank's side of a job: it assembles the model, the engine and the loop, and moves their state to and from disk."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from transformers import set_seed

from swift.llm.checkpoint import optimizer_state
from swift.llm.checkpoint.background_writer import RankCopy
from swift.llm.checkpoint.foreign_optimizer import load_foreign_state
from swift.llm.checkpoint.format import FOREIGN_OPTIMIZER, OPTIMIZER
from swift.llm.checkpoint.reference_table import ReferenceTable
from swift.llm.checkpoint.snapshot import RankSnapshots, running_statistics
from swift.llm.data.batching.loader import BatchLoader, StepSource, unchanged
from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.data.batching.step_plan import Capacity
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.stream.chunks import Chunk
from swift.llm.model.adapters.files import adapter_writer
from swift.llm.model.adapters.tuning import TunedModel, prepare_for, tune
from swift.llm.model.config import is_classifier
from swift.llm.model.fast_path import PathCheck
from swift.llm.model.flops import flops_of, peak_flops
from swift.llm.model.kernels.attention import Kernel, best_kernel
from swift.llm.model.loading.load import grow_vocabulary, load_model, loading_options
from swift.llm.model.loading.score_head import first_values, head_modules, new_score_weight
from swift.llm.model.loading.weight_files import model_writer
from swift.llm.model.objective import Objective
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import Engine, GradScale
from swift.llm.parallel.engines.ddp import DdpEngine
from swift.llm.parallel.engines.deepspeed import DeepSpeedEngine
from swift.llm.parallel.engines.fsdp import FsdpEngine
from swift.llm.tasks.base import ReferenceTask
from swift.llm.tasks.pooling.base import WholeStepTask
from swift.llm.train.callbacks import Callbacks
from swift.llm.train.compiling import set_up_compiler, should_compile
from swift.llm.train.fallback import leave_failed_paths, with_working_optimizer
from swift.llm.train.gradient_cache import GradientCache
from swift.llm.train.job import Job
from swift.llm.train.loop import Loop, Vote, never
from swift.llm.train.memory.planner import MemoryPlanner
from swift.llm.train.memory.sizing import Sizing
from swift.llm.train.metrics import RankChoices, StepMetrics, ValidationMetrics
from swift.llm.train.pace import TimedSteps
from swift.llm.train.reference import ReferenceSteps, ResidentReference, StepScorer
from swift.llm.train.schedule import learning_rates
from swift.system.malloc_tuning import reusing_freed_tensors


class Trainer:
    """Building one loads the model, and `prepare` makes it ready to train.

    `note` is told which row is being read. `timeout` bounds each collective where no guard watches the ranks.
    """

    def __init__(self, job: Job, note: Callable[[str], None], timeout: float | None = None) -> None:
        self._resident: Trainer | None = None
        if job.resident_reference:  # It comes first, so that the policy's micro-batches are sized for what it leaves.
            self._resident = Trainer(job.of_frozen(*job.resident_reference), note, timeout)
            self._resident.prepare()
        self.job, self._note, place = replace(job, source=job.source.here()), note, job.placement
        self.parallel = ParallelContext.join(
            place.ranks, place.on_gpu, job.engine.is_sharded, timeout, place.ranks_per_row
        )
        self.parallel.check_links()
        self.dtype: torch.dtype = getattr(torch, str(job.loading.torch_dtype))
        self._has_device_map = place.gpus_per_rank > 1
        self.engine = self._build_engine()
        tuned = self._build_model()
        self.model, self._saved = tuned.model, tuned.saved
        self.waits = TimedSteps()

    def prepare(self) -> RankChoices:
        job, parallel = self.job, self.parallel
        self._saved_dtypes = {name: parameter.dtype for name, parameter in self.model.named_parameters()}
        self.objective = Objective(self.model, job.task, self.engine.autocast, job.loss, parallel.row_group)
        loader = self._build_loader()
        self.engine.attach(self.objective)

        sample, with_media = job.data.train[0].sequences[0], list(map(loader.expand, job.data.dummies.values()))
        check = PathCheck(self.objective, sample, self.engine.forward, parallel.first_failure, with_media)
        self.objective.take(check.choose(self._kernel(), self._why_padded(), job.speed.use_logits_to_keep is False))
        why_not_shared = None if job.speed.share_prefixes is False else check.share(job.longest_possible_row)
        loader = replace(loader, capacity=Capacity(0, self.objective.path.padded))
        peak = None if self._has_device_map else peak_flops(parallel.device, self.dtype)
        sizing, capacity = self._fit(
            loader, check, compiles=parallel.all_agree(should_compile(job, loader.flops, peak))
        )
        leave_failed_paths(self.objective, parallel, job.speed.must_compile)

        self.loader = replace(loader, capacity=capacity)
        self._source = self._steps_of(self.loader)
        rates = learning_rates(job.rates, job.schedule.steps)
        self.loop = Loop(
            self.objective, self.engine, parallel, rates, job.seed, job.memory.torch_empty_cache_steps, peak
        )
        if isinstance(job.task, WholeStepTask):
            self.loop.cache = GradientCache(job.task, self.objective, self.engine, parallel)
        self._restore()
        path, layers = self.objective.path, len(self.objective.layers)
        return RankChoices(
            sizing.tokens,
            sizing.checkpointed,
            layers,
            path.padded,
            path.kernel,
            path.compiled,
            path.shares_prefixes,
            why_not_shared,
            sizing.mlp_tiles,
            sizing.offloads,
        )

    def take_chunk(self, chunk: Chunk) -> str | None:
        """The next steps take their rows from this chunk of a stream. Returns why not, if one of them cannot fit."""
        if refusal := self._planner.admit(self.job.task.heaviest(chunk.store)):
            return str(refusal)
        self._use_chunk(chunk)
        return None

    def train(self, until: int, sink: Callable[[StepMetrics], None], wants_pause: Vote = never) -> int:
        with self._heap_for_steps():
            while self.loop.step < until:
                # A failed optimisation asks for a pause, so it needs no collective of its own in every step.
                source = self.waits.of(self._source)
                self.loop.train(source, until, sink, lambda: wants_pause() or bool(self.objective.failures.causes))
                if not leave_failed_paths(self.objective, self.parallel, self.job.speed.must_compile):
                    break
                if self.loop.callbacks and self.loop.callbacks.has_requests:
                    break
        return self.loop.step

    def evaluate(self, wants_pause: Vote = never) -> ValidationMetrics | None:
        rows = self.job.data.validation
        assert rows is not None
        order = self.job.validation_order(rows)
        source = self._steps_of(replace(self.validation_loader, store=rows, order=order))
        return self.loop.evaluate(source, order.steps_per_epoch, wants_pause)

    @property
    def validation_loader(self) -> BatchLoader:
        return replace(
            self.loader, capacity=replace(self.loader.capacity, rows=self.job.memory.per_device_eval_batch_size)
        )

    @property
    def seconds_alone(self) -> float:
        """The time so far that steps spent waiting for rows and in callbacks, where no other rank held them up."""
        runs_the_model = isinstance(self.job.task, ReferenceTask) or self.job.rollouts  # Their sources may.
        in_callbacks = self.loop.callbacks.seconds_in_steps if self.loop.callbacks else 0.0
        return in_callbacks + (0.0 if runs_the_model else self.waits.seconds)

    def score_reference(self, steps: list[list[int]], progress: Callable[[], None]) -> ReferenceTable:
        """Takes the model as it now is for the reference, and scores these steps of the job's `splits`."""
        assert self.job.reference is not None
        table, scorer = self.job.reference.table, StepScorer(self.objective, self.engine, self.parallel)
        for (store, order, _), own in zip(self.job.splits(), steps, strict=True):
            scorer.fill(table, replace(self.loader, store=store, order=order), own, progress)
        return table

    def copy_state(self) -> RankCopy:
        job, rank, writers = self.job, self.parallel.rank, []
        weights = {name: whole.to(self._saved_dtypes[name]) for name, whole in self.engine.named_weights(self._saved)}
        if rank == 0 and job.tuning.tuner_type != "full":
            writers.append(adapter_writer(self.model, weights, base_model=job.source.name))
        elif rank == 0:
            writers.append(model_writer(self.model, weights, self.dtype))
        if not job.saving.save_only_model and (rank == 0 or self.engine.sharded):
            masters = self.dtype != torch.float32
            optimizer, shards, of_plugin = self.engine.optimizer, self.engine.shards(), bool(job.optimizer.optimizer)
            writers.append(optimizer_state.copy_state(optimizer, shards, masters, rank, of_plugin))
        return RankCopy(writers, self.own_state())

    def own_state(self) -> dict[str, Any]:
        """The fields of `TrainerState` that only ranks know, for a checkpoint or a snapshot."""
        scale = self.engine.loss_scale
        return {"loss_scale": scale and asdict(scale), "skipped_in_a_row": self.loop.skipped_in_a_row}

    def snapshots(self) -> RankSnapshots:
        return RankSnapshots(self.engine, self.parallel, self._changed_without_gradients())

    def start_callbacks(self, flags: Mapping[str, Any], history: list[dict[str, Any]]) -> None:
        parts = self.job, self.objective, self.engine.optimizer, self.parallel
        self.loop.callbacks = Callbacks(*parts, flags, history, self._note)

    def close(self) -> None:
        self.engine.close()
        if self._resident:
            self._resident.close()

    def _changed_without_gradients(self) -> list[torch.Tensor]:
        return running_statistics(self.model)

    def _heap_for_steps(self) -> AbstractContextManager[None]:
        """Gathered weights come and go in all sizes, which would bloat a heap that keeps everything."""
        return nullcontext() if self.job.placement.on_gpu or self.engine.sharded else reusing_freed_tensors()

    def _use_chunk(self, chunk: Chunk) -> None:
        self._source = self._steps_of(replace(self._loader_for(chunk), store=chunk.store, order=chunk.order), chunk)

    def _loader_for(self, chunk: Chunk | None) -> BatchLoader:
        """A chunk may have a kind of media that the stream's first one lacks."""
        if not (chunk and (known := self.loader.dummy_media)):
            return self.loader
        new = {kind: self.loader.expand(one) for kind, one in chunk.dummies.items() if kind not in known}
        return replace(self.loader, dummy_media={**known, **new})

    def _steps_of(self, loader: BatchLoader, chunk: Chunk | None = None) -> StepSource:
        if not isinstance(task := self.job.task, ReferenceTask):
            return task.step_source(loader)
        table = self.job.reference.table if self.job.reference else None
        scorer = StepScorer(self.objective, self.engine, self.parallel)
        companions = chunk.companions if chunk else self.job.companions.get(loader.store.path)
        resident = self._resident._as_reference(chunk) if self._resident else None
        return ReferenceSteps(task, scorer, table, loader, companions, resident)

    def _as_reference(self, chunk: Chunk | None) -> ResidentReference:
        return ResidentReference(StepScorer(self.objective, self.engine, self.parallel), self._loader_for(chunk))

    def _build_engine(self) -> Engine:
        engine, optimizer = self.job.engine, with_working_optimizer(self.job.optimizer, self.parallel)
        if engine.zero_stage:
            return DeepSpeedEngine(optimizer, self.parallel, self.dtype, engine)
        return (FsdpEngine if engine.fsdp else DdpEngine)(optimizer, self.parallel, self.dtype)

    def _build_model(self) -> TunedModel:
        job, source, weights = self.job, self.job.source, self.job.start.weights
        if weights and job.tuning.tuner_type == "full":
            source, weights = source.with_weights_of(weights), None
        set_seed(job.seed)
        options = loading_options(job.loading, source.config(), self.parallel.device, self._has_device_map)
        new: list[str] = []
        model = load_model(source, self.dtype, job.loading.attn_impl, to_train=True, new_weights=new, **options)
        grow_vocabulary(model, source, self.engine.writable)
        if source.scores and not is_classifier(model.config.architectures):
            first = new_score_weight(model, job.seed)
            with self.engine.writable(model.score.weight):
                model.score.weight.data.copy_(first)
        for weight, first in first_values(model, new if source.pooling else [], job.seed):
            with self.engine.writable(weight):
                weight.data.copy_(first)
        tuning = job.tuning
        if source.pooling and source.pooling.has_classifier:
            tuning = replace(tuning, modules_to_save=(*tuning.modules_to_save, *head_modules(model, new)))
        adapter = prepare_for(model, source, weights, self.engine.writable, job.seed) if weights else None
        set_seed(job.seed)  # Engines draw different amounts while loading, and the adapter must not depend on that.
        tuned = tune(model, tuning, adapter, bool(job.engine.fsdp))
        places = tuned.model.state_dict(keep_vars=True)
        for name, value in sorted(tuned.to_load.items()):
            with self.engine.writable(places[name]):
                places[name].data.copy_(value)
        return tuned

    def _build_loader(self) -> BatchLoader:
        job = self.job
        expand = MediaProcessor(job.source.processor(), job.media_limits).expand if job.data.dummies else unchanged
        # With the language model frozen, text alone would have no gradient to take.
        needs_dummies = self.engine.sharded or "llm" in job.tuning.frozen_parts
        return BatchLoader(
            job.data.train,
            job.order,
            Capacity(0),
            self.parallel.data_rank,
            self.parallel.data_size,
            job.speed.dataloader_num_workers,
            self._note,
            expand,
            self.objective.add_positions,
            dummy_media={kind: expand(dummy) for kind, dummy in job.data.dummies.items() if needs_dummies},
            flops=flops_of(self.model),
            pin=job.placement.on_gpu,
        )

    def _fit(self, loader: BatchLoader, check: PathCheck, compiles: bool) -> tuple[Sizing, Capacity]:
        data, heaviest = self.job.data, self.job.task.heaviest
        data = replace(data, train=heaviest(data.train), validation=data.validation and heaviest(data.validation))
        loader = replace(loader, store=data.train)
        planner = MemoryPlanner(replace(self.job, data=data), self.objective, self.engine, self.parallel, loader)

        def once_sized(batches: list[MicroBatch]) -> None:
            def try_all() -> None:
                for batch in batches:
                    planner.trial_pass(batch)

            if compiles:
                set_up_compiler()
                can_retry, required = not self.engine.sharded, self.job.speed.must_compile
                check.compile(try_all, can_retry, required, int(loader.store.tokens.max()))

        sizing = planner.fit(once_sized)
        self._planner = planner
        return sizing, replace(planner.loader.capacity, tokens=sizing.tokens)

    def _kernel(self) -> Kernel:
        config = self.objective.base.config.get_text_config(decoder=True)
        heads = getattr(config, "num_attention_heads", None)
        # The variable-length kernels have no dropout, and FlashAttention 3 would take it from sdpa too.
        if not heads or self.job.loading.attn_impl == "eager" or getattr(config, "attention_dropout", None):
            return "sdpa"
        if self._has_device_map:  # They would need the rows' boundaries on each device.
            return "sdpa"
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        kernel = best_kernel(self.parallel.device, self.dtype, head_size)
        return kernel if self.parallel.all_agree(kernel != "sdpa") else "sdpa"

    def _why_padded(self) -> str | None:
        if self.job.speed.padding_free is False:
            return "--padding_free is false"
        return "--attn_impl is eager" if self.job.loading.attn_impl == "eager" else None

    def _restore(self) -> None:
        if resume := self.job.resume:
            optimizer, shards = self.engine.optimizer, self.engine.shards()
            if self.job.start.snapshot:
                self.snapshots().restore(self.job.start.snapshot)
            elif self.job.start.with_optimizer and (resume.folder / OPTIMIZER).is_dir():
                optimizer_state.load_state(optimizer, shards, resume.folder)
            elif self.job.start.with_optimizer:
                load_foreign_state(self.model, optimizer, shards, resume.folder / FOREIGN_OPTIMIZER)
            self.loop.step, self.loop.skipped_in_a_row = resume.state.global_step, resume.state.skipped_in_a_row
            if resume.state.loss_scale:
                self.engine.loss_scale = GradScale(**resume.state.loss_scale)
