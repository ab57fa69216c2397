"""Watches one node's ranks from outside, since a rank that is stopped, dead or holding the GIL reports nothing."""

import re
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from swift.ray import processes, timeouts
from swift.ray.environment import GROUP_MARK
from swift.ray.lockstep import stacks
from swift.ray.lockstep.snapshot import Death, Frame, Snapshot
from swift.ray.lockstep.spool import Spool, SpoolReader
from swift.ray.lockstep.usage import Activity, Meter

_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_CRASH = re.compile(rf"Fatal Python error: ({'|'.join(_SIGNALS)})")
_OVERSIZED = re.compile(r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match")


@dataclass(frozen=True)
class Reading:
    """The news of one rank since the last reading."""

    rank: int
    snapshot: Snapshot | None = None
    messages: tuple[bytes, ...] = ()
    output: str = ""
    activity: Activity | None = None
    frozen: Literal["stopped", "holding the GIL"] | None = None
    frozen_stack: tuple[Frame, ...] = ()
    death: Death | None = None


class Monitor:
    def __init__(self, pids: dict[int, int], mark: str, root: Path | None) -> None:
        self._mark = mark
        self._folder = Path(tempfile.mkdtemp(prefix="swift-spool-", dir=root))
        self._watches = [_Watch(rank, pid, Spool(self._folder / str(rank))) for rank, pid in pids.items()]

    def spools(self) -> dict[int, Spool]:
        return {watch.rank: watch.reader.spool for watch in self._watches}

    def read(self) -> list[Reading]:
        return [watch.read() for watch in self._watches]

    def close(self) -> None:
        """End the ranks and all that they started."""
        doomed = set(processes.marked(GROUP_MARK, self._mark))
        for watch in self._watches:
            doomed |= {watch.process, *watch.meter.children, *processes.descendants(watch.process)}
        processes.kill(doomed)
        shutil.rmtree(self._folder, ignore_errors=True)


class _Watch:
    def __init__(self, rank: int, pid: int, spool: Spool) -> None:
        spool.create()
        self.rank = rank
        self.reader = SpoolReader(spool)
        self.process = psutil.Process(pid)
        self.meter = Meter(self.process)
        self._snapshot = Snapshot()
        self._frozen_stack: tuple[Frame, ...] | None = None
        self._death: Death | None = None
        self._oom_kills = _oom_kills()

    def read(self) -> Reading:
        # Death is checked first, so that the files are read after the rank's last write.
        if self._death is None and not processes.alive(self.process):
            self._death = self._autopsy()
        fresh = self.reader.snapshot()
        self._snapshot = fresh or self._snapshot
        mid_step = bool(self._snapshot.stack) and self._death is None
        reading = Reading(self.rank, fresh, tuple(self.reader.messages()), self.reader.output(whole_lines=mid_step))
        if self._death is not None:
            return replace(reading, death=self._death)
        reading = replace(reading, activity=self.meter.measure(self._snapshot.threads))
        if reading.activity is not None:
            self._oom_kills = _oom_kills() if processes.alive(self.process) else self._oom_kills
        if self.reader.silence() < timeouts.SILENT:
            self._frozen_stack = None
            return reading
        if self._frozen_stack is None:
            self._frozen_stack = stacks.from_outside(self.process.pid)
        frozen: Literal["stopped", "holding the GIL"] = "stopped" if self._stopped() else "holding the GIL"
        return replace(reading, frozen=frozen, frozen_stack=self._frozen_stack)

    def _stopped(self) -> bool:
        with suppress(psutil.Error):
            return self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def _autopsy(self) -> Death:
        """Ray reaps the process and keeps its exit status, so the cause is read from what is left."""
        log = self.reader.last_words()
        if crash := _CRASH.search(log):
            return Death(_SIGNALS[crash[1]], time.time(), stacks.from_crash(log), bool(_OVERSIZED.search(log)))
        if _oom_kills() > self._oom_kills:
            return Death("SIGKILL, as its machine ran out of memory", time.time())
        return Death("SIGKILL, or an exit that skipped Python", time.time())


def _oom_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
