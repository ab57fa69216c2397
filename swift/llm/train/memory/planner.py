"""Fits a job to its device before step 1, so that it cannot run out of memory hours in. All ranks decide together."""

import gc
import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

import numpy as np
import torch

from swift.config.errors import UsageError, first_line
from swift.llm.data.batching.loader import BatchLoader, MicroBatch, opening
from swift.llm.data.rows import Sequence
from swift.llm.model.gradient_checkpointing import enable_gradient_checkpointing
from swift.llm.model.objective import Objective
from swift.llm.parallel.context import World
from swift.llm.parallel.engines.base import Engine
from swift.llm.parallel.optimizer import state_bytes
from swift.llm.train.memory import probe
from swift.llm.train.memory.sizing import Footprint, Sizing, Wishes, choose_sizing
from swift.llm.train.planning.deepspeed_config import stage_of
from swift.llm.train.planning.plan import Job

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 29  # A prime, so that no weight is taken for an activation.
_USABLE = 0.85  # The rest is for the allocator's holes, and for gathered layers.
_AFTER_FAILURE = 0.75
_ENOUGH_AND_PLENTY = {"cpu": (256, 1024), "cuda": (4096, 16384)}


@dataclass
class Fitting:
    job: Job
    objective: Objective
    engine: Engine
    world: World
    loader: BatchLoader

    def rehearse(self, batch: MicroBatch) -> None:
        """A training pass that adds nothing to the gradients."""
        self.objective.train()
        self.engine.accumulate(batch, 0.0, last=False)

    def _probe(self, tokens: int) -> MicroBatch:
        text = opening(self.loader.store[0].sequences[0], tokens)
        return self.loader.assemble([Sequence(np.resize(text.ids, tokens), np.arange(tokens) > 0)])

    def fit(self, once_sized: Callable[[MicroBatch], None]) -> Sizing:
        """`once_sized` may still change the model before it is tried, and gets a typical batch."""
        free = self.world.least(probe.free_bytes(self.world.device) - self._state_bytes(with_gradients=True))
        footprint, wishes = self._measure(), self._wishes()
        if footprint is None:
            footprint = Footprint(len(self.objective.layers), 0, 0, 0, 0)
            wishes = replace(wishes, plenty=wishes.longest, recompute=wishes.recompute is not False)
        room = _USABLE * free
        sizing = self._apply(choose_sizing(footprint, room, wishes))
        # Where the host runs out, the process is killed without a word. So there the estimate may refuse a row.
        if not self.job.on_gpu and footprint.tokens_in(free, wishes.longest, sizing.recomputed) < wishes.longest:
            raise self._refusal(sizing, footprint, free)
        # A compiler tunes its kernels for the first size that it sees. This one is likely, and well within the room.
        once_sized(self._probe(max(3, min(wishes.longest, sizing.tokens) // 2 | 1)))
        # On CPUs the trial takes as long as a step, which is wasted where there is twice the room.
        is_roomy = footprint.tokens_in(room / 2, wishes.longest, sizing.recomputed) >= max(
            wishes.longest, sizing.tokens
        )
        while (self.job.on_gpu or not is_roomy) and not self._worst_batch_fits(sizing):
            # A sharded engine that was stopped in mid-pass cannot be used again.
            if self.engine.sharded or sizing == choose_sizing(footprint, 0, wishes):
                raise self._refusal(sizing, footprint, free)
            failed = sizing
            while sizing == failed:
                room *= _AFTER_FAILURE
                sizing = self._apply(choose_sizing(footprint, room, wishes))
        if self.job.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        return sizing

    def _measure(self) -> Footprint | None:
        """Returns None on all ranks if any of them could not count what a pass keeps."""
        cause = None
        try:
            own = probe.measure(self.objective, self._probe(_PROBE_TOKENS), self.rehearse, self.world.device)
        except Exception as error:
            # A sharded engine that was stopped in mid-pass cannot be used again.
            if self.engine.sharded and not isinstance(error, probe.ProbeError):
                raise
            cause = first_line(error).rstrip(".")  # If the model is at fault, the next pass raises that again.
        if cause := self.world.first_failure(cause):
            logger.warning("Memory could not be measured, so the smallest micro-batches are used: %s.", cause)
            return None
        # Ranks that differ in their footprints would run different numbers of passes.
        return Footprint(own.layers, *self.world.greatest(list(astuple(own)[1:])))

    def _apply(self, sizing: Sizing) -> Sizing:
        enable_gradient_checkpointing(
            self.objective.base, self.objective.layers, sizing.recomputed, self.job.args.vit_gradient_checkpointing
        )
        return sizing

    def _wishes(self) -> Wishes:
        args, stores = self.job.args, filter(None, [self.job.data.train, self.job.data.validation])
        enough, plenty = _ENOUGH_AND_PLENTY[self.world.device.type]
        longest = max(int(store.tokens.max()) for store in stores)
        enough = min(enough, longest * self.job.order.rows_per_step)
        plenty *= 2 if self.engine.sharded and self.job.on_gpu else 1  # There every pass costs its collectives.
        plenty = plenty // 2 if args.gradient_checkpointing else plenty  # The user asks to save memory.
        return Wishes(longest, enough, plenty, args.max_tokens_per_micro_batch, args.gradient_checkpointing)

    def _state_bytes(self, with_gradients: bool) -> int:
        """What the first step will add on this device."""
        elements = sum(shard.length for shard in self.engine.shards() if shard.owner.device == self.world.device)
        return elements * state_bytes(self.job.args) + with_gradients * (4 * elements + self._whole_gradient_bytes())

    def _whole_gradient_bytes(self) -> int:
        """ZeRO-1 keeps every gradient whole on the device until the step ends, even with the optimizer offloaded."""
        if stage_of(self.job.deepspeed or {}) != 1:
            return 0
        return sum(weight.nbytes for weight in self.objective.parameters() if weight.requires_grad)

    def _worst_batch_fits(self, sizing: Sizing) -> bool:
        batch = replace(self.loader, capacity=replace(self.loader.capacity, tokens=sizing.tokens)).worst()
        fits = True
        try:
            self._rehearse_beside(
                torch.empty(self._state_bytes(False), dtype=torch.uint8, device=self.world.device), batch
            )
        except RuntimeError as error:
            if not probe.is_out_of_memory(error):
                raise
            if self.engine.sharded:  # The other ranks may be inside a collective, and would never vote.
                return False
            fits = False
        gc.collect()
        torch.cuda.empty_cache()
        return self.world.all_agree(fits)

    def _rehearse_beside(self, ballast: torch.Tensor, batch: MicroBatch) -> None:
        """The ballast stands for the optimizer's state, which does not exist yet."""
        self.rehearse(batch)

    def _refusal(self, sizing: Sizing, footprint: Footprint, free: float) -> UsageError:
        args, stores = self.job.args, filter(None, [self.job.data.train, self.job.data.validation])
        store = max(stores, key=lambda store: store.tokens.max())
        row = int(store.tokens.argmax())
        length = int(store.tokens[row])
        tokens = max(length, sizing.tokens)
        need = footprint.per_pass(sizing.recomputed) + tokens * footprint.per_token(length, sizing.recomputed)
        what = f"{store.source(row)} has {length:,} tokens, and"
        what = what if tokens == length else f"A micro-batch of {tokens:,} tokens, with {store.source(row)},"
        remedies = [
            (tokens > length, "lower --max_tokens_per_micro_batch"),
            (sizing.recomputed < footprint.layers, "set --gradient_checkpointing true"),
            (True, "drop long rows with --max_length"),
            (bool(store.kinds), "lower --max_pixels"),
            (args.tuner_type == "full", "use --tuner_type lora"),
            (not self.engine.sharded, "shard the model over more devices with --deepspeed zero3"),
        ]
        return UsageError(
            f"{what} does not fit in memory: it needs about {need / 2**30:.1f} GiB, and {max(0, free) / 2**30:.1f} GiB "
            f"are free beside the model and its optimizer.\nYou can {', or '.join(w for on, w in remedies if on)}."
        )
