"""Works out how many tokens a micro-batch holds, and how many layers need gradient checkpointing."""

import math
from dataclasses import dataclass

_LAYERS_IN_BACKWARD = 2  # The backward pass holds one layer's activations again, and their gradients.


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


@dataclass(frozen=True)
class Sizing:
    tokens: int
    checkpointed: int


def choose_sizing(footprint: Footprint, room: float, limits: SizingLimits) -> Sizing:
    """Checkpoints as few layers as memory demands, and then takes as many tokens as fit. Given flags are kept."""
    layers, longest = footprint.layers, limits.longest
    options = {None: range(layers + 1), True: [layers], False: [0]}[limits.given_checkpointing]
    goal = max(longest, limits.given_tokens or limits.efficient)
    checkpointed = next((n for n in options if footprint.tokens_in(room, longest, n) >= goal), options[-1])
    fitting = max(1, footprint.tokens_in(room, longest, checkpointed))
    return Sizing(limits.given_tokens or min(fitting, limits.most), checkpointed)
