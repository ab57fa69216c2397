"""How a group fails. The text of a `GroupError` is the whole failure report."""

from swift.config.devices import DEFAULT_ROLE
from swift.config.errors import SwiftError, UsageError
from swift.ray.lockstep.report.failure_report import render
from swift.ray.lockstep.snapshot import Diagnosis


class PlacementError(UsageError):
    """The cluster has no room for the ranks."""


class GroupError(SwiftError):
    """A group of ranks was ended, for the reason in `diagnosis`."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis
        self.role = diagnosis.role or DEFAULT_ROLE

    def __str__(self) -> str:
        return render(self.diagnosis)


class WorkerError(GroupError, RuntimeError):
    """A rank raised or died."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.rank = diagnosis.suspects[0]
        self.traceback = diagnosis.cause.traceback if diagnosis.cause else ""
        if diagnosis.cause and diagnosis.cause.exit_code is not None:
            self.exit_code = diagnosis.cause.exit_code


class LockstepError(GroupError, RuntimeError):
    """The ranks fell out of step, or stalled."""

    exit_code = 3


def error_for(diagnosis: Diagnosis) -> GroupError:
    return WorkerError(diagnosis) if diagnosis.kind in ("rank_error", "rank_died") else LockstepError(diagnosis)
