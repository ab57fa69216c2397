"""Decodes with a model that is being trained, whose engine may have sharded its weights over the ranks.

Each forward pass then gathers weights, so all ranks must run as many passes, through the same towers. They vote
before each pass. A rank that has finished, or whose next pass is of another kind, runs a filler.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from swift.llm.data.batching.loader import BatchLoader
from swift.llm.data.batching.micro_batch import first_tokens
from swift.llm.data.batching.step_plan import Capacity
from swift.llm.infer.engines.local.decode_batch import ModelRunner
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.base import Engine

_FINISHED = -1


class Stopped(Exception):
    """Some rank has been asked to stop. Ranks that share weights raise this at the same pass."""


class LockstepRunner(ModelRunner):
    """`wants_stop` is asked before each pass."""

    def __init__(
        self,
        model: Any,
        engine: Engine,
        parallel: ParallelContext,
        loader: BatchLoader,
        shares_weights: bool,
        wants_stop: Callable[[], bool],
    ) -> None:
        super().__init__(model)
        self.device = parallel.device if engine.sharded else self.device
        self._engine, self._parallel, self._wants_stop = engine, parallel, wants_stop
        self._loader, self._shares_weights = replace(loader, capacity=Capacity(0, padded=True)), shares_weights
        self._inputs_of = {kind: _pixels(getattr(one, "per_media", {})) for kind, one in loader.dummy_media.items()}
        self._pixel_inputs = sorted(set[str]().union(*self._inputs_of.values()))

    def without_gradients(self) -> AbstractContextManager[Any]:
        """Engines keep the buffers into which they gather, and training could not use ones made in inference mode."""
        return torch.no_grad()

    def __call__(self, **inputs: Any) -> Any:
        self._wait_for(self._kind_of(_pixels(inputs)))
        return self._engine.run(partial(super().__call__, **inputs))

    @torch.no_grad()
    def finish(self) -> None:
        self._wait_for(_FINISHED)

    def _kind_of(self, pixel_inputs: set[str]) -> int:
        """Each bit stands for an input that makes a tower run."""
        return sum(1 << bit for bit, name in enumerate(self._pixel_inputs) if name in pixel_inputs)

    def _wait_for(self, own: int) -> None:
        while True:
            votes: list[float] = [own, self._wants_stop()]
            kind, stops = map(int, self._parallel.maximum(votes) if self._shares_weights else votes)
            if stops:
                raise Stopped
            if kind == own:
                return
            left_out = {media for media, names in self._inputs_of.items() if self._kind_of(names) & ~kind}
            self._engine.forward(self._loader.assemble([first_tokens(self._loader.store[0].sequences[0], 4)], left_out))


def _pixels(inputs: Any) -> set[str]:
    return {name for name in inputs if name.startswith("pixel_values")}
