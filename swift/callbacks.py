"""What a file of `--external_plugins` imports to add a callback. The names are ms-swift's."""

from typing import Any

import transformers

__all__ = ["TrainerCallback", "callbacks_map", "extra_callbacks"]


class TrainerCallback(transformers.TrainerCallback):
    """`args` has the flags as attributes, and `trainer` has `model`, `optimizer` and `state`."""

    def __init__(self, args: Any, trainer: Any) -> None:
        self.args, self.trainer = args, trainer


callbacks_map: dict[str, Any] = {}
"""`--callbacks` picks from these. A class or an instance of transformers' own `TrainerCallback` will do too."""
extra_callbacks: list[Any] = []
"""These always run, as in ms-swift 3."""
