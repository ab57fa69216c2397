"""Finding and ending the processes that a job started, always by their ids."""

import ctypes
import fcntl
import os
import signal
import struct
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_SECONDS_TO_DIE = 5.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")  # The mask and the exit status in `struct pidfd_info`.


def adopt_orphans() -> None:
    """Stay the ancestor of every descendant, also of one whose parent dies or that makes itself a daemon."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Have the kernel kill this process, whatever it is doing, when the thread that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


class ExitStatus:
    """Learns how a process ended that is not our child. Linux keeps that for holders of a pidfd since 6.15."""

    def __init__(self, pid: int) -> None:
        self._descriptor: int | None = None
        with suppress(OSError, AttributeError):
            self._descriptor = os.pidfd_open(pid)

    def read(self) -> int | None:
        """Returns what `Popen.returncode` would. That is None until the process is reaped, and on older systems."""
        if self._descriptor is not None:
            with suppress(OSError, ValueError):
                answer = fcntl.ioctl(self._descriptor, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                mask, status = _PIDFD_INFO.unpack(answer)
                if mask & _PIDFD_INFO_EXIT:
                    return os.waitstatus_to_exitcode(status)
        return None


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def newest_child(pid: int, thread: int) -> int | None:
    """Returns the last child that one thread of a process started, which a bare `wait` is most likely for."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/task/{thread}/children").read_text().split()[-1])
    return None


def marked(variable: str, value: str) -> list[psutil.Process]:
    """Returns the processes that inherited a job's random mark, which is how a dead rank's children are found."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(variable) == value and process.pid != os.getpid():
                found.append(process)
    return found


def kill(targets: Iterable[psutil.Process]) -> None:
    """Kill the processes and wait until they are gone."""
    targets = list(targets)
    for process in targets:
        with suppress(psutil.Error):
            process.kill()  # psutil refuses if the id has passed to another process.
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while any(map(alive, targets)) and time.monotonic() < deadline:
        time.sleep(0.01)


def kill_descendants() -> None:
    """Kill all that descends from this process, in rounds, because the dying may still be starting others."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (left := descendants(psutil.Process())) and time.monotonic() < deadline:
        kill(left)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def tail(log: Path, size: int, start: int = 0) -> str:
    """Returns the last `size` bytes of a log, without what an earlier process wrote before `start`."""
    try:
        with open(log, "rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
