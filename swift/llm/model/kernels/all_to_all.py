"""Trades a slice of the tokens with all heads for all tokens with a slice of the heads, and back."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def heads_of_a_rank(query_heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """Its query heads and its key heads. Keys are repeated only until each copy serves the queries of one rank."""
    own = math.ceil(query_heads / ranks)
    return own, own // math.gcd(own, query_heads // key_heads)


@dataclass(frozen=True)
class HeadExchange:
    """Tokens and heads are padded to a multiple of the ranks. That costs no time, since the fullest rank sets it."""

    group: dist.ProcessGroup
    tokens: int
    """The length of the whole line."""

    @property
    def per_rank(self) -> int:
        return math.ceil(self.tokens / self.group.size())

    @property
    def width(self) -> int:
        """The length of a rank's slice, which ends in one spare token."""
        return self.per_rank + 1

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes (1, heads, width, size), and returns (1, this rank's heads, tokens, size)."""
        ranks = self.group.size()
        own_queries, own_keys = heads_of_a_rank(query.shape[1], key.shape[1], ranks)
        key_copies = query.shape[1] // key.shape[1] * own_keys // own_queries
        own_heads, copies = (own_queries, own_keys, own_keys), (1, key_copies, key_copies)
        parts = [
            # Under autocast the rotary embedding may have made two of them float32.
            _by_rank(tensor[0, :, : self.per_rank].to(value.dtype), times, ranks, heads)
            for tensor, times, heads in zip((query, key, value), copies, own_heads, strict=True)
        ]
        widths, sent = [part.shape[-1] for part in parts], torch.cat(parts, dim=-1)
        del parts
        received = _all_to_all(sent, self.group).flatten(0, 1)[: self.tokens]
        q, k, v = (
            part.unflatten(1, (heads, -1)).transpose(0, 1)[None]
            for part, heads in zip(received.split(widths, dim=1), own_heads, strict=True)
        )
        return q, k, v

    def to_tokens(self, output: Tensor, heads: int) -> Tensor:
        """Takes (1, tokens, this rank's heads, size), and returns (1, width, heads, size)."""
        ranks = self.group.size()
        sent = _padded(output[0], ranks * self.per_rank).unflatten(0, (ranks, -1))
        received = _all_to_all(sent, self.group).transpose(0, 1).flatten(1, 2)
        return _padded(received[:, :heads], self.width)[None]


def _by_rank(tensor: Tensor, copies: int, ranks: int, heads: int) -> Tensor:
    """Takes (all heads, tokens, size), and returns (ranks, tokens, heads x size)."""
    repeated = tensor[:, None].expand(-1, copies, -1, -1).flatten(0, 1)
    return torch.unflatten(_padded(repeated, ranks * heads), 0, (ranks, heads)).transpose(1, 2).flatten(2)


def _padded(tensor: Tensor, length: int) -> Tensor:
    return tensor if len(tensor) == length else F.pad(tensor, (0, 0, 0, 0, 0, length - len(tensor)))


def _all_to_all(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return torch.as_tensor(_AllToAll.apply(tensor, group))


class _AllToAll(torch.autograd.Function):
    """Sends the i-th entry of the first axis to rank i. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None
