"""Measures the work of a process that has no probe in it, such as an inference engine."""

from contextlib import suppress
from pathlib import Path

import psutil

from swift.ray.lockstep.observe.usage import Meter
from swift.ray.lockstep.snapshot import Awaited
from swift.system import processes

# These are the kernel's functions in which a thread waits for no other thread or child.
_ALONE = ("nanosleep", "wait_for_partner", "fifo_open", "pause", "signal")


class OutsideMeter:
    """Work is the main thread's. Heavy work elsewhere counts too, while that thread may be waiting for it."""

    def __init__(self, process: psutil.Process) -> None:
        self.working_windows = 0
        self._process, self._meter = process, Meter(process)
        self._wakeups = 0

    def look(self) -> None:
        if not self._meter.is_due:
            return
        with suppress(psutil.Error):
            if (lead := _lead(self._process)) != self._meter.process:
                self._meter = Meter(lead)
                self.working_windows += 1
            wakeups, self._wakeups = self._wakeups, lead.num_ctx_switches().voluntary
            # A thread that sleeps and wakes may be polling.
            is_alone = wakeups == self._wakeups and any(name in _blocked_in(lead) for name in _ALONE)
            side_threads = [thread.id for thread in lead.threads() if thread.id != lead.pid]
            activity = self._meter.measure(side_threads, Awaited(anyone=not is_alone))
            if activity and (activity.computing or activity.moving_bytes):
                self.working_windows += 1


def _lead(process: psutil.Process) -> psutil.Process:
    """Returns the end of a chain of processes that each only wait for the next, as a shell does."""
    while _blocked_in(process) == "do_wait" and (child := processes.newest_child(process.pid, process.pid)):
        process = psutil.Process(child)
    return process


def _blocked_in(process: psutil.Process) -> str:
    try:
        return Path(f"/proc/{process.pid}/wchan").read_text()
    except OSError:
        return ""
