"""Checks that all ranks hold the same model. Each describes its own and the driver compares, with no collective."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from itertools import zip_longest
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_LIBRARIES = ("torch", "transformers", "peft", "deepspeed")
_ELEMENTS_PER_SUM = 2**24  # The sum is taken of a 64-bit copy.


@dataclass(frozen=True)
class Difference:
    summary: str
    suspects: list[int]
    evidence: list[str]


def describe(model: "torch.nn.Module") -> list[str]:
    """Returns one fact per line, in the order in which engines will walk the model."""
    from swift.llm.model.parameters import full_shape, is_sharded

    facts = [f"library {name} {installed(name)}" for name in _LIBRARIES]
    for name, parameter in model.named_parameters():
        state = "trainable" if parameter.requires_grad else "frozen"
        values = "sharded" if is_sharded(parameter) else f"checksum {_checksum(parameter):x}"
        facts.append(f"parameter {name} {list(full_shape(parameter))} {parameter.dtype} {state}, {values}")
    return facts + [f"buffer {name} {list(buffer.shape)} {buffer.dtype}" for name, buffer in model.named_buffers()]


def digest(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


def first_difference(by_rank: Sequence[list[str]], when: str) -> Difference | None:
    for facts in zip_longest(*by_rank, fillvalue="nothing more"):
        sides: dict[str, list[int]] = defaultdict(list)
        for rank, fact in enumerate(facts):
            sides[fact].append(rank)
        if len(sides) > 1:
            largest, *others = sorted(sides.values(), key=len, reverse=True)
            blamed = others if len(largest) > len(others[0]) else [largest, *others]
            subjects = dict.fromkeys(" ".join(fact.split()[:2]) for fact in sides if fact != "nothing more")
            return Difference(
                summary=f"The ranks' models differ {when}, first in {' against '.join(subjects)}.",
                suspects=sorted(rank for side in blamed for rank in side),
                evidence=[f"{_name(ranks)}: {fact}" for fact, ranks in sides.items()],
            )
    return None


@cache
def installed(library: str) -> str:
    """Reads the package's metadata, since saving imports more modules on rank 0 than on the others."""
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def _name(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _checksum(tensor: "torch.Tensor") -> int:
    """Sums the bit patterns, which unlike a sum of floats is exact on any device."""
    import torch

    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    parts = tensor.data.reshape(-1).view(integers).split(_ELEMENTS_PER_SUM)
    return int(sum(part.sum(dtype=torch.int64) for part in parts)) % 2**64
