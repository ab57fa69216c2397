"""Tells from outside whether a process is working, by the CPU time and bytes of its main thread and of its helpers."""

import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from swift.ray import timeouts
from swift.ray.lockstep.snapshot import Awaited
from swift.system import processes

# These are shares of one core.
_THREAD_BUSY = 0.015  # A loop that sleeps and looks for a file stays under it.
_HEAVY = 0.1  # Loggers stay under it.
_NATIVE_BUSY = 0.25  # Ray's threads stay under it.
_BULK_BYTES = 256 * 1024  # This is per second. Ray's threads, the probe and loggers move a few thousand.
_REAPED = 0  # This key stands for the children that have ended, such as compilers too brief to be seen.
_PIPE = re.compile(r"(?:pipe|socket):\[(\d+)\]")
# These are the kernel's functions in which a thread waits for no other thread or child.
_ALONE = ("nanosleep", "wait_for_partner", "fifo_open", "pause", "signal")


@dataclass(frozen=True)
class Activity:
    computing: bool = False  # The main thread computes, or what it waits for does.
    computing_natively: bool = False  # Native threads compute, or they spin inside a collective.
    moving_bytes: bool = False
    children_computing: bool = False  # Some child uses much CPU time.
    streaming: bool = False  # The main or a native thread moves many bytes, as in a collective over a slow link.


class _Counters(NamedTuple):
    cpu: float = 0.0
    moved: int = 0


@dataclass(frozen=True)
class _Sample:
    at: float
    threads: dict[int, _Counters]
    children: dict[int, _Counters]
    parents: dict[int, int]
    awaited: Awaited


class Meter:
    def __init__(self, process: psutil.Process) -> None:
        self.children: set[psutil.Process] = set()  # They are kept so that they can be ended after the rank dies.
        self.process = process
        self._last: _Sample | None = None

    @property
    def is_due(self) -> bool:
        return self._last is None or time.monotonic() - self._last.at >= timeouts.USAGE_WINDOW

    def measure(self, side_threads: Collection[int], awaited: Awaited) -> Activity | None:
        """Returns what happened in the window that ends now, or None while the window is still open.

        Of the `side_threads` and the children, only those that are `awaited` count.
        """
        if not self.is_due:
            return None
        try:
            old, new = self._last, self._sample(awaited)
        except psutil.Error:
            return None
        self._last = new
        if old is None:
            return None

        def rate(threads: Iterable[int] = (), children: Iterable[int] = ()) -> tuple[float, float]:
            # A child or thread that is new since the last sample did all of its work in this window.
            pairs = [(new.threads[key], old.threads.get(key, _Counters())) for key in threads if key in new.threads]
            pairs += [(new.children[key], old.children.get(key, _Counters())) for key in children]
            cpu = sum(max(0.0, after.cpu - before.cpu) for after, before in pairs)
            moved = sum(max(0, after.moved - before.moved) for after, before in pairs)
            return cpu / (new.at - old.at), moved / (new.at - old.at)

        own_cpu, own_bytes = rate({self.process.pid, *awaited.threads}, _awaited_children(new, awaited))
        native_cpu, native_bytes = rate(new.threads.keys() - {*side_threads} | {self.process.pid})
        # An awaited process may wait in turn for any other, as the end of a pipeline does.
        for_a_child = awaited.anyone or awaited.processes or awaited.pipes
        other_cpu, other_bytes = rate(side_threads if awaited.anyone else (), new.children if for_a_child else ())
        streaming = native_bytes > _BULK_BYTES
        # A rank that runs child after child is working, though each may end too soon to be measured.
        started_another = bool(old.awaited.processes and awaited.processes - old.awaited.processes)
        return Activity(
            computing=own_cpu > _THREAD_BUSY or other_cpu > _HEAVY,
            computing_natively=native_cpu > _NATIVE_BUSY,
            moving_bytes=own_bytes > 0 or other_bytes > _BULK_BYTES or streaming or started_another,
            children_computing=rate(children=new.children)[0] > _HEAVY,
            streaming=streaming,
        )

    def _sample(self, awaited: Awaited) -> _Sample:
        pid, times = self.process.pid, self.process.cpu_times()
        threads = {}
        for thread, user_time, system_time in self.process.threads():
            threads[thread] = _Counters(user_time + system_time, _bytes_moved(f"/proc/{pid}/task/{thread}/io"))
        self.children = set(filter(processes.alive, self.children)) | set(processes.descendants(self.process))
        children, parents = {_REAPED: _Counters(times.children_user + times.children_system)}, {}
        for child in self.children:
            with suppress(psutil.Error), child.oneshot():
                parents[child.pid] = child.ppid()
                children[child.pid] = _Counters(sum(child.cpu_times()[:4]), _bytes_moved(f"/proc/{child.pid}/io"))
        return _Sample(time.monotonic(), threads, children, parents, awaited)


class OutsideMeter:
    """Measures a process that has no probe in it, such as an inference engine.

    Heavy work outside the main thread counts only while that thread may be waiting for it.
    """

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


def _awaited_children(sample: _Sample, awaited: Awaited) -> set[int]:
    """Returns the children that are named or that hold an awaited pipe, with all that they have started."""
    found = {pid for pid in sample.parents.keys() - awaited.unrelated if _holds_any(pid, awaited.pipes)}
    found |= awaited.processes & sample.parents.keys()
    while more := {pid for pid, parent in sample.parents.items() if parent in found} - found:
        found |= more
    return found & sample.children.keys()


def _holds_any(pid: int, pipes: frozenset[int]) -> bool:
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir() if pipes else ():
            with suppress(OSError):
                if (pipe := _PIPE.fullmatch(os.readlink(descriptor))) and int(pipe[1]) in pipes:
                    return True
    return False


def _bytes_moved(path: str) -> int:
    try:
        fields = dict(line.split(": ") for line in Path(path).read_text().splitlines())
    except OSError:
        return 0
    # `read_bytes` adds what a mapped file pulls from disk.
    return sum(int(fields.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))
