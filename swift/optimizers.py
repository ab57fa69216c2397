"""What a file of `--external_plugins` imports to add an optimizer. The names are ms-swift's."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.optim import Optimizer

__all__ = ["OptimizerCallback", "optimizers_map"]


class OptimizerCallback:
    """`args` has the flags as attributes, and `trainer.model` is the model."""

    def __init__(self, args: Any, trainer: Any) -> None:
        self.args, self.trainer = args, trainer

    def create_optimizer(self, model: Any = None) -> "Optimizer":
        """Returns the optimizer of `--optim`. Each group's rate is its peak, which the schedule scales."""
        optimizer: Optimizer = self.trainer.create_optimizer()
        return optimizer


optimizers_map: dict[str, type[OptimizerCallback]] = dict.fromkeys(("default", "multimodal"), OptimizerCallback)
