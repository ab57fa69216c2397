"""What the training loop needs from an engine."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.objective import Objective


@dataclass(frozen=True)
class GradScale:
    """float16's loss scale, and the number of steps since it last changed."""

    scale: float
    steady_steps: int


@dataclass(frozen=True)
class Shard:
    """The `length` elements from `offset` in a flattened parameter, which this rank's optimizer updates."""

    name: str
    offset: int
    length: int
    owner: torch.Tensor  # The optimizer steps this float32 tensor of one or more shards. Ours begins at `start`.
    start: int

    def view(self, like_owner: torch.Tensor) -> torch.Tensor:
        return like_owner.detach().view(-1)[self.start : self.start + self.length]


class Engine(Protocol):
    """An engine is built before the model is loaded, since it may shard the weights as they load.

    All ranks call every method, in the same order.
    """

    optimizer: torch.optim.Optimizer
    autocast: torch.dtype | None
    sharded: bool  # Ranks exchange their parts of the state as the model runs, so all must run the same modules.
    loss_scale: GradScale | None

    def writable(self, parameter: torch.Tensor) -> AbstractContextManager[Any]:
        """Makes a parameter whole, to be written, before the model is attached."""

    def attach(self, objective: Objective) -> None:
        """Takes over the loaded model, and builds its optimizer."""

    def forward(self, batch: MicroBatch, **options: Any) -> torch.Tensor:
        """Calls the objective for a micro-batch that needs no gradient."""

    def run(self, call: Callable[[], Any]) -> Any:
        """Does the same for a function that runs the model once, as a decoding step does."""

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        """Adds the gradient of `weight` x the loss, summed over ranks. Returns the objective's output."""

    def step(self, learning_rate: float) -> float:
        """Clips and applies the gradients unless they are not finite. Returns their norm before clipping."""

    def shards(self) -> list[Shard]:
        """The parts of the trainable parameters that this rank updates."""

    def refresh_weights(self) -> None:
        """Makes the model compute with the values that were just written into the owners of `shards`."""

    def named_weights(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Gathers these parameters one at a time. Rank 0 gets a whole copy of each in host memory, and others none."""

    def close(self) -> None:
        """Gives up what the engine holds beyond its own memory."""
