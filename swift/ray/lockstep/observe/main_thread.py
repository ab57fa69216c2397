"""Follows a rank's main thread from one look to the next: whether it stays in one place, and what it waits for."""

import os
import socket
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from swift.ray import timeouts
from swift.ray.lockstep.observe import references
from swift.ray.lockstep.observe.awaited import Search
from swift.ray.lockstep.observe.frames import FrameCopy, innermost
from swift.ray.lockstep.snapshot import Awaited, Frame

_BUSY = 0.5  # A thread that uses this share of a core is waiting for nobody.
_SEARCH_SHARE = 0.01  # Searches may take this share of a rank's time.
_BYTE_COUNTS = slice(120, 136)  # These count the bytes acknowledged and received in Linux's `struct tcp_info`.


class MainThread:
    def __init__(self, thread: threading.Thread) -> None:
        self.awaited = Awaited()
        self.transfers = 0  # This grows while a connection that it waits for carries bytes.
        self._thread = thread
        self._connections: WeakKeyDictionary[socket.socket, tuple[threading.Thread, bytes]] = WeakKeyDictionary()
        self._given_pipes: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()  # The keys are forks' `Popen`s.
        self._stack: tuple[Frame, ...] = ()
        self._arrived = self._searched = self._next_search = 0.0
        self._cpu: dict[threading.Thread, float | None] = {}
        self._search_costs = deque([0.0, 0.0], maxlen=3)

    def start(self) -> None:
        """Only connections that Python opens are watched, as Ray, the store and NCCL use theirs even in a stuck job."""
        connect = socket.socket.connect

        @wraps(connect)
        def wrapper(connection: socket.socket, address: Any) -> None:
            self._connections[connection] = threading.current_thread(), b""
            connect(connection, address)

        if hasattr(socket, "TCP_INFO"):
            socket.socket.connect = wrapper  # type: ignore[method-assign, assignment]
        os.register_at_fork(before=self._note_fork)

    def seconds_at(self, stack: tuple[Frame, ...], now: float) -> float:
        """Returns how long it has been seen at this stack and at no other."""
        if stack != self._stack:
            self._stack, self._arrived = stack, now
        return now - self._arrived

    def forget(self) -> None:
        self.awaited = Awaited()

    def search(self, threads: Sequence[threading.Thread], now: float) -> None:
        """Renew `awaited` and `transfers`, unless that was done a moment ago."""
        if now < self._next_search:
            return
        began, before, seconds = time.thread_time(), self._cpu, now - self._searched
        self._cpu, self._searched = {thread: _cpu_time(thread) for thread in threads}, now
        if (self._cpu.get(self._thread) or 0.0) - (before.get(self._thread) or 0.0) > _BUSY * seconds:
            self.forget()
        else:
            woke = {thread for thread, cpu in self._cpu.items() if cpu is None or cpu != before.get(thread)}
            self._search({thread: frame for thread in threads if (frame := innermost(thread.ident))}, woke)
            self._search_costs.append(time.thread_time() - began)
        # One search may pay for a garbage collection, and a long pause after it would hide the rank's next wait.
        self._next_search = now + max(timeouts.SEARCH_INTERVAL, statistics.median(self._search_costs) / _SEARCH_SHARE)

    def _search(self, frames: Mapping[threading.Thread, FrameCopy], woke: set[threading.Thread]) -> None:
        search = Search(frames, lambda thread: thread in woke)
        try:
            found = search.awaited_by(self._thread)
            unawaited = frames.keys() - found.threads
            threads = frozenset(thread.native_id or 0 for thread in found.threads)
            forks = [(popen.pid, given) for popen, given in list(self._given_pipes.items()) if hasattr(popen, "pid")]
            unrelated = frozenset(pid for pid, given in forks if found.pipes and found.pipes.isdisjoint(given))
            self.awaited = Awaited(threads, frozenset(found.processes), frozenset(found.pipes), found.anyone, unrelated)
            if any(
                connection in found.sockets
                or (opener in found.threads and not any(search.can_reach(other, connection) for other in unawaited))
                for connection, opener in self._flowing()
            ):
                self.transfers += 1
        except Exception:  # Reading the user's objects, which change meanwhile, must never end the probe.
            self.awaited = Awaited(anyone=True)

    def _flowing(self) -> list[tuple[socket.socket, threading.Thread]]:
        """Returns the connections that have carried bytes since the last call, with the threads that opened them."""
        found = []  # The kernel leaves sockets out of a process's I/O counters, so each one is asked.
        for connection in filter(None, (reference() for reference in self._connections.keyrefs())):
            with suppress(OSError):  # It is closed, or is not TCP.
                counts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.stop)[_BYTE_COUNTS]
                opener, before = self._connections[connection]
                self._connections[connection] = opener, counts
                if before not in (b"", counts):
                    found.append((connection, opener))
        return found

    def _note_fork(self) -> None:
        """Remembers which pipes a forked process was given. It inherits all the others too, but cannot use them."""
        with suppress(Exception):  # Reading the user's objects must never spoil a fork.
            if (frame := sys._getframe(1)).f_code.co_name == "_launch":
                popen, process = frame.f_locals["self"], frame.f_locals["process_obj"]
                reached, _ = references.walk([process], 2 * references.DEPTH, process)
                self._given_pipes[popen] = references.pipes_among(reached.values())


def _cpu_time(thread: threading.Thread) -> float | None:
    """Linux derives a thread's clock from its id. `time.pthread_getcpuclockid` may crash once the thread has ended."""
    try:
        return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    except OSError:
        return None
