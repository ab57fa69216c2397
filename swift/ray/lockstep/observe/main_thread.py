"""Follows a rank's main thread from one look to the next: whether it stays in one place, and what it waits for."""

import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType

from swift.ray import timeouts
from swift.ray.lockstep.observe.awaited import Search
from swift.ray.lockstep.observe.forks import Forks
from swift.ray.lockstep.observe.sockets import Traffic
from swift.ray.lockstep.snapshot import Awaited, Frame

_BUSY = 0.5  # A thread that uses this share of a core is waiting for nobody.
_SEARCH_SHARE = 0.01  # The share of a rank's time that searches may take.


class MainThread:
    def __init__(self, thread: threading.Thread) -> None:
        self.awaited = Awaited()
        self.transfers = 0  # This grows while a connection that it waits for carries bytes.
        self._thread, self._traffic, self._forks = thread, Traffic(), Forks()
        self._stack: tuple[Frame, ...] = ()
        self._arrived = self._searched = self._next_search = 0.0
        self._cpu: dict[threading.Thread, float | None] = {}

    def start(self) -> None:
        self._traffic.watch()
        self._forks.watch()

    def seconds_at(self, stack: tuple[Frame, ...], now: float) -> float:
        """Returns how long it has been seen at this stack and at no other."""
        if stack != self._stack:
            self._stack, self._arrived = stack, now
        return now - self._arrived

    def forget(self) -> None:
        self.awaited = Awaited()

    def search(self, threads: Sequence[threading.Thread], frames: Mapping[int, FrameType], now: float) -> None:
        """Renew `awaited` and `transfers`, unless that was done a moment ago."""
        if now < self._next_search:
            return
        began, before, seconds = time.thread_time(), self._cpu, now - self._searched
        self._cpu, self._searched = {thread: _cpu_time(thread) for thread in threads}, now
        if (self._cpu.get(self._thread) or 0.0) - (before.get(self._thread) or 0.0) > _BUSY * seconds:
            self.forget()
        else:
            self._search({thread: frame for thread in threads if (frame := frames.get(thread.ident or 0))}, before)
        self._next_search = now + max(timeouts.SEARCH_INTERVAL, (time.thread_time() - began) / _SEARCH_SHARE)

    def _search(
        self, frames: Mapping[threading.Thread, FrameType], cpu_before: Mapping[threading.Thread, float | None]
    ) -> None:
        search = Search(frames, lambda thread: self._cpu[thread] is None or self._cpu[thread] != cpu_before.get(thread))
        try:
            found = search.awaited_by(self._thread)
            unawaited = frames.keys() - found.threads
            threads = frozenset(thread.native_id or 0 for thread in found.threads)
            unrelated = self._forks.unrelated_to(found.pipes)
            self.awaited = Awaited(threads, frozenset(found.processes), frozenset(found.pipes), found.anyone, unrelated)
            if any(
                connection in found.sockets
                or (opener in found.threads and not any(search.can_reach(other, connection) for other in unawaited))
                for connection, opener in self._traffic.flowing()
            ):
                self.transfers += 1
        except Exception:  # Reading the user's objects, which change meanwhile, must never end the probe.
            self.awaited = Awaited(anyone=True)


def _cpu_time(thread: threading.Thread) -> float | None:
    """Linux derives a thread's clock from its id. `time.pthread_getcpuclockid` may crash once the thread has ended."""
    try:
        return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    except OSError:
        return None
