"""Works out how many tokens a micro-batch holds, and what must be recomputed or offloaded for that."""

import math
from dataclasses import dataclass, replace
from typing import Any

_LAYERS_IN_BACKWARD = 2  # The backward pass holds one layer's activations again, and their gradients.
_SLACK = 1.1  # Given tokens may come from an earlier start, which filled all of a slightly larger room.
_MLP_TILES = 8  # With more, the rest of the layer would still take most of the memory.


@dataclass(frozen=True)
class Footprint:
    """The bytes that a forward and backward pass needs."""

    layers: int
    layer: float
    """One layer's activations, per token."""
    layer_pairs: float
    """One layer's attention scores, per pair of tokens in a row, where the kernel keeps them."""
    layer_input: float
    """What a checkpointed layer keeps, per token."""
    rest: float
    """The activations outside the layers, per token."""
    fixed: float = 0.0
    layer_fixed: float = 0.0
    """The copies of its weights that one layer keeps, however few the tokens."""
    mlp: float = 0.0
    """The part of `layer` that belongs to an MLP which can be tiled."""

    def under(self, sizing: "Sizing") -> "Footprint":
        """What is left with tiled MLPs and with offloading. A tiled MLP still keeps its whole input."""
        saved = max(0.0, self.mlp * (1 - 1 / sizing.mlp_tiles) - self.layer_input)
        return replace(self, layer=self.layer - saved, layer_input=0.0 if sizing.offloads else self.layer_input)

    def split(self, ways: float) -> "Footprint":
        """A rank's part if each row were split `ways` times as finely."""
        by_token = ("layer", "layer_pairs", "layer_input", "rest", "mlp")
        shares: dict[str, Any] = {name: getattr(self, name) / ways for name in by_token}
        return replace(self, **shares)

    def need(self, sizing: "Sizing", longest: int) -> float:
        """The bytes for the fullest micro-batch."""
        per_token = self.under(sizing).per_token(longest, sizing.checkpointed)
        return self.per_micro_batch(sizing.checkpointed) + max(longest, sizing.tokens) * per_token

    def per_micro_batch(self, checkpointed: int) -> float:
        return self.fixed + (self.layers - checkpointed + _LAYERS_IN_BACKWARD) * self.layer_fixed

    def per_token(self, longest: int, checkpointed: int) -> float:
        layer = self.layer + self.layer_pairs * longest
        return (self.layers - checkpointed + _LAYERS_IN_BACKWARD) * layer + checkpointed * self.layer_input + self.rest

    def key_cost(self, per_layer: float, once: float) -> float:
        """The most that a gathered key costs, as a share of a token, given its bytes in each layer and its bytes once.

        It is rounded up to a power of two, so that a resumed run plans alike although its measurement differs a little.
        """
        if not self.layer:
            return 1.0
        return 2.0 ** math.ceil(math.log2(per_layer / self.layer + once / self.per_token(0, self.layers)))

    def tokens_in(self, room: float, longest: int, checkpointed: int) -> int:
        left = max(0.0, room - self.per_micro_batch(checkpointed))
        return int(left / max(1.0, self.per_token(longest, checkpointed)))


@dataclass(frozen=True)
class SizingLimits:
    longest: int
    """The longest row, which has to fit."""
    efficient: int
    """This many tokens keep the device busy, and so are worth gradient checkpointing."""
    most: int
    """More tokens than this gain nothing."""
    given_tokens: int | None = None
    given_checkpointing: bool | None = None
    host_room: float = 0.0
    """The host memory that offloaded activations may take."""


@dataclass(frozen=True)
class Sizing:
    tokens: int
    checkpointed: int
    mlp_tiles: int = 1
    offloads: bool = False

    @property
    def can_compile(self) -> bool:
        """A compiled layer chooses for itself what it keeps, which could undo the tiles and the offloading."""
        return self.mlp_tiles == 1 and not self.offloads


def choose_sizing(footprint: Footprint, room: float, limits: SizingLimits) -> Sizing:
    """Checkpoints as few layers as memory demands, and then takes as many tokens as fit. Given flags are kept."""
    layers, longest = footprint.layers, limits.longest
    options = {None: range(layers + 1), True: [layers], False: [0]}[limits.given_checkpointing]
    goal = max(longest, limits.given_tokens or limits.efficient)
    checkpointed = next((n for n in options if footprint.tokens_in(room, longest, n) >= goal), options[-1])
    fitting = max(1, footprint.tokens_in(room, longest, checkpointed))
    sizing = Sizing(limits.given_tokens or min(fitting, limits.most), checkpointed)
    # Tiling costs another pass through each MLP, and offloading two copies, so they serve only what has to fit.
    needed = max(longest, sizing.tokens)
    fits = fitting >= longest and footprint.tokens_in(_SLACK * room, longest, checkpointed) >= needed
    if limits.given_checkpointing is False or fits:
        return sizing
    if footprint.under(tiled := replace(sizing, mlp_tiles=_MLP_TILES)).layer < footprint.layer:
        sizing = tiled
    if footprint.need(sizing, longest) > room and 0 < needed * layers * footprint.layer_input <= limits.host_room:
        sizing = replace(sizing, offloads=True)
    if footprint.need(sizing, longest) <= room:  # Short rows then fill micro-batches as large as the longest one.
        sizing = replace(sizing, tokens=limits.given_tokens or min(longest, limits.most))
    return sizing


def split_that_fits(footprint: Footprint, room: float, limits: SizingLimits, now: int, sizes: list[int]) -> int | None:
    """The first of `sizes` with which the longest row fits, given the footprint with `now` ranks to a row."""
    for size in sizes:
        own = footprint.split(size / now)
        if own.need(choose_sizing(own, room, limits), limits.longest) <= room:
            return size
    return None
