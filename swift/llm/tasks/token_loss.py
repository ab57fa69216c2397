"""Calls the loss that `--loss_type` names, and refuses one that would depend on how a step is divided."""

from __future__ import annotations

from dataclasses import dataclass
from inspect import isclass
from typing import TYPE_CHECKING, Any, Self

from swift.config.errors import UsageError
from swift.loss import TrainedTokens, loss_map
from swift.system.plugin_lines import accepts, defined_at, failure
from swift.system.plugins import registered_as

if TYPE_CHECKING:
    from torch import Tensor

_PER_TOKEN = "Return one loss for each token, with shape (tokens,)."
_SAMPLE_TOKENS, _FIRST_PART = 8, 3


@dataclass(frozen=True)
class TokenLoss:
    name: str
    function: Any

    @classmethod
    def named(cls, name: str) -> Self:
        entry = registered_as(loss_map, name, "--loss_type")
        if not isclass(entry) or accepts(entry):
            try:
                entry = entry() if isclass(entry) else entry
            except Exception as error:
                raise UsageError(f"--loss_type {name} raised {failure(error)}.") from None
            if accepts(entry, None):
                return cls(name, entry)
        place = defined_at(entry.__init__ if isclass(entry) else entry)
        raise UsageError(
            f"--loss_type {name} ({place}) takes other arguments than a loss gets here. ms-swift's "
            "(args, trainer) and (outputs, labels, num_items_in_batch) leave the mean to each rank. Here a loss is "
            "built without arguments, and __call__(self, tokens) returns each token's loss: see docs/plugins.md."
        )

    @property
    def needs_logits(self) -> bool:
        return bool(getattr(self.function, "needs_logits", False))

    def total(self, targets: Tensor, logprobs: Tensor, logits: Tensor | None, weights: Tensor | None) -> Tensor:
        if not len(targets):  # A rank's slice of a split row may lie wholly in the prompt.
            return logprobs.sum()
        losses = self._losses(targets, logprobs, logits)
        if weights is not None and not losses.ndim:
            raise self._refusal(f"returns a sum, to which the rows' token weights cannot be applied. {_PER_TOKEN}")
        return (losses if weights is None else losses * weights).sum()

    def check(self, logits: Tensor) -> None:
        """Tries the loss on some of the model's logits, whole and in two parts, which must add up."""
        import torch

        logits = logits[torch.arange(_SAMPLE_TOKENS, device=logits.device) % len(logits)].float().requires_grad_()
        targets = logits.argmax(-1)
        targets[::2] = logits.argmin(-1)[::2]  # A loss may be 0 for tokens that are easy, or for those that are hard.

        def of(part: slice) -> Tensor:
            logprobs = logits[part].log_softmax(-1).gather(1, targets[part, None])[:, 0]
            return self._losses(targets[part], logprobs, logits[part])

        with torch.enable_grad():
            whole, again = of(slice(None)), of(slice(None))
            in_parts = of(slice(_FIRST_PART)).sum() + of(slice(_FIRST_PART, None)).sum()
            try:
                (gradient,) = torch.autograd.grad(whole.sum(), logits, allow_unused=True)
            except RuntimeError as error:
                raise self._refusal(f"has no gradient: {failure(error)}.") from None
        if gradient is None:
            raise self._refusal("returns a value that does not depend on the model.")
        is_random = whole.ndim and not torch.allclose(whole, again)
        if not is_random and (whole.sum() - in_parts).abs() > 1e-3 * whole.abs().sum():
            raise self._refusal(
                f"takes a mean, or otherwise depends on which tokens it gets together: {_SAMPLE_TOKENS} tokens gave "
                f"{whole.sum():.4g} at once, and {in_parts:.4g} in two parts. {_PER_TOKEN} "
                "The trainer divides by the whole step's count."
            )

    def _losses(self, targets: Tensor, logprobs: Tensor, logits: Tensor | None) -> Tensor:
        import torch

        try:
            with torch.autocast(targets.device.type, enabled=False):
                losses = self.function(TrainedTokens(targets, logprobs, logits if self.needs_logits else None))
        except torch.OutOfMemoryError:  # The memory planner answers this with smaller micro-batches.
            raise
        except Exception as error:
            raise UsageError(f"--loss_type {self.name} raised {failure(error)}.") from None
        if not isinstance(losses, torch.Tensor):
            raise self._refusal(f"returns {type(losses).__name__}, and not a tensor. {_PER_TOKEN}")
        if losses.shape not in ((), targets.shape):
            raise self._refusal(f"returns the shape {tuple(losses.shape)} for {len(targets)} tokens. {_PER_TOKEN}")
        if logprobs.requires_grad and not losses.requires_grad:
            raise self._refusal("returns a tensor without a gradient. Compute it from `logprobs` or `logits`.")
        return losses

    def _refusal(self, fault: str) -> UsageError:
        return UsageError(f"--loss_type {self.name} ({defined_at(self.function)}) {fault}")
