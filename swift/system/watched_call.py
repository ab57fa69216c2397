"""Calls a function that may hang, such as an upload or another project's tool, in a process that can be ended."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from swift.config.errors import SwiftError
from swift.system import processes
from swift.system.child_process import ChildProcess

T = TypeVar("T")

_POLL_SECONDS = 0.5
_BUSY_SECONDS = 0.5  # A waiting process uses less CPU time than this in any reasonable timeout.


def watched_call(name: str, function: Callable[[], T], stall_timeout: float) -> T:
    """Raises if the call neither computes nor reads a file for `stall_timeout` seconds. It dies with this process.

    The function travels through a socket and what it prints is dropped, so that no secret of its shows anywhere.
    """
    child = ChildProcess(f"{__name__}:_serve", env=os.environ)
    try:
        child.connection.send(function)
        since, (cpu, read) = time.monotonic(), _work(child.process)
        while not child.connection.poll(_POLL_SECONDS):
            cpu_now, read_now = _work(child.process)
            if abs(cpu_now - cpu) > _BUSY_SECONDS or read_now != read:
                since, cpu, read = time.monotonic(), cpu_now, read_now
            elif time.monotonic() - since > stall_timeout:
                raise SwiftError(f"{name} made no progress for {stall_timeout:g} s.")
        result: T | SwiftError = child.connection.recv()
    except (EOFError, ConnectionError):
        raise SwiftError(f"{name} ended with exit code {child.close(grace=1)}.") from None
    finally:
        child.close()
    if isinstance(result, SwiftError):
        raise result
    return result


def _work(root: psutil.Process) -> tuple[float, int]:
    cpu, read = 0.0, 0
    for process in (root, *processes.descendants(root)):
        with suppress(psutil.Error, AttributeError):  # Only Linux counts the bytes that are read.
            cpu += sum(process.cpu_times()[:2])
            read += process.io_counters().read_chars
    return cpu, read


def _serve(connection: Connection) -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    function = connection.recv()
    threading.Thread(target=_end_with, args=(connection,), daemon=True).start()
    try:
        connection.send(function())
    except SwiftError as error:
        connection.send(error)
    except OSError as error:
        connection.send(SwiftError(str(error)))


def _end_with(connection: Connection) -> None:
    """The parent sends nothing more, so the connection turns readable only when the parent has gone."""
    connection.poll(None)
    os.killpg(0, signal.SIGKILL)
