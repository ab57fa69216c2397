"""Every deadline and interval, in seconds."""

from dataclasses import dataclass

# Defaults that a user can change.
PLACEMENT = 300.0
STALL = 180.0
BUSY = 1800.0

# Clusters.
DIAL = 5.0  # To learn that nothing listens at an address.
JOIN = 60.0
START = 180.0  # For a private cluster, or a group's processes, on a loaded machine.
RESERVE = 8.0  # For a placement on a cluster that cannot grow.
PLACEMENT_NOTICE = 15.0
REGROUP = 5.0  # For a lost node to come back, before a group goes on with fewer ranks.
STOP = 5.0
SHUTDOWN = 30.0  # For scripts' signal handlers that are still at work, as under torchrun.
EXIT_HANDLERS = 1.0  # For those handlers after a verdict.
TORCH = 20 * 86_400.0  # Torch's own default, out of the guard's way. In milliseconds it still fits 32 bits.
STATUS_INTERVAL = 1.0
STATUS_STALE = 60.0  # For a job on another host, whose process cannot be looked up.

# Nodes that form a cluster of their own.
NODE_HEARTBEAT = 0.25
HANDSHAKE = 15.0
LATE_NODES = 10.0  # For nodes that are still starting, when the job is bound to fail.
NODE_LOST = 90.0

# The guard.
PROBE_INTERVAL = 0.2
POLL_INTERVAL = 0.1
STEADY_POLL_INTERVAL = 0.5  # For a group that keeps moving, where closer looks would only take CPU time from it.
STEADY_AFTER = 5.0
POLLED_PER_SECOND = 4096  # Ranks. Larger groups are polled less often, which bounds the controller's load.
USAGE_WINDOW = 1.0  # CPU time comes in ticks of 10 ms, so a shorter window cannot tell 2% from nothing.
ENTRIES_WHEN_WAITING = 0.8  # Reading the recorder's entries is slow, so only a rank at rest does it.
ENTRIES_WHEN_QUIET = 5.0
ENTRIES_AGAIN = 1.0  # On NCCL they can change while the counters do not.
SEARCH_INTERVAL = 0.4  # Between searches for what a quiet rank's main thread waits for.
ONE_PLACE = 0.6  # A rank with an unfinished NCCL operation that stays in one line this long is waiting for it.
SETTLE = 0.4  # After a first error, for its echoes on other ranks to arrive.
FIND_CAUSE = 2.5  # For a better explanation than a reset connection.
UNMATCHED_WAIT = 3.0  # Sends, receives and rendezvous leave no entry, so only stillness convicts them.
DEADLOCK = 5.0
CLEAN_UP = 1.5  # For an exception to leave its `finally` blocks by itself.
SILENT = 3.0  # A probe that misses this many seconds of beats is not getting the GIL.
NODE_SILENT = 20.0  # For a node's monitor to answer, while no other node's ranks work.
WARN = 30.0


@dataclass(frozen=True)
class Deadlines:
    placement: float = PLACEMENT
    stall: float = STALL  # No rank moves or works.
    busy: float = BUSY  # Some rank works, but the job makes no progress.

    @property
    def warn(self) -> float:
        return min(WARN, self.stall / 2)
