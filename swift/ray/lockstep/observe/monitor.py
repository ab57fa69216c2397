"""Watches one node's ranks from outside, since a rank that is stopped, dead or holding the GIL reports nothing."""

import re
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from swift.ray import timeouts
from swift.ray.lockstep import stacks
from swift.ray.lockstep.observe.rank_mailbox import MailboxReader, RankMailbox
from swift.ray.lockstep.observe.usage import Activity, Meter
from swift.ray.lockstep.snapshot import Awaited, Death, Frame, Frozen, Helper, Snapshot
from swift.system import processes

_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_CRASH = re.compile(rf"Fatal Python error: ({'|'.join(_SIGNALS)})")
_OVERSIZED = re.compile(r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match")
_WATCHDOG = "Watchdog caught collective operation timeout"
_MOST_CHILDREN = 8


@dataclass(frozen=True)
class RankReading:
    """What has changed in one rank since the last reading."""

    rank: int
    snapshot: Snapshot | None = None
    messages: tuple[bytes, ...] = ()
    output: str = ""
    errors: str = ""
    activity: Activity | None = None
    stale: bool = False  # The probe is starved, so the rank may have left the place in its last snapshot.
    frozen: Frozen | None = None
    frozen_stack: tuple[Frame, ...] = ()
    children: tuple[Helper, ...] = ()
    death: Death | None = None
    exited: bool = False  # A script's process ended with status 0.


class Monitor:
    def __init__(self, mark: tuple[str, str], root: Path | None) -> None:
        """All processes that the ranks start inherit `mark`, which is a variable and its value."""
        self._mark = mark
        self._folder = Path(tempfile.mkdtemp(prefix="swift-mailboxes-", dir=root))
        self._mailboxes: dict[int, RankMailbox] = {}
        self._watches: list[_Watch] = []

    def watch(self, pids: dict[int, int]) -> dict[int, RankMailbox]:
        self._mailboxes = {rank: RankMailbox(self._folder / str(rank)) for rank in pids}
        for mailbox in self._mailboxes.values():
            mailbox.create()
        self._watches = [_Watch(rank, pid, self._mailboxes[rank], script=False) for rank, pid in pids.items()]
        return self._mailboxes

    def follow(self, pids: dict[int, int]) -> None:
        """Watches the scripts that the actors have started, instead of the actors."""
        self._watches = [_Watch(rank, pid, self._mailboxes[rank], script=True) for rank, pid in pids.items()]

    def read(self) -> list[RankReading]:
        """Returns a reading for each rank that has changed."""
        return [reading for watch in self._watches if (reading := watch.read()) != RankReading(watch.rank)]

    def interrupt(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.interrupt.touch()

    def signal(self, number: int) -> None:
        """A rank that has raised is on its way out already, and is left to its exit handlers."""
        for watch in self._watches:
            if watch.process is not None and not watch.snapshot.raised:
                with suppress(psutil.Error):
                    watch.process.send_signal(number)

    def close(self) -> None:
        """End the ranks and all that they started."""
        targets = set(processes.marked(*self._mark))
        for watch in self._watches:
            if watch.process is not None:
                targets |= {watch.process, *watch.meter.children, *processes.descendants(watch.process)}
        processes.kill(targets)
        shutil.rmtree(self._folder, ignore_errors=True)


class _Watch:
    def __init__(self, rank: int, pid: int, mailbox: RankMailbox, script: bool) -> None:
        self.rank = rank
        self.snapshot = Snapshot()
        self.process: psutil.Process | None = None
        with suppress(psutil.NoSuchProcess):  # A short script may be over already.
            self.process = psutil.Process(pid)
            self.meter = Meter(self.process)
        self._pid, self._script = pid, script
        self._reader, self._status = MailboxReader(mailbox), processes.ExitStatus(pid)
        self._frozen_stack: tuple[Frame, ...] = ()
        self._dumped_at = 0.0
        self._children: tuple[Helper, ...] = ()
        self._idle_windows = 0
        self._gone_since: float | None = None
        self._end: RankReading | None = None
        self._oom_kills = _oom_kills()

    def read(self) -> RankReading:
        # Death is checked first, so that the files are read after the rank's last write.
        alive = self._gone_since is None and self.process is not None and processes.alive(self.process)
        reader, fresh = self._reader, self._reader.snapshot()
        self.snapshot = fresh or self.snapshot
        mid_step = alive and (self._script or bool(self.snapshot.stack))
        update = self._look_from_outside() if alive else self._ending()
        output, errors = reader.output.read(whole_lines=mid_step), reader.errors.read(whole_lines=mid_step)
        return replace(update, snapshot=fresh, messages=tuple(reader.messages()), output=output, errors=errors)

    def _look_from_outside(self) -> RankReading:
        is_fresh = self._reader.silence() < timeouts.SILENT
        # A silent probe's last snapshot may name a wait that has ended, such as one for a logger to start.
        awaited = self.snapshot.awaited if is_fresh else Awaited(anyone=True)
        if (activity := self.meter.measure(self.snapshot.threads, awaited)) is not None:
            self._oom_kills = _oom_kills() if self.process and processes.alive(self.process) else self._oom_kills
            self._look_at_children(activity)
        if is_fresh:
            return RankReading(self.rank, activity=activity, children=self._children)
        if time.monotonic() - self._dumped_at > timeouts.SILENT:
            self._frozen_stack, self._dumped_at = stacks.from_outside(self._pid), time.monotonic()
        frozen = self._frozen()
        return RankReading(self.rank, activity=activity, stale=True, frozen=frozen, frozen_stack=self._frozen_stack)

    def _frozen(self) -> Frozen | None:
        with suppress(psutil.Error):
            if self.process and self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return "stopped"
        if self.snapshot.ended:
            return "stuck at exit"
        return "holding the GIL" if self._reader.without_gil() >= timeouts.SILENT else None

    def _look_at_children(self, activity: Activity) -> None:
        """A rank that idles may be waiting for a child, such as a DataLoader's worker. They are looked at once."""
        idle = stacks.idling(self.snapshot.stack) and not activity.computing and not activity.moving_bytes
        self._idle_windows = self._idle_windows + 1 if idle else 0
        if self._idle_windows == 0:
            self._children = ()
        elif self._idle_windows == 2:
            pids = sorted(child.pid for child in self.meter.children)
            pids = ([pid for pid in pids if pid in self.snapshot.awaited.processes] or pids)[:_MOST_CHILDREN]
            found = (Helper(f"process {pid}", "", stacks.from_outside(pid)) for pid in pids)
            self._children = tuple(child for child in found if child.stack and not stacks.idling(child.stack))

    def _ending(self) -> RankReading:
        if self._end is None:
            self._gone_since = self._gone_since or time.monotonic()
            status = self._reader.exit_status() if self._script else self._status.read()
            # The status comes a moment later, when the parent has reaped the process.
            timeout = timeouts.SILENT if self._script else timeouts.POLL_INTERVAL
            if status is None and time.monotonic() - self._gone_since < timeout:
                return RankReading(self.rank)
            clean = self._script and status == 0
            self._end = RankReading(self.rank, exited=clean, death=None if clean else self._cause_of_death(status))
        return self._end

    def _cause_of_death(self, status: int | None) -> Death:
        log, at = self._reader.log_tail(), time.time() - (time.monotonic() - (self._gone_since or 0.0))
        if (crash := _CRASH.search(log)) and (status is None or status < 0):
            return Death(_SIGNALS[crash[1]], at, stacks.from_crash(log), bool(_OVERSIZED.search(log)), _WATCHDOG in log)
        if status in (None, -signal.SIGKILL) and _oom_kills() > self._oom_kills:
            return Death("SIGKILL, as it ran out of memory", at)
        if status is None:
            return Death("SIGKILL, or an exit that skipped Python", at)
        if status >= 0:
            return Death(f"exit code {status}, with no exception, as by os._exit", at)
        return Death(signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}", at)


def _oom_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
