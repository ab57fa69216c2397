"""What a file of `--external_plugins` imports to add a `--loss_type`. Importing this loads no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["BaseLoss", "TrainedTokens", "loss_map"]


@dataclass(frozen=True)
class TrainedTokens:
    """Some of a step's trained tokens. They may come from any rows, and there may be any number of them."""

    targets: Tensor
    """Their ids, with shape (tokens,)."""
    logprobs: Tensor
    """The model's log-probability of each, in float32, with shape (tokens,)."""
    _logits: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        """The logits that predict each, in float32, with shape (tokens, vocabulary)."""
        if self._logits is None:
            raise AttributeError("a loss that reads `logits` must set `needs_logits = True`")
        return self._logits


class BaseLoss:
    """The trainer weighs and adds the tokens' losses, and divides by the number of trained tokens in the whole step."""

    needs_logits = False

    def __call__(self, tokens: TrainedTokens) -> Tensor:
        """Returns each token's loss, or their sum. It takes no mean and issues no collective."""
        return -tokens.logprobs


loss_map: dict[str, Any] = {"cross_entropy": BaseLoss}
"""A class like `BaseLoss`, an instance of one, or a function like its `__call__`."""
