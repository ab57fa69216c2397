"""A rank's samples of its own pace, from which the driver tells which ranks are slow."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from swift.ray import in_rank, node_name
from swift.ray.lockstep.judge.slow_ranks import PaceSample
from swift.ray.lockstep.observe.flight_recorder import Recorder

if TYPE_CHECKING:
    from swift.llm.train.trainer import Trainer

_INTERVAL = 2.0
_SECONDS_OF_PRODUCTS = 0.012  # This spans several of a scheduler's time slices.
_LOOK_INTERVAL = 0.03


class PaceMeter:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._round = trainer, time.time() // _INTERVAL
        self._measures = trainer.parallel.size > 1 and in_rank()
        self._step_seconds = self._seconds_alone = self._flops = self._cpu_seconds = self._cpu_clock = 0.0
        self._looks_unfinished = 0

    @contextmanager
    def during_steps(self) -> Iterator[None]:
        """Looks at the collectives from a thread, since DDP and ZeRO wait for theirs where no timer can be put."""
        if not self._measures or self._trainer.job.placement.on_gpu:  # A host runs ahead of its GPU, and spins.
            yield
            return
        self._cpu_clock, done = time.thread_time(), threading.Event()
        (thread := threading.Thread(target=self._look, args=[done], name="swift-pace", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def after_step(self, seconds: float) -> PaceSample | None:
        """Going by the time of day makes the ranks measure after the same step, so they all pause at once."""
        from swift.llm.train.pace import time_products  # The driver has no use for torch.

        trainer, parallel, now = self._trainer, self._trainer.parallel, time.time() // _INTERVAL
        self._cpu_clock, before = time.thread_time(), self._cpu_clock
        self._cpu_seconds += self._cpu_clock - before
        self._step_seconds += seconds
        if not self._measures or now == self._round:
            return None
        # A rank may compute while its collectives are under way, and may sleep while none is. Neither is waiting.
        waited = min(self._looks_unfinished * _LOOK_INTERVAL, max(0.0, self._step_seconds - self._cpu_seconds))
        sample = PaceSample(
            parallel.rank,
            node_name(),
            "GPU" if trainer.job.placement.on_gpu else "CPU",
            *time_products(parallel.device, _SECONDS_OF_PRODUCTS),
            trainer.seconds_alone - self._seconds_alone,
            self._step_seconds,
            waited,
            trainer.waits.own_flops - self._flops,
        )
        self._round, self._seconds_alone, self._flops = now, trainer.seconds_alone, trainer.waits.own_flops
        self._step_seconds = self._cpu_seconds = self._looks_unfinished = 0
        return sample

    def _look(self, done: threading.Event) -> None:
        """Looks are counted and not timed, so the time for which the process was stopped is not taken for waiting."""
        recorder = Recorder()
        while not done.wait(_LOOK_INTERVAL):
            if recorder.counters().unfinished:
                self._looks_unfinished += 1
