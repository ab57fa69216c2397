"""Runs a command under a supervisor process, so that neither it nor its children can outlive their parent."""

import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from swift.ray import timeouts
from swift.ray.lockstep.observe.usage import OutsideMeter
from swift.ray.lockstep.stacks import from_outside
from swift.system import processes
from swift.system.child_process import ChildProcess

_MARK = "SWIFT_SUPERVISOR_ID"
_MOST_STACKS, _FRAMES = 10, 3


class SupervisedProcess(ChildProcess):
    """Its `exit_code` is the command's, where 128 and more stand for signals, as in a shell."""

    def __init__(self, words: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self._mark = uuid.uuid4().hex
        log.parent.mkdir(parents=True, exist_ok=True)
        self.log = log
        super().__init__(f"{__name__}:supervise", *words, env={**variables, _MARK: self._mark}, log=log)
        self._meter: OutsideMeter | None = None

    def effort(self) -> float:
        """Returns a number that grows as long as the child works. A logger beside it does not count."""
        with suppress(psutil.Error):
            if self._meter is None and (children := self.process.children()):
                self._meter = OutsideMeter(min(children, key=lambda child: (child.create_time(), child.pid)))
        if self._meter is None:
            return 0.0
        self._meter.look()
        return self._meter.working_windows * timeouts.USAGE_WINDOW

    def stacks(self) -> list[str]:
        lines = []
        for process in processes.descendants(self.process)[:_MOST_STACKS]:
            with suppress(psutil.Error):
                heading, stack = f"{process.name()} (pid {process.pid}): {process.status()}", from_outside(process.pid)
                if not any("resource_tracker" in frame.file for frame in stack):
                    lines += [heading, *(f"    {one.file}:{one.line} in {one.function}" for one in stack[:_FRAMES])]
        return lines

    def end(self) -> None:
        left = processes.descendants(self.process)
        self.close(grace=timeouts.STOP)
        processes.kill([*left, *processes.marked(_MARK, self._mark)])  # A supervisor that was killed leaves orphans.


def supervise(parent: Connection, *words: str) -> None:
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        child = subprocess.Popen(words)
        while child.poll() is None and not parent.poll(timeouts.POLL_INTERVAL):
            pass
        code = child.returncode or 0
        sys.exit(code if code >= 0 else 128 - code)
    finally:
        processes.kill_descendants()
