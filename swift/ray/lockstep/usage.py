"""Tells from outside whether a process is working, by the CPU time and the bytes of its threads and children."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from swift.ray import processes, timeouts

# Shares of one core. A loop that sleeps and looks for a file stays under the first; Ray's threads under the second.
_THREAD_BUSY = 0.015
_PROCESS_BUSY = 0.25
_PROCESS_BYTES = 256 * 1024  # A second; Ray's threads and the probe move a few thousand.


@dataclass(frozen=True)
class Activity:
    computing: bool = False  # The user's threads or children.
    computing_natively: bool = False  # Any thread, which may be one that spins inside a collective.
    moving_bytes: bool = False
    children_computing: bool = False
    streaming: bool = False  # Bytes in bulk, by any thread, as in a large collective over a slow link.


@dataclass(frozen=True)
class _Sample:
    at: float
    cpu: dict[int, float]  # By thread or child.
    moved: dict[int, int]
    own_threads: frozenset[int]
    process_cpu: float
    process_moved: int


class Meter:
    def __init__(self, process: psutil.Process) -> None:
        self.children: set[psutil.Process] = set()  # Remembered, so that they can be ended after the rank has died.
        self._process = process
        self._last: _Sample | None = None

    def measure(self, threads: Sequence[int]) -> Activity | None:
        """What happened in the window that ends now, or None while the window is still open."""
        if self._last is not None and time.monotonic() - self._last.at < timeouts.USAGE_WINDOW:
            return None
        try:
            old, new = self._last, self._sample(threads)
        except psutil.Error:
            return None
        self._last = new
        if old is None:
            return None
        window = new.at - old.at
        # A child or thread that is new since the last sample did all of its work in this window.
        spent = {key: seconds - old.cpu.get(key, 0.0) for key, seconds in new.cpu.items()}
        streaming = new.process_moved - old.process_moved > _PROCESS_BYTES * window
        return Activity(
            computing=sum(spent.values()) > _THREAD_BUSY * window,
            computing_natively=new.process_cpu - old.process_cpu > _PROCESS_BUSY * window,
            moving_bytes=any(count > old.moved.get(key, 0) for key, count in new.moved.items()) or streaming,
            children_computing=sum(spent[key] for key in spent.keys() - new.own_threads) > _THREAD_BUSY * window,
            streaming=streaming,
        )

    def _sample(self, threads: Sequence[int]) -> _Sample:
        pid = self._process.pid
        users = {pid, *threads}
        cpu = {t.id: t.user_time + t.system_time for t in self._process.threads() if t.id in users}
        moved = {thread: _bytes_moved(f"/proc/{pid}/task/{thread}/io") for thread in cpu}
        own = frozenset(cpu)
        self.children = set(filter(processes.alive, self.children)) | set(processes.descendants(self._process))
        for child in self.children:
            with suppress(psutil.Error):
                cpu[child.pid] = sum(child.cpu_times()[:4])
                moved[child.pid] = _bytes_moved(f"/proc/{child.pid}/io")
        times = self._process.cpu_times()
        cpu[0] = times.children_user + times.children_system  # Children too brief to be seen, such as compilers.
        return _Sample(time.monotonic(), cpu, moved, own, times.user + times.system, _bytes_moved(f"/proc/{pid}/io"))


def _bytes_moved(path: str) -> int:
    try:
        fields = dict(line.split(": ") for line in Path(path).read_text().splitlines())
    except OSError:
        return 0
    # `read_bytes` adds what a mapped file pulls from disk.
    return sum(int(fields.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))
