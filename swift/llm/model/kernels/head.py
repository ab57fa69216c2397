"""An output head that computes the loss a chunk at a time, so that the whole logits never exist."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from swift.llm.model.kernels.failures import Failures, is_out_of_memory
from swift.llm.model.parameters import full_shape

_LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}


class LossHead(torch.nn.Linear):
    """Stands in for a model's linear head, with the same parameters.

    While `targets` is set it returns the summed loss and the number of right guesses in place of logits. All chunks
    run inside one call, so a sharded head is gathered equally often on ranks that have unequal numbers of targets.
    """

    def __init__(self, head: torch.nn.Linear, failures: Failures | None = None) -> None:
        super().__init__(head.in_features, head.out_features, bias=False, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self.targets: torch.Tensor | None = None
        self.by_probability = False
        self.scorer = score_with_gradient
        self.failures = failures or Failures()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.targets is None:
            return super().forward(hidden)
        scorer = partial(self.scorer, by_probability=self.by_probability)
        hidden, totals = hidden.flatten(0, -2), None
        try:
            totals = _ChunkedLoss.apply(hidden, self.weight, self.bias, self.targets, torch.is_grad_enabled(), scorer)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.failures.record("head", error)
        if totals is None:
            totals = score(super().forward(hidden), self.targets, self.by_probability)
        return torch.as_tensor(totals)[None, None]


def working_bytes(head: LossHead, device: torch.device) -> int:
    """A chunk's logits in their three forms, and the gradient of a head that is trained."""
    gradient = math.prod(full_shape(head.weight)) * head.weight.requires_grad
    return 10 * min(_LOGITS_PER_CHUNK[device.type], 4096 * head.out_features) + 8 * gradient


def score(logits: torch.Tensor, targets: torch.Tensor, by_probability: bool = False) -> torch.Tensor:
    """The summed loss and the number of right guesses. `by_probability` weighs each token as DFT does."""
    losses = F.cross_entropy(logits.float(), targets, reduction="none")
    loss = (losses * losses.detach().neg().exp() if by_probability else losses).sum()
    return torch.stack([loss, (logits.argmax(-1) == targets).sum().float()])


class _ChunkedLoss(torch.autograd.Function):
    """`score` of a linear layer. Each chunk's gradient is taken at once, so that its logits can be dropped."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        training: bool,
        scorer: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        gradients = [
            torch.zeros(tensor.shape, device=tensor.device) if tensor is not None and needed and training else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        of_hidden, of_weight, of_bias = gradients
        totals = torch.zeros(2, device=hidden.device)
        size = max(1, _LOGITS_PER_CHUNK[device] // len(weight))
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            chunk_totals, of_logits = scorer(F.linear(hidden[chunk], weight, bias), targets[chunk])
            totals += chunk_totals
            if of_hidden is not None:
                of_hidden[chunk] = of_logits @ weight
            if of_weight is not None:
                of_weight += of_logits.T @ hidden[chunk]
            if of_bias is not None:
                of_bias += of_logits.sum(0)
        ctx.save_for_backward(*gradients)
        return totals

    @staticmethod
    def backward(ctx: Any, of_totals: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (
            *(None if gradient is None else gradient * of_totals[0] for gradient in ctx.saved_tensors),
            None,
            None,
            None,
        )


def score_with_gradient(
    logits: torch.Tensor, targets: torch.Tensor, by_probability: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    right = (logits.argmax(-1) == targets).sum()
    log_probabilities = torch.log_softmax(logits, -1, dtype=torch.float32)
    of_targets = log_probabilities.gather(1, targets[:, None])
    if torch.compiler.is_compiling():  # Written so, it is one kernel, and no float32 copy exists.
        gradient = (
            log_probabilities.exp() - (torch.arange(logits.shape[1], device=logits.device) == targets[:, None]).float()
        )
    else:
        gradient = log_probabilities.exp_().scatter_(1, targets[:, None], of_targets.expm1())
    if by_probability:
        gradient, of_targets = gradient.mul_(of_targets.exp()), of_targets * of_targets.exp()
    return torch.stack([-of_targets.sum(), right.float()]), gradient.to(logits.dtype)
