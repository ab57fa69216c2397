"""A child process that cannot outlive its parent, and whose own children cannot either, even after `kill -9`.

Between the two stands a small process that adopts every orphan. It ends them all when its pipe from the parent closes.
"""

import select
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from swift.ray import timeouts
from swift.ray.lockstep.observe.process_meter import OutsideMeter
from swift.ray.lockstep.stacks import from_outside
from swift.system import processes

_MARK = "SWIFT_TETHER"
_MOST_STACKS, _FRAMES = 10, 3


class SupervisedProcess:
    def __init__(self, words: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self._mark = uuid.uuid4().hex
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self.log, self._log_start = log, output.tell()
            start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import hold; hold(sys.argv[1:])"
            self._holder = subprocess.Popen(
                [sys.executable, "-c", start, *words],
                env={**variables, _MARK: self._mark},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._process = psutil.Process(self._holder.pid)
        self._meter: OutsideMeter | None = None

    @property
    def exit_code(self) -> int | None:
        """128 and more stand for signals, as in a shell."""
        return self._holder.poll()

    def effort(self) -> float:
        """A number that grows as long as the child works. A logger beside it does not count."""
        with suppress(psutil.Error):
            if self._meter is None and (children := self._process.children()):
                self._meter = OutsideMeter(min(children, key=lambda child: (child.create_time(), child.pid)))
        if self._meter is None:
            return 0.0
        self._meter.look()
        return self._meter.working_windows * timeouts.USAGE_WINDOW

    def stacks(self) -> list[str]:
        lines = []
        for process in processes.descendants(self._process)[:_MOST_STACKS]:
            with suppress(psutil.Error):
                name, state, stack = (
                    f"{process.name()} (pid {process.pid})",
                    process.status(),
                    from_outside(process.pid),
                )
                if not any("resource_tracker" in frame.file for frame in stack):
                    lines += [
                        f"{name}: {state}",
                        *(f"    {one.file}:{one.line} in {one.function}" for one in stack[:_FRAMES]),
                    ]
        return lines

    def log_tail(self) -> str:
        with suppress(OSError):
            return processes.tail(self.log, min(2**18, self.log.stat().st_size - self._log_start))
        return ""

    def end(self) -> None:
        left = processes.descendants(self._process)
        assert self._holder.stdin is not None
        self._holder.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._holder.wait(timeouts.STOP)
        processes.kill([*left, self._process])
        processes.kill(processes.marked(_MARK, self._mark))  # Orphans of a holder that was itself killed.


def hold(words: list[str]) -> None:
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        child = subprocess.Popen(words, stdin=subprocess.DEVNULL)
        while child.poll() is None and not select.select([sys.stdin], [], [], timeouts.POLL_INTERVAL)[0]:
            pass
        code = child.returncode or 0
        sys.exit(code if code >= 0 else 128 - code)
    finally:
        processes.kill_descendants()
