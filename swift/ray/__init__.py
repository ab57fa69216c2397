"""Run a class on several ranks in lockstep. Importing this package imports neither Ray nor torch."""

from swift.ray.base import RayHelper, out_of_step
from swift.ray.context import in_rank, interrupted, node_ip, node_name, note, progress, send
from swift.ray.driver.single_process import reported_alone
from swift.ray.errors import GroupError, LockstepError, PlacementError, WorkerError
from swift.ray.protocol import Script
from swift.ray.restarts import Restarts
from swift.ray.signals import deferring_signals

__all__ = [
    "GroupError",
    "LockstepError",
    "PlacementError",
    "RayHelper",
    "Restarts",
    "Script",
    "WorkerError",
    "deferring_signals",
    "in_rank",
    "interrupted",
    "node_ip",
    "node_name",
    "note",
    "out_of_step",
    "progress",
    "reported_alone",
    "send",
]
