"""How many tokens a micro-batch holds, and how many layers are recomputed, in the memory at hand."""

from dataclasses import dataclass

_AT_WORK = 2  # The backward pass holds one layer's activations again, and their gradients.


@dataclass(frozen=True)
class Footprint:
    """Bytes that a forward and backward pass needs."""

    layers: int
    layer: float
    """What one layer keeps of each token."""
    layer_pairs: float
    """And of each token for each other in its row, where attention keeps its scores."""
    layer_input: float
    """What a recomputed layer keeps of each token."""
    rest: float
    """For each token, outside the layers."""
    fixed: float = 0.0
    layer_fixed: float = 0.0
    """The copies of its weights that one layer keeps, however few the tokens."""

    def per_pass(self, recomputed: int) -> float:
        return self.fixed + (self.layers - recomputed + _AT_WORK) * self.layer_fixed

    def per_token(self, longest: int, recomputed: int) -> float:
        layer = self.layer + self.layer_pairs * longest
        return (self.layers - recomputed + _AT_WORK) * layer + recomputed * self.layer_input + self.rest

    def tokens_in(self, room: float, longest: int, recomputed: int) -> int:
        return int(max(0.0, room - self.per_pass(recomputed)) / max(1.0, self.per_token(longest, recomputed)))


@dataclass(frozen=True)
class Wishes:
    longest: int
    """The longest row, which has to fit."""
    enough: int
    """Tokens that keep the device busy, and so are worth recomputing for."""
    plenty: int
    """More tokens than this gain nothing."""
    tokens: int | None = None
    recompute: bool | None = None


@dataclass(frozen=True)
class Sizing:
    tokens: int
    recomputed: int


def choose_sizing(footprint: Footprint, room: float, wishes: Wishes) -> Sizing:
    """Recomputes as few layers as memory demands, and then takes as many tokens as fit. What was given wins."""
    layers, longest = footprint.layers, wishes.longest
    options = {None: range(layers + 1), True: [layers], False: [0]}[wishes.recompute]
    goal = max(longest, wishes.tokens or wishes.enough)
    recomputed = next((n for n in options if footprint.tokens_in(room, longest, n) >= goal), options[-1])
    fitting = max(1, footprint.tokens_in(room, longest, recomputed))
    return Sizing(wishes.tokens or min(fitting, wishes.plenty), recomputed)
