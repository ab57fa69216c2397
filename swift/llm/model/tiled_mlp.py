"""Runs each layer's MLP on one tile of the tokens at a time, so that its wide activations never exist whole."""

import inspect
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from swift.llm.model.experts import expert_blocks


def dense_mlps(layers: Iterable[Module]) -> list[Module]:
    """Finds the MLPs that treat each token alone. A router may weigh tokens against each other."""
    named = (child for layer in layers for name, child in layer.named_children() if name in ("mlp", "feed_forward"))
    return [
        mlp
        for mlp in named
        if len(inspect.signature(type(mlp).forward).parameters) == 2
        and not expert_blocks(mlp)
        and not any(isinstance(module, torch.nn.Conv1d) for module in mlp.modules())
    ]


def tile_mlps(layers: Iterable[Module], tiles: int) -> None:
    """One tile is the model's own forward pass."""
    for mlp in dense_mlps(layers):
        if isinstance(mlp.forward, _Tiled):
            mlp.forward.tiles = tiles
        elif tiles > 1:
            mlp.forward = _Tiled(mlp.forward, tiles)


class _Tiled:
    """The number of tiles does not follow the length, since ZeRO-3 needs all ranks to call a module equally often."""

    def __init__(self, forward: Callable[[Tensor], Tensor], tiles: int) -> None:
        self._forward, self.tiles = forward, tiles

    def __call__(self, hidden: Tensor) -> Tensor:
        if self.tiles == 1:
            return self._forward(hidden)
        tokens = hidden.shape[-2]
        filled = F.pad(hidden, (0, 0, 0, self.tiles - tokens)) if tokens < self.tiles else hidden
        size, longer = divmod(filled.shape[-2], self.tiles)
        tiles = filled.split([size + (tile < longer) for tile in range(self.tiles)], dim=-2)
        outputs = [checkpoint(self._forward, tile, use_reentrant=False) for tile in tiles]
        joined = torch.cat(outputs, dim=-2)
        return joined[..., :tokens, :] if tokens < self.tiles else joined
