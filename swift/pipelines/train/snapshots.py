"""The driver's side of snapshots in host memory: when to take one, and which one a restart can go on from.

Each rank has two slots. A snapshot never overwrites the newest one that a restart could use, so a fault in the middle
of it costs only the steps since that one.
"""

import logging
import math
import statistics
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from swift.config.errors import SwiftError
from swift.llm.checkpoint.format import Checkpoint, Start
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.launch import ROLE
from swift.pipelines.train.worker import SnapshotReport, TrainWorker
from swift.ray import GroupError, RayHelper
from swift.ray.restarts import is_transient
from swift.system.memory_files import MemoryFile

logger = logging.getLogger(__name__)

_SLOTS = 2
_SHARE_OF_TIME = 0.03
_SHORTEST_INTERVAL = 1.0
_RECENT_COSTS = 5  # Their median sets the interval, so that one slow snapshot does not put many steps at risk.
_BYTES_PER_SECOND = 1e9  # This stands in for the first snapshot's speed, until that is measured.
_LOST = "The snapshot of step %d was lost with a node's memory, so the last checkpoint is used."


@dataclass(frozen=True)
class _Taken:
    slot: int
    records: Checkpoint

    @property
    def step(self) -> int:
        return self.records.state.global_step


def interval_for(cost: float) -> float:
    """The seconds of training after which a snapshot of this many seconds has been paid for."""
    return max(_SHORTEST_INTERVAL, cost / _SHARE_OF_TIME)


class Snapshots:
    """`every` is a number of steps, None to go by the measured cost, or 0 for no snapshots."""

    def __init__(self, record: RunRecord, every: int | None) -> None:
        self._record, self._every = record, every
        self._files: list[list[MemoryFile]] = []
        self._taken: list[_Taken] = []
        self._due, self._last_step = math.inf, 0
        self._costs: deque[float] = deque(maxlen=_RECENT_COSTS)

    def connect(self) -> None:
        """Finds the new ranks' files. Where they are not those of the ranks before, the job goes further back."""
        if self._every == 0:
            return
        earlier = self._files
        try:
            self._files = RayHelper.memory_files(_SLOTS, ROLE)
        except SwiftError as error:
            self._give_up(str(error).rstrip("."))
        if self._files != earlier:
            self._taken = []
        if (job := self._record.job).start.snapshot and not self._taken:
            if self._every != 0:
                logger.warning(_LOST, job.first_step)
            self._record.rewind(job.placement.ranks)

    def begin(self, worker: TrainWorker) -> None:
        self._last_step = self._record.job.first_step
        if self._every is None:
            self._due = time.monotonic() + interval_for(worker.snapshot_bytes() / _BYTES_PER_SECOND)

    def next_after(self, step: int) -> float:
        """The step after which training must pause for a snapshot. With rollouts it pauses after each anyway."""
        return (step // self._every + 1) * self._every if self._every and not self._record.job.rollouts else math.inf

    @property
    def seconds_left(self) -> float:
        return self._due - time.monotonic() if self._every is None and not self._record.job.rollouts else math.inf

    def take_if_due(self, worker: TrainWorker, step: int, pause: float) -> None:
        """`pause` is the time that it cost to stop the ranks' training and to start it again."""
        if not self._is_due(step):
            return
        started, self._taken = time.monotonic(), self._usable()
        slot = 1 - self._taken[0].slot if self._taken else 0
        reports: list[SnapshotReport] = worker.snapshot(self._files, slot)  # type: ignore[assignment]
        if refusal := next(filter(None, (report.refusal for report in reports)), None):
            self._give_up(refusal)
            return
        self._taken.append(_Taken(slot, self._record.records_at(step, reports[0].state)))
        cost = time.monotonic() - started + pause + max(report.seconds_to_refill for report in reports)
        self._costs.append(cost)
        self._due, self._last_step = time.monotonic() + interval_for(statistics.median_low(self._costs)), step
        with suppress(OSError):  # The driver's log may be on a full disk.
            print(f"The snapshot of step {step} cost {cost:.3f} s.", flush=True)

    def take_blame(self, error: GroupError) -> bool:
        """For ranks that failed as they started. If that may be the snapshot's doing, gives it up and returns True."""
        if not self._record.job.start.snapshot or is_transient(error.diagnosis):
            return False
        self._give_up("the ranks could not start from one")
        return True

    def after_fault(self, error: GroupError, ranks: int) -> Start | None:
        """Returns the newest snapshot that `ranks` new ranks can use. Call it before the record is rewound."""
        if self._files and self._every != 0 and "out of memory" in error.diagnosis.summary:
            self._give_up("a rank ran out of memory")
        self._taken = self._usable()
        if self._taken and ranks != len(self._files):
            logger.warning(_LOST, self._taken.pop().step)
        if not self._taken:
            return None
        (taken,) = self._taken
        return Start(resume=taken.records, snapshot=tuple(own[taken.slot] for own in self._files))

    def _is_due(self, step: int) -> bool:
        job = self._record.job
        if self._every == 0 or step >= job.schedule.steps:
            return False
        if job.saving.save_only_model and self._record.step_being_saved and not self._taken:
            return True  # A restart from that checkpoint would lose the optimizer's state.
        if job.rollouts and step % job.rollouts.steps:  # Only a whole rollout is replayed with all its metrics.
            return False
        return step // self._every > self._last_step // self._every if self._every else time.monotonic() >= self._due

    def _usable(self) -> list[_Taken]:
        """A restart must not skip a checkpoint that is still being written, which the fault would have cost."""
        unsaved = self._record.step_being_saved or math.inf
        return [taken for taken in self._taken if taken.step < unsaved][-1:]

    def _give_up(self, cause: str) -> None:
        logger.warning("Snapshots in host memory are off, so a restart goes back to the last checkpoint: %s.", cause)
        self._every, self._taken = 0, []
        with suppress(SwiftError):
            RayHelper.memory_files(0, ROLE)
