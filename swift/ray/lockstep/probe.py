"""The guard's thread inside a rank. It looks, writes snapshots, and never touches a collective."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from swift.ray import timeouts
from swift.ray.lockstep import stacks
from swift.ray.lockstep.recorder import Counters, Recorder
from swift.ray.lockstep.snapshot import Entries, GroupId, Raised, Snapshot
from swift.ray.lockstep.spool import Spool


class Probe:
    """Watches the thread that creates it."""

    def __init__(self, spool: Spool) -> None:
        self.recorder = Recorder()
        self.progress = 0
        self.note = ""
        self._spool = spool
        self._main = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="swift-probe", daemon=True)
        self._publishing, self._sending = threading.RLock(), threading.Lock()
        self._last = Snapshot()
        self._counters: Counters | None = None
        self._counters_since = time.monotonic()
        self._entries: Entries | None = None
        self._running = False
        self._turn = 0
        self._calls: list[str] = []
        self._began_ns = 0
        self._issued_before: dict[GroupId, int] = {}
        self._raised: Raised | None = None
        self._raised_in: tuple[int, str] | None = None  # An exception's id, and the calls that it first left.

    def start(self) -> None:
        self.publish()
        self._thread.start()

    def begin_step(self, turn: int, name: str) -> None:
        with self._publishing:
            self._turn, self._calls, self.note, self._running = turn, [name], "", True
            self._began_ns, self._entries = time.time_ns(), None
            self._counters_since = time.monotonic()

    def end_step(self) -> Snapshot:
        with self._publishing:
            self._running = False
            snapshot = self.publish(with_entries=self._raised is not None)
            self._issued_before = self._counters.issued if self._counters else {}
        return snapshot

    def fail(self, error: BaseException) -> Raised:
        self._raised = stacks.describe_error(error)
        if self._raised_in is not None and self._raised_in[0] == id(error):
            self._calls = [self._raised_in[1]]
        return self._raised

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        if threading.get_ident() != self._main:
            yield
            return
        self._calls.append(name)
        try:
            yield
        except BaseException as error:
            if self._raised_in is None or self._raised_in[0] != id(error):
                self._raised_in = id(error), " > ".join(self._calls)
            raise
        else:
            self._raised_in = None
        finally:
            self._calls.pop()

    def send(self, payload: bytes) -> None:
        with self._sending:
            self._spool.append_message(payload)
        self.progress += 1

    def publish(self, with_entries: bool = False) -> Snapshot:
        with self._publishing:
            snapshot = self._look(with_entries)
            with suppress(OSError):  # A full disk must not stop the step; its outcome carries the snapshot too.
                if snapshot == self._last and self._last.serial:
                    self._spool.beat()
                else:
                    self._last = replace(snapshot, serial=snapshot.serial + 1)
                    self._spool.write_snapshot(self._last)
            return self._last

    def _watch(self) -> None:
        while True:
            time.sleep(timeouts.PROBE_INTERVAL)
            self.publish()

    def _look(self, with_entries: bool) -> Snapshot:
        counters, now = self.recorder.counters(), time.monotonic()
        if counters != self._counters:
            self._counters, self._counters_since, self._entries = counters, now, None
        # A rank that is computing would pay for the slow reading, so it is asked much later than one at rest.
        at_rest = bool(counters.unfinished) or not self._running
        patience = timeouts.ENTRIES_WHEN_WAITING if at_rest else timeouts.ENTRIES_WHEN_QUIET
        if with_entries or (self._entries is None and now - self._counters_since >= patience):
            self._entries = self.recorder.entries(self._began_ns)

        stack = stacks.from_frame(sys._current_frames().get(self._main)) if self._running else ()
        return Snapshot(
            serial=self._last.serial,
            turn=self._turn,
            step=" > ".join(self._calls),
            note=str(self.note),
            stack=stack,
            waiting=stacks.waiting_in(stack),
            moves=counters.moves + self.progress,
            unfinished=counters.unfinished,
            issued={group: count - self._issued_before.get(group, 0) for group, count in counters.issued.items()},
            members=dict(self.recorder.members),
            meetings=self.recorder.meetings(),
            entries=self._entries,
            threads=tuple(t.native_id for t in threading.enumerate() if t is not self._thread and t.native_id),
            raised=self._raised,
            handling=self._handling() if self._running and self._entries else None,
        )

    def _handling(self) -> Raised | None:
        """The exception that the main thread is in the middle of, as in a `finally` that blocks."""
        handled: object = sys._current_exceptions().get(self._main)
        error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
        return replace(stacks.describe_error(error), at=0.0) if isinstance(error, Exception) else None
