"""Which faults are worth another attempt, and the record that each leaves."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from swift.config.devices import DEFAULT_ROLE
from swift.config.errors import SwiftError
from swift.ray.base import RayHelper
from swift.ray.errors import GroupError
from swift.ray.lockstep.report.failure_report import as_json
from swift.ray.lockstep.snapshot import Diagnosis
from swift.system.files import read_json, write_json

logger = logging.getLogger(__name__)

INCIDENTS = "incidents"
_COUNTING = threading.Lock()  # Roles that fail together may recover in different threads.


@dataclass(frozen=True)
class FaultSignature:
    kind: str
    suspects: frozenset[int]
    step: int | None  # This is None for a script, whose training steps cannot be seen.
    role: str = DEFAULT_ROLE
    while_starting: bool = False  # The ranks had not yet begun that step.


def is_transient(diagnosis: Diagnosis) -> bool:
    """Returns whether a machine or the network is at fault, so that another try may succeed."""
    return diagnosis.kind in ("rank_died", "stall") or (diagnosis.cause is not None and diagnosis.cause.secondary)


def refusal_to_restart(fault: FaultSignature, earlier: list[FaultSignature], limit: int) -> str | None:
    if len(earlier) >= limit:
        return f"--max_restarts {limit} is used up"
    if fault.step is not None and fault in earlier:
        return f"the same fault came twice at step {fault.step}"
    return None


@dataclass
class Restarts:
    folder: Path
    limit: int
    min_ranks: int | None = None
    faults: list[FaultSignature] = field(default_factory=list)
    multiple_of: int = 1  # A group that shrinks keeps a multiple of this many ranks.

    def recover(
        self, error: GroupError, step: int | None = None, while_starting: bool = False, is_avoidable: bool = False
    ) -> int:
        """Finds devices for the failed role and returns their number, or raises `error` if there is to be none.

        `is_avoidable` says that the next attempt will do without what may have caused the fault.
        """
        diagnosis, noticed = error.diagnosis, time.time()
        if not self.limit or not (is_avoidable or is_transient(diagnosis)):
            raise error
        fault = FaultSignature(diagnosis.kind, frozenset(diagnosis.suspects), step, error.role, while_starting)
        with _COUNTING:
            if reason := refusal_to_restart(fault, self.faults, self.limit):
                logger.warning("The job is not restarted: %s.", reason)
                raise error
            self.faults.append(fault)
            logger.warning("%s Restart %d of %d follows.", str(error).splitlines()[0], len(self.faults), self.limit)
        try:
            ranks = RayHelper.regroup(self.min_ranks, error.role, self.multiple_of)
        except SwiftError as shortage:
            logger.warning("The job cannot be restarted. %s", shortage)
            raise error from None
        with _COUNTING, suppress(OSError, ValueError):  # A full disk is reported by whatever needs it next.
            self._record(diagnosis, step, noticed, ranks)
        return ranks

    def _record(self, diagnosis: Diagnosis, step: int | None, noticed: float, ranks: int) -> None:
        """failure.json is for the fault that ended the job, so this one moves out of it."""
        incidents, when = self.folder / INCIDENTS, datetime.fromtimestamp(noticed).astimezone()
        facts = {"time": when.isoformat(timespec="seconds"), "training_step": step, "ranks_after": ranks}
        number = len(list(incidents.glob("failure-*.json"))) + 1
        write_json(incidents / f"failure-{number}.json", as_json(diagnosis) | facts)
        if read_json(failure := self.folder / "failure.json").get("role") in (None, diagnosis.role):
            failure.unlink()
