"""Models, data and the training loop. Nothing here knows of Ray."""

from importlib import import_module
from typing import Any

import swift


def __getattr__(name: str) -> Any:
    # ms-swift's users type `from swift.llm import sft_main, TrainArguments`.
    if name in swift.__all__:
        return getattr(swift, name)
    if name in (dataset := import_module("swift.dataset")).__all__:  # ms-swift 3 has these here.
        return getattr(dataset, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
