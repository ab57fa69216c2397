"""The optimisations that have raised on this rank, until all ranks give them up together."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from swift.config.errors import first_line

Optimisation = Literal["compile", "kernel", "head"]


@dataclass
class Failures:
    causes: dict[Optimisation, str] = field(default_factory=dict)
    attention_modules: set[torch.nn.Module] = field(default_factory=set)
    """The modules in which the variable-length kernel has failed."""

    def __contains__(self, optimisation: Optimisation) -> bool:
        return optimisation in self.causes

    def record(self, optimisation: Optimisation, error: Exception) -> None:
        """Only the text is kept, since an exception would keep the pass's tensors alive."""
        cause = getattr(error, "inner_exception", error)  # The compiler wraps the error that names the cause.
        self.causes.setdefault(optimisation, first_line(cause).rstrip("."))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
