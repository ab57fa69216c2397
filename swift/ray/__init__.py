"""Run a class on several ranks in lockstep. Importing this package imports neither Ray nor torch."""

from swift.ray.alone import reported_alone
from swift.ray.base import RayHelper, out_of_step
from swift.ray.context import in_rank, note, progress, send
from swift.ray.errors import LockstepError, PlacementError, WorkerError
from swift.ray.protocol import Script

__all__ = [
    "LockstepError",
    "PlacementError",
    "RayHelper",
    "Script",
    "WorkerError",
    "in_rank",
    "note",
    "out_of_step",
    "progress",
    "reported_alone",
    "send",
]
