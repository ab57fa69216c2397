"""What plug-ins import, under its names in ms-swift 3."""

import sys
from importlib import import_module
from typing import Any

from swift import loss_scale
from swift.loss import loss_map as loss_mapping
from swift.loss_scale import LossScale, loss_scale_map
from swift.optimizers import optimizers_map
from swift.rewards import ORM, AsyncORM, orm, orms, rm_plugin, rm_plugins

__all__ = [
    "LOSS_MAPPING",
    "ORM",
    "AsyncORM",
    "LossScale",
    "loss_mapping",
    "loss_scale_map",
    "optimizers_map",
    "orm",
    "orms",
    "rm_plugin",
    "rm_plugins",
]

LOSS_MAPPING = loss_mapping
sys.modules |= {f"{__name__}.orm": orm, f"{__name__}.rm_plugin": rm_plugin, f"{__name__}.loss_scale": loss_scale}


def __getattr__(name: str) -> Any:
    """Callbacks import transformers, for which a reward's process should not wait."""
    if name == "extra_callbacks":
        return import_module("swift.callbacks").extra_callbacks
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
