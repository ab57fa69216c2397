"""Run a class on several ranks in lockstep. Importing this package imports neither Ray nor torch."""

from swift.ray.base import RayHelper
from swift.ray.context import in_rank, note, progress, send
from swift.ray.errors import LockstepError, PlacementError, WorkerError

__all__ = ["LockstepError", "PlacementError", "RayHelper", "WorkerError", "in_rank", "note", "progress", "send"]
