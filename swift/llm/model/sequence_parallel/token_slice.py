"""Cuts a rank's slice out of a padding-free micro-batch, and joins what the ranks compute from theirs.

After a join all ranks hold the same values and take the same loss. A join's backward pass adds up their gradients, so
each slice gets N times its own, and the engines' mean over the ranks divides by N again.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.kernels.all_to_all import HeadExchange

_TOKEN_AXES = {
    **dict.fromkeys(("input_ids", "inputs_embeds", "token_type_ids", "per_layer_inputs", "visual_pos_masks"), 1),
    "position_ids": -1,
}


class TokenSlice:
    """A target belongs to the rank that has its position in `read_at`."""

    def __init__(self, batch: MicroBatch, read_at: Tensor, group: dist.ProcessGroup) -> None:
        assert batch.position_ids is not None
        tokens = batch.input_ids.shape[1]
        self.exchange = HeadExchange(group, tokens)
        start = min(tokens, group.rank() * self.exchange.per_rank)
        stop = min(tokens, start + self.exchange.per_rank)
        self._own_tokens = torch.arange(start, stop, device=read_at.device)
        # Copies of the token with the highest position fill the slice, since rotary frequencies may depend on that.
        highest = batch.position_ids.flatten(0, -2).amax(0).argmax()
        self._places = torch.cat([self._own_tokens, highest.expand(self.exchange.width - (stop - start))])
        self._own_targets = own = ((read_at >= start) & (read_at < stop)).nonzero()[:, 0]
        self._targets = len(read_at)
        self.batch = replace(
            batch,
            predictors=batch.predictors[own] - start,
            targets=batch.targets[own],
            target_positions=batch.target_positions[own] - start,
            target_weights=None if batch.target_weights is None else batch.target_weights[own],
        )
        """The micro-batch with only this rank's targets, of which there may be none, at their places in the slice."""

    def cut(self, tensor: Tensor, axis: int = 1) -> Tensor:
        return tensor.index_select(axis, self._places.to(tensor.device))

    def cut_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Takes the keyword arguments of a language model."""
        own = {name: self.cut(inputs[name], axis) for name, axis in _TOKEN_AXES.items() if inputs.get(name) is not None}
        if (by_layer := inputs.get("deepstack_visual_embeds")) is not None:  # Each has a line for each image token.
            lines = self.cut(inputs["visual_pos_masks"].cumsum(1) - 1)[own["visual_pos_masks"]]
            return inputs | own | {"deepstack_visual_embeds": [embeds[lines] for embeds in by_layer]}
        return inputs | own

    def sum(self, tensor: Tensor) -> Tensor:
        return torch.as_tensor(_SumOverRanks.apply(tensor, self.exchange.group))

    def join_targets(self, values: Tensor, axis: int) -> Tensor:
        return self._joined(values, axis, self._own_targets, self._targets)

    def join_tokens(self, values: Tensor) -> Tensor:
        """The tokens lie along the last axis but one."""
        return self._joined(values.narrow(-2, 0, len(self._own_tokens)), -2, self._own_tokens, self.exchange.tokens)

    def join_states(self, _: torch.nn.Module, inputs: Any, output: Any) -> None:
        """A forward hook, for a readout that pools all of a sequence's tokens."""
        output["last_hidden_state"] = self.join_tokens(output["last_hidden_state"])

    def join_router_logits(self, _: torch.nn.Module, inputs: Any, output: Any) -> None:
        """A forward hook. The load-balancing loss is a product of means over all tokens, and so no sum over slices."""
        if by_layer := output.get("router_logits"):
            output["router_logits"] = tuple(map(self.join_tokens, by_layer))

    def _joined(self, values: Tensor, axis: int, places: Tensor, total: int) -> Tensor:
        shape = list(values.shape)
        shape[axis] = total
        return self.sum(values.new_zeros(shape).index_copy_(axis, places, values))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
