"""An output head that computes the loss or log-probabilities in chunks, so that the whole logits never exist."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swift.config.errors import SwiftError
from swift.llm.model.kernels.failures import Failures, is_out_of_memory
from swift.llm.model.parameters import full_shape
from swift.llm.tasks.base import Statistic
from swift.llm.tasks.token_loss import TokenLoss

_LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}
_CPU_BLOCK = 512
_SMALLER_UNDER_AUTOGRAD = 4  # A plug-in's graph keeps several float32 copies of the logits.
Scorer = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class HeadRequest:
    """Asks for the fields of `CrossEntropy` with shape (2,), or of `LogProbabilities` with shape (2, targets)."""

    targets: Tensor
    per_token: bool = False
    dft: bool = False  # This weighs each token's loss by its probability.
    temperature: float = 1.0
    statistic: Statistic = "mean_logit"
    weights: Tensor | None = None  # These multiply the tokens' losses, and have no effect on `LogProbabilities`.
    token_loss: TokenLoss | None = None

    @property
    def needs_logits(self) -> bool:
        return self.token_loss is not None and self.token_loss.needs_logits

    def of_chunk(self, chunk: slice) -> "HeadRequest":
        return replace(self, targets=self.targets[chunk], weights=None if self.weights is None else self.weights[chunk])

    def total(self, logprobs: Tensor, logits: Tensor | None) -> Tensor:
        if self.token_loss:
            return self.token_loss.total(self.targets, logprobs, logits, self.weights)
        losses = -logprobs * logprobs.detach().exp() if self.dft else -logprobs
        return (losses if self.weights is None else losses * self.weights).sum()

    def from_logits(self, logits: Tensor) -> Tensor:
        logits = logits if self.temperature == 1 else logits.float() / self.temperature
        logprobs = -F.cross_entropy(in_float32 := logits.float(), self.targets, reduction="none")
        if self.per_token:
            return torch.stack([logprobs, self.statistics(logits.detach(), self.targets)])
        correct = (logits.argmax(-1) == self.targets).sum().float()
        return torch.stack([self.total(logprobs, in_float32).float(), correct])

    def statistics(self, logits: Tensor, targets: Tensor) -> Tensor:
        """`logits` have been divided by the temperature."""
        if self.statistic == "entropy":
            return torch.sum(torch.special.entr(torch.softmax(logits, -1, dtype=torch.float32)), -1)
        if self.statistic == "untempered":
            return -F.cross_entropy(logits.float() * self.temperature, targets, reduction="none")
        return logits.mean(-1, dtype=torch.float32)


class _Scoring(NamedTuple):
    request: HeadRequest
    training: bool
    scorer: Scorer


class LossHead(torch.nn.Linear):
    """Replaces a model's linear head, with the same parameters. While `request` is set it returns no logits.

    All chunks run inside one call, so all ranks gather a sharded head equally often, however many targets they have.
    """

    def __init__(self, head: torch.nn.Linear, failures: Failures | None = None) -> None:
        super().__init__(head.in_features, head.out_features, bias=False, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self.request: HeadRequest | None = None
        self.failures = failures or Failures()
        self.compile_with(lambda function: function)

    def compile_with(self, compiled: Callable[[Scorer], Scorer]) -> None:
        self._score, self._score_tokens = compiled(score_with_gradient), compiled(log_softmax_with_gradient)

    def forward(self, hidden: Tensor) -> Tensor:
        if (request := self.request) is None:
            return super().forward(hidden)
        hidden, result = hidden.flatten(0, -2), None
        function = _ChunkedLogProbabilities if request.per_token else _ChunkedLoss
        scorer = self._score_tokens if request.per_token else self._score_chunk
        scoring = _Scoring(request, torch.is_grad_enabled(), scorer)
        # Dividing the head's input divides its logits, and costs far less.
        scaled, bias = (
            one if one is None or request.temperature == 1 else one / request.temperature for one in (hidden, self.bias)
        )
        try:
            result = function.apply(scaled, self.weight, bias, scoring)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, SwiftError):
                raise
            self.failures.record("head", error)
        if result is None:
            result = request.from_logits(super().forward(hidden))
        # The model expects the three axes of logits.
        return torch.as_tensor(result).view(1, 2, -1)

    def _score_chunk(self, logits: Tensor, request: HeadRequest) -> tuple[Tensor, Tensor]:
        """Returns the fields of `CrossEntropy`, and the gradient of the loss with respect to the logits."""
        if request.weights is None and request.token_loss is None:
            return self._score(logits, request.targets, dft=request.dft)
        if request.needs_logits:
            return _with_gradient(request.from_logits, logits)
        correct = (logits.argmax(-1) == request.targets).sum()
        logprobs, gradient = self._score_tokens(logits, request.targets)
        total, slopes = _with_gradient(lambda leaf: request.total(leaf, None)[None], logprobs[:, 0])
        return torch.stack([total[0].float(), correct.float()]), gradient.mul_(-slopes[:, None]).to(logits.dtype)


def _with_gradient(function: Callable[[Tensor], Tensor], at: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the function's values, and the gradient of the first."""
    # The graph ends with this call, so the memory probe's hooks must not count it.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        values = function(leaf := at.detach().requires_grad_())
        return values.detach(), torch.autograd.grad(values[0], leaf)[0]


