"""Fits a job to its device before step 1, so that it cannot run out of memory hours in. All ranks decide together."""

import gc
import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch

from swift.config.errors import UsageError, first_line
from swift.llm.data.batching.loader import BatchLoader
from swift.llm.data.batching.micro_batch import MicroBatch, first_tokens
from swift.llm.data.batching.prefix_tree import SHORTEST_PREFIX
from swift.llm.data.rows import Sequence
from swift.llm.data.store.row_store import RowStore
from swift.llm.model.gradient_checkpointing import enable_gradient_checkpointing, offload_checkpoints
from swift.llm.model.kernels.all_to_all import heads_of_a_rank
from swift.llm.model.kernels.failures import is_out_of_memory
from swift.llm.model.objective import Objective
from swift.llm.model.sequence_parallel.support import why_not_split
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.device_memory import free_bytes
from swift.llm.parallel.engines.base import Engine
from swift.llm.tasks.pooling.base import WholeStepTask
from swift.llm.train.job import Job
from swift.llm.train.memory import probe
from swift.llm.train.memory.sizing import Footprint, Sizing, SizingLimits, choose_sizing, split_that_fits

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 29  # This is a prime, so that no weight is taken for an activation.
_USABLE = 0.85  # The rest is for fragmentation, and for gathered layers.
_AFTER_FAILURE = 0.75
_OF_THE_HOST = 0.5  # The rest is for an offloaded optimizer, and for checkpoints that are being written.
_EFFICIENT_AND_MOST_TOKENS = {"cpu": (256, 1024), "cuda": (4096, 16384)}


