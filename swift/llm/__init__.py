"""Models, data and the training loop. Nothing here knows of Ray."""

from typing import Any

import swift


def __getattr__(name: str) -> Any:
    # ms-swift's users type `from swift.llm import sft_main, TrainArguments`.
    if name in swift.__all__:
        return getattr(swift, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
