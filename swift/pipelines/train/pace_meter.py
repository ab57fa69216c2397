"""A rank's samples of its own pace, from which the driver tells which ranks are slow."""

import time
from typing import TYPE_CHECKING

from swift.ray import in_rank, node_name
from swift.ray.lockstep.judge.slow_ranks import PaceSample

if TYPE_CHECKING:
    from swift.llm.train.trainer import Trainer

_INTERVAL = 2.0
_SECONDS_OF_PRODUCTS = 0.012  # This spans several of a scheduler's time slices.


class PaceMeter:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._round = trainer, time.time() // _INTERVAL
        self._step_seconds = self._seconds_alone = 0.0

    def after_step(self, seconds: float) -> PaceSample | None:
        """Going by the time of day makes the ranks measure after the same step, so they all pause at once."""
        from swift.llm.train.pace import time_products  # The driver has no use for torch.

        trainer, parallel, now = self._trainer, self._trainer.parallel, time.time() // _INTERVAL
        self._step_seconds += seconds
        if parallel.size == 1 or not in_rank() or now == self._round:
            return None
        alone = trainer.seconds_alone - self._seconds_alone
        sample = PaceSample(
            parallel.rank,
            node_name(),
            "GPU" if trainer.job.placement.on_gpu else "CPU",
            *time_products(parallel.device, _SECONDS_OF_PRODUCTS),
            alone,
            self._step_seconds,
        )
        self._round, self._step_seconds, self._seconds_alone = now, 0.0, trainer.seconds_alone
        return sample