def working_bytes(head: LossHead, device: torch.device) -> int:
    """The memory for a chunk's logits, log-probabilities and gradient, and for a trained head's own gradient."""
    gradient = math.prod(full_shape(head.weight)) * head.weight.requires_grad
    return 10 * min(_LOGITS_PER_CHUNK[device.type], 4096 * head.out_features) + 8 * gradient


def _chunks(hidden: Tensor, weight: Tensor, smaller_by: int = 1) -> list[slice]:
    size = max(1, _LOGITS_PER_CHUNK[hidden.device.type] // smaller_by // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL takes a whole vocabulary at little more than half its speed, so a CPU multiplies it in blocks."""
    if not hidden.is_cpu or hidden.dtype != torch.float32 or bias is not None:
        return F.linear(hidden, weight, bias)
    logits = hidden.new_empty(len(hidden), len(weight))
    for block, part in zip(weight.split(_CPU_BLOCK), logits.split(_CPU_BLOCK, dim=1), strict=True):
        torch.mm(hidden, block.T, out=part)
    return logits


def _compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class _ChunkedLoss(torch.autograd.Function):
    """A linear layer's summed loss. Each chunk's gradient is taken at once, so its logits can be dropped."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: _Scoring) -> Tensor:
        request, training, scorer = scoring
        dtype = _compute_dtype(weight)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        gradients = [
            torch.zeros(tensor.shape, device=tensor.device) if tensor is not None and needed and training else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        grad_hidden, grad_weight, grad_bias = gradients
        totals = torch.zeros(2, device=hidden.device)
        for chunk in _chunks(hidden, weight, _SMALLER_UNDER_AUTOGRAD if request.needs_logits else 1):
            chunk_totals, grad_logits = scorer(F.linear(hidden[chunk], weight, bias), request.of_chunk(chunk))
            totals += chunk_totals
            if grad_hidden is not None:
                grad_hidden[chunk] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[chunk]
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        ctx.save_for_backward(*gradients)
        return totals

    @staticmethod
    def backward(ctx: Any, grad_totals: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [None if gradient is None else gradient * grad_totals[0] for gradient in ctx.saved_tensors]
        return *scaled, None


class _ChunkedLogProbabilities(torch.autograd.Function):
    """Each target's log-probability under a linear layer, and a statistic of its logits.

    A token's gradient with respect to its hidden state is known at once but for a factor, and is as small as that
    state. So the logits are recomputed in the backward pass only for a head that is trained.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: _Scoring) -> Tensor:
        request, training, scorer = scoring
        targets = request.targets
        cast = weight.to(_compute_dtype(weight))
        hidden, result = hidden.to(cast.dtype), torch.empty(2, len(hidden), device=hidden.device)
        directions = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] else None
        for chunk in _chunks(hidden, cast):
            logits = _logits(hidden[chunk], cast, bias)
            result[1, chunk] = request.statistics(logits, targets[chunk])
            if directions is None:
                target_logprobs = torch.log_softmax(logits, -1, dtype=torch.float32).gather(1, targets[chunk, None])
                result[0, chunk] = target_logprobs[:, 0]
            else:
                target_logprobs, grad_logits = scorer(logits, targets[chunk])
                result[0, chunk], directions[chunk] = target_logprobs[:, 0], grad_logits.to(cast.dtype) @ cast
        ctx.save_for_backward(directions, *([hidden, weight, bias, targets] if any(ctx.needs_input_grad[1:]) else []))
        return result

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        directions, *inputs = ctx.saved_tensors
        factors, grad_weight, grad_bias = -grad_result[0, :, None], None, None
        if inputs:
            hidden, weight, bias, targets = inputs
            weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
            grad_weight = torch.zeros(weight.shape, device=weight.device)
            grad_bias = None if bias is None else torch.zeros(bias.shape, device=bias.device)
            for chunk in _chunks(hidden, weight):
                _, grad_logits = log_softmax_with_gradient(F.linear(hidden[chunk], weight, bias), targets[chunk])
                grad_logits = grad_logits.mul_(factors[chunk]).to(hidden.dtype)
                grad_weight += grad_logits.T @ hidden[chunk]
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(0)
        return None if directions is None else directions * factors, grad_weight, grad_bias, None


def log_softmax_with_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probabilities as a column, and the gradient of their negative, both in float32."""
    log_probabilities = torch.log_softmax(logits, -1, dtype=torch.float32)
    target_logprobs = log_probabilities.gather(1, targets[:, None])
    if torch.compiler.is_compiling():  # In this form it compiles to one kernel, and no float32 copy exists.
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        return target_logprobs, log_probabilities.exp() - is_target.float()
    return target_logprobs, log_probabilities.exp_().scatter_(1, targets[:, None], target_logprobs.expm1())


def score_with_gradient(logits: Tensor, targets: Tensor, dft: bool) -> tuple[Tensor, Tensor]:
    correct = (logits.argmax(-1) == targets).sum()
    target_logprobs, gradient = log_softmax_with_gradient(logits, targets)
    if dft:
        gradient, target_logprobs = gradient.mul_(target_logprobs.exp()), target_logprobs * target_logprobs.exp()
    return torch.stack([-target_logprobs.sum(), correct.float()]), gradient.to(logits.dtype)