@dataclass
class MemoryPlanner:
    job: Job
    objective: Objective
    engine: Engine
    parallel: ParallelContext
    loader: BatchLoader
    """`fit` tells its capacity what a gathered key costs, if prefixes are shared."""

    def trial_pass(self, batch: MicroBatch) -> None:
        """Runs a forward and backward pass that adds nothing to the gradients."""
        self.objective.train()
        self.engine.accumulate(batch, 0.0, last=False)

    def _probe(self, tokens: int, rows: int = 1) -> MicroBatch:
        text = first_tokens(self.loader.store[0].sequences[0], tokens)
        return self.loader.assemble([Sequence(np.resize(text.ids, tokens), np.arange(tokens) > 0)] * rows)

    def _typical(self, tokens: int) -> list[MicroBatch]:
        batches = [self._probe(tokens)]
        if self.objective.path.shares_prefixes:
            text, stem = first_tokens(self.loader.store[0].sequences[0], tokens).ids, max(SHORTEST_PREFIX, tokens // 2)
            ids = np.resize(text, stem + 3), np.concatenate([np.resize(text, stem), np.resize(text[::-1], 8)])
            sequences = [Sequence(own, np.arange(len(own)) >= stem) for own in ids]
            batches.append(self.loader.assemble(sequences, shares=True))
        return batches

    def fit(self, once_sized: Callable[[list[MicroBatch]], None]) -> Sizing:
        """`once_sized` may still compile the model before it is tried, and gets a typical batch of each layout."""
        free = self.parallel.minimum(free_bytes(self.parallel.device) - self._state_bytes(with_gradients=True))
        measured = self._measure()
        footprint = measured or Footprint(len(self.objective.layers), 0, 0, 0, 0)
        if self.objective.path.shares_prefixes:
            per_layer, once = probe.key_bytes(self.objective, self.parallel.device)
            key_cost = footprint.key_cost(per_layer * self._share_of_keys(), once)
            self.loader = replace(self.loader, capacity=replace(self.loader.capacity, key_cost=key_cost))
        limits = self._limits()
        if measured is None:
            limits = replace(limits, most=limits.longest, given_checkpointing=limits.given_checkpointing is not False)
        room, longest, on_gpu = _USABLE * free, limits.longest, self.job.placement.on_gpu
        sizing = self._apply(choose_sizing(footprint, room, limits))
        # A process that runs out of host memory is killed with no error, so on CPUs the estimate may refuse a row.
        if not on_gpu and footprint.under(sizing).tokens_in(free, longest, sizing.checkpointed) < longest:
            raise self._refusal(sizing, footprint, free, limits)
        # A compiler tunes its kernels for the first size that it sees. This one is typical, and fits easily.
        if sizing.can_compile:
            once_sized(self._typical(max(3, min(longest, sizing.tokens) // 2 | 1)))
        # On CPUs the trial takes as long as a step, which is wasted where twice the needed memory is free.
        fits_twice = footprint.need(sizing, longest) <= room / 2
        while (on_gpu or not fits_twice) and not self._worst_batch_fits(sizing):
            if self._passes_communicate or sizing == choose_sizing(footprint, 0, limits):
                raise self._refusal(sizing, footprint, free, limits)
            failed = sizing
            while sizing == failed:
                room *= _AFTER_FAILURE
                sizing = self._apply(choose_sizing(footprint, room, limits))
        if self.job.speed.torch_compile and not sizing.can_compile:
            logger.warning("--torch_compile has no effect: the longest row needs tiled MLPs or offloaded activations.")
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._fitted = footprint, free, room, sizing, longest
        return sizing

    def admit(self, store: RowStore) -> UsageError | None:
        """Makes room for a stream's later rows by checkpointing more layers, which changes no result.

        It runs no pass. Tiles stay as they are, since a restart must sum the gradients in the same order.
        """
        footprint, free, room, sizing, longest = self._fitted
        self.job = replace(self.job, data=replace(self.job.data, train=store, validation=None))
        if (limits := replace(self._limits(), given_tokens=sizing.tokens)).longest <= longest:
            return None
        if (needed := choose_sizing(footprint, room, limits)).checkpointed > sizing.checkpointed:
            sizing = self._apply(replace(sizing, checkpointed=needed.checkpointed))
        # No trial pass has covered a row that is longer than a micro-batch, so on a GPU the margin must stay free.
        usable = room if self.job.placement.on_gpu and limits.longest > sizing.tokens else free
        if footprint.under(sizing).tokens_in(usable, limits.longest, sizing.checkpointed) < limits.longest:
            return self._refusal(sizing, footprint, free, limits)
        self._fitted = footprint, free, room, sizing, limits.longest
        return None

    def _measure(self) -> Footprint | None:
        """Returns None on all ranks if any of them could not count what a pass keeps."""
        cause, ranks = None, self.job.placement.ranks_per_row
        try:
            # A rank's slice of a split batch ends in a spare token, which makes it as long as a batch that is whole.
            batch = self._probe(_PROBE_TOKENS - (ranks > 1), ranks)
            own = probe.measure(self.objective, batch, self.trial_pass, self.parallel.device)
        except Exception as error:
            if self._passes_communicate and not isinstance(error, probe.ProbeError):
                raise
            cause = first_line(error).rstrip(".")  # If the model is at fault, the next pass raises that again.
        if cause := self.parallel.first_failure(cause):
            logger.warning("Memory could not be measured, so the smallest micro-batches are used: %s.", cause)
            return None
        # Ranks that differ in their footprints would run different numbers of micro-batches.
        return Footprint(own.layers, *self.parallel.maximum(list(astuple(own)[1:])))

    def _apply(self, sizing: Sizing) -> Sizing:
        in_vit = self.job.memory.vit_gradient_checkpointing
        enable_gradient_checkpointing(self.objective.base, self.objective.layers, sizing.checkpointed, in_vit)
        if sizing.offloads:
            offload_checkpoints(self.objective.layers)
        path = self.objective.path
        self.objective.take(replace(path, mlp_tiles=sizing.mlp_tiles, compiled=path.compiled and sizing.can_compile))
        return sizing

    @property
    def _passes_communicate(self) -> bool:
        """Ranks whose passes hold collectives cannot go on after one of them has stopped in the middle of a pass."""
        return self.engine.sharded or self.job.placement.ranks_per_row > 1

    @property
    def _text_config(self) -> Any:
        return self.objective.base.config.get_text_config(decoder=True)

    def _share_of_keys(self) -> float:
        """The part of a token's key heads that this rank attends with."""
        heads = self._text_config.num_attention_heads
        key_heads: int = getattr(self._text_config, "num_key_value_heads", None) or heads
        return heads_of_a_rank(heads, key_heads, self.job.placement.ranks_per_row)[1] / key_heads

    def _largest_row(self) -> tuple[RowStore, int, int]:
        """Its store, its place there, and the memory that it needs, as a number of tokens."""
        stores = filter(None, [self.job.data.train, self.job.data.validation])
        rows = [(store, *replace(self.loader, store=store).largest_row()) for store in stores]
        return max(rows, key=lambda row: row[2])

    def _limits(self) -> SizingLimits:
        settings, (_, _, longest) = self.job.memory, self._largest_row()
        ranks, host = self.job.placement.ranks_per_row, torch.device("cpu")
        efficient, most = (tokens * ranks for tokens in _EFFICIENT_AND_MOST_TOKENS[self.parallel.device.type])
        if self.engine.sharded and self.job.placement.on_gpu:  # There every micro-batch costs its collectives.
            most *= 2
        if isinstance(self.job.task, WholeStepTask) and self.job.task.spans_rows:
            most *= 4  # Every micro-batch but one runs twice.
        if settings.gradient_checkpointing:  # The user asks to save memory.
            most //= 2
        efficient = min(efficient, longest * self.job.order.rows_per_step)
        host_room = _OF_THE_HOST * self.parallel.minimum(free_bytes(host)) if self.job.placement.on_gpu else 0.0
        return SizingLimits(
            longest, efficient, most, settings.max_tokens_per_micro_batch, settings.gradient_checkpointing, host_room
        )

    def _state_bytes(self, with_gradients: bool) -> int:
        """Returns the memory that the first step will add on this device."""
        elements = sum(shard.length for shard in self.engine.shards() if shard.owner.device == self.parallel.device)
        gradients = 4 * elements + self._whole_gradient_bytes() if with_gradients else 0
        return elements * self.job.optimizer.state_bytes + gradients

    def _whole_gradient_bytes(self) -> int:
        """ZeRO-1 keeps every gradient whole on the device until the step ends, even with the optimizer offloaded."""
        if self.job.engine.zero_stage != 1:
            return 0
        return sum(weight.nbytes for weight in self.objective.parameters() if weight.requires_grad)

    def _worst_batch_fits(self, sizing: Sizing) -> bool:
        batches = replace(self.loader, capacity=replace(self.loader.capacity, tokens=sizing.tokens)).worst()
        fits = True
        try:
            self._trial_pass_with_state(batches)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if self._passes_communicate:  # The other ranks may be inside a collective, and would never vote.
                return False
            fits = False
        gc.collect()
        torch.cuda.empty_cache()
        return self.parallel.all_agree(fits)

    def _trial_pass_with_state(self, batches: list[MicroBatch]) -> None:
        """A placeholder takes the memory of the optimizer's state, which does not exist yet."""
        _placeholder = torch.empty(self._state_bytes(False), dtype=torch.uint8, device=self.parallel.device)
        for batch in batches:
            self.trial_pass(batch)

    def _finer_split(self, footprint: Footprint, room: float, limits: SizingLimits) -> int | None:
        """Sizes that divide the job's ranks come first. Ranks beyond the number of heads would not shrink attention."""
        place = self.job.placement
        if self.objective.path.padded or why_not_split(self.objective.base, bool(self.job.data.dummies)):
            return None
        sizes = range(place.ranks_per_row + 1, getattr(self._text_config, "num_attention_heads", 0) + 1)
        in_order = sorted(sizes, key=lambda size: place.ranks % size > 0)
        return split_that_fits(footprint, room, replace(limits, given_tokens=None), place.ranks_per_row, in_order)

    def _refusal(self, sizing: Sizing, footprint: Footprint, free: float, limits: SizingLimits) -> UsageError:
        store, row, length = self._largest_row()
        tokens, checkpointed = max(length, sizing.tokens), sizing.checkpointed
        need = footprint.need(sizing, length)
        # A trial may have failed although the estimate fits, and then only a clearly smaller need will do.
        size = self._finer_split(footprint, min(_USABLE * free, _AFTER_FAILURE * need), limits)
        more = f" on a multiple of {size} devices" if size and self.job.placement.ranks % size else ""
        what = f"{store.source(row)} has {store.tokens[row]:,} tokens, and"
        what = what if tokens == length else f"A micro-batch of {tokens:,} tokens, with {store.source(row)},"
        remedies = [
            (tokens > length, "lower --max_tokens_per_micro_batch"),
            (checkpointed < footprint.layers, "set --gradient_checkpointing true"),
            (bool(size) and tokens == length, f"split each row with --sequence_parallel_size {size}{more}"),
            (True, "drop long rows with --max_length"),
            (bool(store.kinds), "lower --max_pixels"),
            (self.job.tuning.tuner_type == "full", "use --tuner_type lora"),
            (not self.engine.sharded, "shard the model over more devices with --deepspeed zero3"),
        ]
        return UsageError(
            f"{what} does not fit in memory: it needs about {need / 2**30:.1f} GiB, and {max(0, free) / 2**30:.1f} GiB "
            f"are free beside the model and its optimizer.\nYou can {', or '.join(w for on, w in remedies if on)}."
        )
