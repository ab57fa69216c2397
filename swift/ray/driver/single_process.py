"""A job in one process has no guard, but it fails with the same report as any other."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from swift.config.errors import EndedElsewhereError, SwiftError, UsageError
from swift.ray.errors import GroupError, WorkerError
from swift.ray.lockstep.report.failure_report import write_failure
from swift.ray.lockstep.snapshot import Diagnosis, RankState, Snapshot
from swift.ray.lockstep.stacks import describe_error


@contextmanager
def reported_alone(folder: Path | None, rank: int = 0) -> Iterator[None]:
    """Turns an exception of the block into `failure.json` and a `WorkerError`."""
    try:
        yield
    except (UsageError, GroupError, EndedElsewhereError):
        raise
    except Exception as error:
        cause = describe_error(error)
        state = RankState(rank, socket.gethostname(), os.getpid(), Snapshot(raised=cause))
        diagnosis = Diagnosis("rank_error", f"Rank {rank} raised: {cause.summary}", (rank,), (state,), cause=cause)
        with suppress(OSError):  # A full disk may be the very failure that is being reported.
            if folder is not None and not (cause.secondary and (folder / "failure.json").exists()):
                write_failure(diagnosis, folder)
        if isinstance(error, SwiftError):
            raise
        raise WorkerError(diagnosis) from error
