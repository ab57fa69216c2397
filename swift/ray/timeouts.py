"""Every deadline and interval, in seconds."""

from dataclasses import dataclass

# A user can change these defaults.
PLACEMENT = 300.0
STALL = 180.0
BUSY = 1800.0

# These bound the waits for a cluster and its processes.
DIAL = 5.0  # A TCP connection must open within this time.
JOIN = 60.0
START = 180.0  # A private cluster, or a group's processes, may take this long on a loaded machine.
PRELOAD = 150.0  # A fork server's imports may take this long, after which ranks start without it.
STANDBY_DELAY = 3.0  # Standby ranks start this long after the working ones, so as not to slow their start.
RESERVE = 8.0  # A placement may take this long on a cluster that cannot grow.
PLACEMENT_NOTICE = 15.0
REGROUP = 5.0  # A lost node may come back within this time, before a group goes on with fewer ranks.
STOP = 5.0
SHUTDOWN = 30.0  # A script's signal handlers may work this long, as under torchrun.
EXIT_HANDLERS = 1.0  # After a verdict they get only this long.
TORCH = 20 * 86_400.0  # This replaces torch's default timeout. In milliseconds it still fits 32 bits.
STATUS_INTERVAL = 1.0
STATUS_STALE = 60.0  # A job on another host counts as killed once its status is this old.

# These apply to nodes that form a cluster of their own.
NODE_HEARTBEAT = 0.25
HANDSHAKE = 15.0
LATE_NODES = 10.0  # A job that is bound to fail waits this long to tell nodes that are still starting.
NODE_LOST = 90.0

# These pace the guard.
PROBE_INTERVAL = 0.2
POLL_INTERVAL = 0.1
STEADY_POLL_INTERVAL = 0.5  # Polling a group that keeps moving more often would only take CPU time from it.
STEADY_AFTER = 5.0
POLLED_PER_SECOND = 4096  # This counts ranks. Larger groups are polled less often, which bounds the controller's load.
USAGE_WINDOW = 1.0  # CPU time comes in ticks of 10 ms, so a shorter window cannot tell 2% from nothing.
ENTRIES_WHEN_WAITING = 0.8  # Reading the recorder's entries is slow, so only a rank at rest does it.
ENTRIES_WHEN_QUIET = 5.0
ENTRIES_AGAIN = 1.0  # On NCCL they can change while the counters do not.
SEARCH_INTERVAL = 0.4  # Searches for what a quiet rank's main thread waits for are this far apart.
SAME_LINE = 0.6  # A rank with an unfinished NCCL operation that stays in one line this long is waiting for it.
SETTLE = 0.4  # The failures that a first error causes on other ranks arrive within this time.
FIND_CAUSE = 2.5  # The guard waits this long for a better explanation than a reset connection.
UNMATCHED_WAIT = 3.0  # Sends, receives and rendezvous leave no entry, so only a lack of progress shows them.
DEADLOCK = 5.0
CLEAN_UP = 1.5  # An exception gets this long to leave its `finally` blocks by itself.
SILENT = 3.0  # A probe that misses this many seconds of heartbeats is not getting the GIL.
NODE_SILENT = 20.0  # A node's monitor must answer within this time, unless other nodes' ranks work.
WARN = 30.0


@dataclass(frozen=True)
class GuardTimeouts:
    placement: float = PLACEMENT
    stall: float = STALL  # No rank moves or works.
    busy: float = BUSY  # Some rank works, but the job makes no progress.

    @property
    def warn(self) -> float:
        return min(WARN, self.stall / 2)
