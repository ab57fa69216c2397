"""One rank's side of a job: it assembles the model, the engine and the loop, and moves their state to and from disk."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from swift.llm.data.batches import BatchLoader, unchanged
from swift.llm.data.plan import Capacity, RowOrder
from swift.llm.data.vision import Vision
from swift.llm.model.adapter_files import save_adapter
from swift.llm.model.fast_path import choose_path
from swift.llm.model.load import checkpoint_activations, load_model, save_model
from swift.llm.model.objective import Objective
from swift.llm.model.tuning import Tuned, tune
from swift.llm.train import optimizer_state
from swift.llm.train.engines.base import Engine, LossScale
from swift.llm.train.engines.ddp import DdpEngine
from swift.llm.train.engines.deepspeed import DeepSpeedEngine
from swift.llm.train.engines.fsdp import FsdpEngine
from swift.llm.train.job import Job
from swift.llm.train.loop import Loop
from swift.llm.train.metrics import EvalMetrics, StepMetrics
from swift.llm.train.schedule import learning_rates
from swift.llm.train.world import World


class Trainer:
    """Building one loads the model; `prepare` makes it ready to train. `note` is told which row is being read."""

    def __init__(self, job: Job, note: Callable[[str], None]) -> None:
        self.job, self._note, args = job, note, job.args
        self.world = World.join(job.ranks, job.on_gpu, needs_group=bool(job.deepspeed or args.fsdp))
        self.world.probe()
        self.dtype: torch.dtype = getattr(torch, str(args.torch_dtype))
        self.engine = self._build_engine()
        tuned = self._build_model()
        self.model, self._saved = tuned.model, tuned.saved

    def prepare(self) -> None:
        job, args = self.job, self.job.args
        self._saved_dtypes = {name: parameter.dtype for name, parameter in self.model.named_parameters()}
        self.objective = Objective(self.model, self.engine.autocast, args.router_aux_loss_coef)
        self.engine.attach(self.objective)
        expand = Vision(job.source.processor(), job.media_limits).expand if job.data.blanks else unchanged
        blanks = {kind: expand(blank) for kind, blank in job.data.blanks.items()}
        path = choose_path(
            self.objective,
            job.data.train[0].sequences[0],
            forward=self.engine.forward,
            all_agree=self.world.all_agree,
            dtype=self.dtype,
            eager=args.attn_impl == "eager",
            with_media=blanks.values(),
        )
        self.objective.take(path)
        rates = learning_rates(args, job.schedule.steps)
        self.loop = Loop(self.objective, self.engine, self.world, rates, args.seed, args.torch_empty_cache_steps)
        self._loader = BatchLoader(
            job.data.train,
            job.order,
            Capacity(args.max_tokens_per_micro_batch or 0, path.padded),
            self.world.rank,
            self.world.size,
            args.dataloader_num_workers,
            self._note,
            expand,
            self.objective.locate,
            # With the language model frozen, text alone would have no gradient to take.
            stand_ins=blanks if self.engine.sharded or args.freeze_llm else {},
        )
        self._restore()

    def train(self, until: int, sink: Callable[[StepMetrics], None]) -> None:
        self.loop.train(self._loader, until, sink)

    def evaluate(self) -> EvalMetrics:
        rows = self.job.data.validation
        assert rows is not None
        capacity = replace(self._loader.capacity, rows=self.job.args.per_device_eval_batch_size)
        order = RowOrder(len(rows), rows_per_step=256 * self.world.size)
        return self.loop.evaluate(replace(self._loader, store=rows, order=order, capacity=capacity))

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes this rank's files. Returns the fields of `TrainerState` that only ranks know."""
        args, is_first = self.job.args, self.world.rank == 0
        weights = {}
        for name, parameter in self.model.named_parameters():
            if name in self._saved:
                whole = self.engine.gather(parameter)
                if whole is not None:
                    weights[name] = whole.to(self._saved_dtypes[name])
        if is_first and args.tuner_type != "full":
            save_adapter(self.model, weights, folder, base_model=args.model)
        elif is_first:
            save_model(self.model, weights, folder, self.dtype)
        if not args.save_only_model and (is_first or self.engine.sharded):
            masters = self.dtype != torch.float32
            optimizer_state.save_state(self.engine.optimizer, self.engine.shards(), masters, folder, self.world.rank)
        scale = self.engine.loss_scale
        return {"loss_scale": scale and asdict(scale), "skipped_in_a_row": self.loop.skipped_in_a_row}

    def _build_engine(self) -> Engine:
        if self.job.deepspeed:
            return DeepSpeedEngine(self.job.args, self.world, self.dtype, self.job.deepspeed)
        return (FsdpEngine if self.job.args.fsdp else DdpEngine)(self.job.args, self.world, self.dtype)

    def _build_model(self) -> Tuned:
        args, source, weights = self.job.args, self.job.source, self.job.start.weights
        if weights and args.tuner_type == "full":
            source, weights = replace(source, folder=weights), None
        set_seed(args.seed)
        model = load_model(source, self.dtype, args.attn_impl)
        if args.gradient_checkpointing:
            checkpoint_activations(model)
        set_seed(args.seed)  # engines draw different amounts while loading, and the adapter must not depend on that
        tuned = tune(model, args, adapter=weights)
        places = tuned.model.state_dict(keep_vars=True)
        for name, value in sorted(tuned.to_load.items()):
            with self.engine.writable(places[name]):
                places[name].data.copy_(value)
        return tuned

    def _restore(self) -> None:
        if resume := self.job.resume:
            if self.job.start.with_optimizer:
                optimizer_state.load_state(self.engine.optimizer, self.engine.shards(), resume.folder)
            self.loop.step, self.loop.skipped_in_a_row = resume.state.global_step, resume.state.skipped_in_a_row
            if resume.state.loss_scale:
                self.engine.loss_scale = LossScale(**resume.state.loss_scale)
