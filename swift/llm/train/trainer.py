"""One rank's side of a job: it assembles the model, the engine and the loop, and moves their state to and from disk."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace

import torch
from transformers import set_seed

from swift.llm.checkpoint import optimizer_state
from swift.llm.checkpoint.background_writer import RankCopy
from swift.llm.checkpoint.foreign_optimizer import load_foreign_state
from swift.llm.checkpoint.format import FOREIGN_OPTIMIZER, OPTIMIZER
from swift.llm.data.batching.loader import BatchLoader, MicroBatch, unchanged
from swift.llm.data.batching.step_plan import Capacity, RowOrder, Work
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.media_references import MediaKind
from swift.llm.data.rows import Sequence
from swift.llm.model.adapters.files import adapter_writer
from swift.llm.model.adapters.tuning import TunedModel, prepare_for, tune
from swift.llm.model.fast_path import PathCheck
from swift.llm.model.flops import peak_operations, work_of
from swift.llm.model.kernels.attention import Kernel, best_kernel
from swift.llm.model.loading.load import load_model, loading_options
from swift.llm.model.loading.save import model_writer
from swift.llm.model.loading.vocabulary import grow_vocabulary
from swift.llm.model.objective import Extras, Objective
from swift.llm.model.settings import LoadSettings, TuningSettings
from swift.llm.parallel.context import World
from swift.llm.parallel.engines.base import Engine, LossScale
from swift.llm.parallel.engines.ddp import DdpEngine
from swift.llm.parallel.engines.deepspeed import DeepSpeedEngine
from swift.llm.parallel.engines.fsdp import FsdpEngine
from swift.llm.train.compiling import must_compile, set_up_compiler, should_compile
from swift.llm.train.fallback import leave_failed_paths, with_working_optimizer
from swift.llm.train.loop import Loop, Vote, never
from swift.llm.train.memory.planner import Fitting
from swift.llm.train.memory.sizing import Sizing
from swift.llm.train.metrics import Choices, EvalMetrics, StepMetrics
from swift.llm.train.planning.plan import Job
from swift.llm.train.schedule import learning_rates
from swift.system.malloc_tuning import reusing_freed_tensors


class Trainer:
    """Building one loads the model; `prepare` makes it ready to train. `note` is told which row is being read."""

    def __init__(self, job: Job, note: Callable[[str], None], guarded: bool = True) -> None:
        self.job, self._note, args = replace(job, source=job.source.here()), note, job.args
        needs_group, patience = bool(job.deepspeed or args.fsdp), None if guarded else args.ddp_timeout
        self.world = World.join(job.ranks, job.on_gpu, needs_group, patience)
        self.world.probe()
        self.job = replace(self.job, args=with_working_optimizer(args, self.world))
        self.dtype: torch.dtype = getattr(torch, str(args.torch_dtype))
        self.engine = self._build_engine()
        tuned = self._build_model()
        self.model, self._saved = tuned.model, tuned.saved

    def prepare(self) -> Choices:
        job, args, world = self.job, self.job.args, self.world
        self._saved_dtypes = {name: parameter.dtype for name, parameter in self.model.named_parameters()}
        extras = Extras(args.router_aux_loss_coef, args.neftune_noise_alpha, args.enable_dft_loss)
        self.objective = Objective(self.model, self.engine.autocast, extras)
        work, peak = work_of(self.model), None if job.spread else peak_operations(world.device, self.dtype)
        self.engine.attach(self.objective)

        expand = MediaProcessor(job.source.processor(), job.media_limits).expand if job.data.dummies else unchanged
        dummies = {kind: expand(dummy) for kind, dummy in job.data.dummies.items()}
        sample = job.data.train[0].sequences[0]
        check = PathCheck(
            self.objective, sample, self.engine.forward, world.all_agree, dummies.values(), world.first_failure
        )
        self.objective.take(check.choose(self._kernel(), self._why_padded(), args.use_logits_to_keep is False))

        loader = self._build_loader(expand, dummies, work)
        sizing = self._fit(loader, check, compiles=world.all_agree(should_compile(job, work, peak)))
        leave_failed_paths(self.objective, world, must_compile(job))
        self._loader = replace(loader, capacity=replace(loader.capacity, tokens=sizing.tokens))
        rates = learning_rates(args, job.schedule.steps)
        self.loop = Loop(self.objective, self.engine, world, rates, args.seed, args.torch_empty_cache_steps, peak)
        self._restore()
        path, layers = self.objective.path, len(self.objective.layers)
        return Choices(sizing.tokens, sizing.recomputed, layers, path.padded, path.kernel, path.compiled)

    def train(self, until: int, sink: Callable[[StepMetrics], None], wants_pause: Vote = never) -> int:
        # Gathered weights come and go in all sizes, which would bloat a heap that keeps everything.
        with nullcontext() if self.job.on_gpu or self.engine.sharded else reusing_freed_tensors():
            while self.loop.step < until:
                # A failed optimisation asks for a pause, so it needs no collective of its own in every step.
                self.loop.train(
                    self._loader, until, sink, lambda: wants_pause() or bool(self.objective.failures.causes)
                )
                if not leave_failed_paths(self.objective, self.world, must_compile(self.job)):
                    break
        return self.loop.step

    def evaluate(self, wants_pause: Vote = never) -> EvalMetrics | None:
        rows = self.job.data.validation
        assert rows is not None
        capacity = replace(self._loader.capacity, rows=self.job.args.per_device_eval_batch_size)
        order = RowOrder(len(rows), rows_per_step=256 * self.world.size)
        return self.loop.evaluate(replace(self._loader, store=rows, order=order, capacity=capacity), wants_pause)

    def copy_state(self) -> RankCopy:
        args, rank = self.job.args, self.world.rank
        weights, writers = {}, []
        for name, parameter in self.model.named_parameters():
            if name in self._saved and (whole := self.engine.gather(parameter)) is not None:
                weights[name] = whole.to(self._saved_dtypes[name])
        if rank == 0 and args.tuner_type != "full":
            writers.append(adapter_writer(self.model, weights, base_model=args.model))
        elif rank == 0:
            writers.append(model_writer(self.model, weights, self.dtype))
        if not args.save_only_model and (rank == 0 or self.engine.sharded):
            masters = self.dtype != torch.float32
            writers.append(optimizer_state.copy_state(self.engine.optimizer, self.engine.shards(), masters, rank))
        scale = self.engine.loss_scale
        return RankCopy(
            writers, {"loss_scale": scale and asdict(scale), "skipped_in_a_row": self.loop.skipped_in_a_row}
        )

    def _build_loader(
        self, expand: Callable[[Sequence], Sequence], dummies: dict[MediaKind, Sequence], work: Work
    ) -> BatchLoader:
        job = self.job
        return BatchLoader(
            job.data.train,
            job.order,
            Capacity(0, self.objective.path.padded),
            self.world.rank,
            self.world.size,
            job.args.dataloader_num_workers,
            self._note,
            expand,
            self.objective.locate,
            # With the language model frozen, text alone would have no gradient to take.
            stand_ins=dummies if self.engine.sharded or job.args.freeze_llm else {},
            work=work,
            pin=job.on_gpu,
        )

    def _fit(self, loader: BatchLoader, check: PathCheck, compiles: bool) -> Sizing:
        fitting = Fitting(self.job, self.objective, self.engine, self.world, loader)

        def once_sized(batch: MicroBatch) -> None:
            if compiles:
                set_up_compiler()
                can_retry, required = not self.engine.sharded, must_compile(self.job)
                check.compile(lambda: fitting.rehearse(batch), can_retry, required, int(loader.store.tokens.max()))

        return fitting.fit(once_sized)

    def _kernel(self) -> Kernel:
        config = self.objective.base.config.get_text_config(decoder=True)
        heads = getattr(config, "num_attention_heads", None)
        # The variable-length kernels have no dropout, and FlashAttention 3 would take it from sdpa too.
        if not heads or self.job.args.attn_impl == "eager" or getattr(config, "attention_dropout", None):
            return "sdpa"
        if self.job.spread:  # They would need the rows' boundaries on each device.
            return "sdpa"
        kernel = best_kernel(
            self.world.device, self.dtype, getattr(config, "head_dim", None) or config.hidden_size // heads
        )
        return kernel if self.world.all_agree(kernel != "sdpa") else "sdpa"

    def _why_padded(self) -> str | None:
        if self.job.args.padding_free is False:
            return "--padding_free is false"
        return "--attn_impl is eager" if self.job.args.attn_impl == "eager" else None

    def _build_engine(self) -> Engine:
        if self.job.deepspeed:
            return DeepSpeedEngine(self.job.args, self.world, self.dtype, self.job.deepspeed)
        return (FsdpEngine if self.job.args.fsdp else DdpEngine)(self.job.args, self.world, self.dtype)

    def _build_model(self) -> TunedModel:
        args, source, weights = self.job.args, self.job.source, self.job.start.weights
        if weights and args.tuner_type == "full":
            source, weights = source.with_weights_of(weights), None
        set_seed(args.seed)
        options = loading_options(args.settings(LoadSettings), source.config(), self.world.device, self.job.spread)
        model = load_model(source, self.dtype, args.attn_impl, to_train=True, **options)
        grow_vocabulary(model, source, self.engine.writable)
        adapter = prepare_for(model, source, weights, self.engine.writable) if weights else None
        set_seed(args.seed)  # engines draw different amounts while loading, and the adapter must not depend on that
        tuned = tune(model, args.settings(TuningSettings), adapter, bool(args.fsdp))
        places = tuned.model.state_dict(keep_vars=True)
        for name, value in sorted(tuned.to_load.items()):
            with self.engine.writable(places[name]):
                places[name].data.copy_(value)
        return tuned

    def _restore(self) -> None:
        if resume := self.job.resume:
            optimizer, shards = self.engine.optimizer, self.engine.shards()
            if self.job.start.with_optimizer and (resume.folder / OPTIMIZER).is_dir():
                optimizer_state.load_state(optimizer, shards, resume.folder)
            elif self.job.start.with_optimizer:
                load_foreign_state(self.model, optimizer, shards, resume.folder / FOREIGN_OPTIMIZER)
            self.loop.step, self.loop.skipped_in_a_row = resume.state.global_step, resume.state.skipped_in_a_row
            if resume.state.loss_scale:
                self.engine.loss_scale = LossScale(**resume.state.loss_scale)
