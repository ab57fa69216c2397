"""The guard's thread inside a rank. It looks, writes snapshots, and never touches a collective."""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import wraps
from typing import Any

from swift.ray import timeouts
from swift.ray.lockstep import stacks
from swift.ray.lockstep.observe import bytecode, exception_escape, frames
from swift.ray.lockstep.observe.flight_recorder import Counters, Recorder
from swift.ray.lockstep.observe.frames import FrameCopy
from swift.ray.lockstep.observe.main_thread import MainThread
from swift.ray.lockstep.observe.rank_mailbox import HEARTBEAT, RankMailbox
from swift.ray.lockstep.snapshot import Entries, Frame, GroupId, Helper, Raised, Snapshot, Wait

_ENTRY_CHECK_SHARE = 0.002  # Reading the entries after healthy steps may take this share of a rank's time.
_REFRESH_SHARE = 0.01  # Reading NCCL's entries again may take this share of a quiet rank's time.
_FEW_RANKS = 64  # Up to this many ranks, the whole ring is compared at a script's end.


class RankProbe:
    """Watches the thread that creates it."""

    def __init__(self, mailbox: RankMailbox) -> None:
        self.recorder = Recorder()
        self.progress = 0
        self.exit_stack: tuple[Frame, ...] = ()  # A script called `sys.exit` here.
        self._notes: dict[threading.Thread, str] = {}
        self.mailbox = mailbox
        self._pid, self._main, self._main_thread = os.getpid(), threading.get_ident(), threading.current_thread()
        self._tracker = MainThread(self._main_thread)
        loops = self._watch, self._send_heartbeats
        self._threads = [threading.Thread(target=loop, name="swift-probe", daemon=True) for loop in loops]
        self._publishing, self._sending = threading.RLock(), threading.Lock()
        self._last = Snapshot()
        self._counters: Counters | None = None
        self._counters_since = time.monotonic()
        self._collectives: dict[GroupId, int] = {}
        self._entries: Entries | None = None
        self._next_entry_check = self._next_refresh = 0.0
        self._running = self._ended = False
        self._turn = 0
        self._calls: list[str] = []
        self._began_ns = 0
        self._issued_before: dict[GroupId, int] = {}
        self._raised: Raised | None = None
        self._raised_in: tuple[int, str] | None = None  # It holds an exception's id and the calls it was raised in.
        # This holds the exception that is being handled, when it was first seen, and the count of collectives then.
        self._handled: tuple[tuple[int, type], float, int] | None = None

    def start(self) -> None:
        self._tracker.start()
        self.publish()
        for thread in self._threads:
            thread.start()
        # These calls end a process at once, so a last snapshot is written before them.
        os._exit = self._publishing_first(os._exit, lambda *_: True)
        os.kill = self._publishing_first(os.kill, lambda pid=0, number=0: bool(pid == self._pid and number))

    def stop(self) -> None:
        """Write a script's last snapshot. No later one may be under way in torch while Python shuts down."""
        if os.getpid() == self._pid:
            with self._publishing:
                self._running, self._ended = False, True
                self.publish(with_entries=True)

    def note(self, text: str) -> None:
        self._notes[threading.current_thread()] = text

    def begin_step(self, turn: int, name: str) -> None:
        with self._publishing:
            self._turn, self._calls, self._running = turn, [name], True
            self._began_ns, self._entries = time.time_ns(), None
            self._counters_since = time.monotonic()
            self.note("")

    def end_step(self) -> Snapshot:
        with self._publishing:
            self._running = False
            # gloo completes some mismatches in silence, so the entries are compared as often as is cheap.
            snapshot = self.publish(with_entries=self._raised is not None or time.monotonic() >= self._next_entry_check)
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
            self.mailbox.append_message(payload)
        self.progress += 1

    def publish(self, with_entries: bool = False) -> Snapshot:
        if os.getpid() != self._pid:  # A forked child is not the rank, and its copy of the lock may be taken.
            return self._last
        with self._publishing:
            with frames.no_collection():
                snapshot = self._look(with_entries)
            with suppress(OSError):  # A full disk must not stop the step; its outcome carries the snapshot too.
                if snapshot == self._last and self._last.serial:
                    self.mailbox.touch_snapshot()
                else:
                    self._last = replace(snapshot, serial=snapshot.serial + 1)
                    self.mailbox.write_snapshot(self._last)
            return self._last

    def _publishing_first(self, call: Callable[..., Any], ends_us: Callable[..., bool]) -> Any:
        @wraps(call)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if ends_us(*args[:2]):
                self.publish(with_entries=True)
            return call(*args, **kwargs)

        return wrapper

    def _watch(self) -> None:
        while not self._ended:
            time.sleep(timeouts.PROBE_INTERVAL)
            with self._publishing:
                if not self._ended:
                    self.publish()

    def _send_heartbeats(self) -> None:
        """A heartbeat needs the GIL only once, so it goes on while the GIL is busy, and stops while it is held."""
        with open(self.mailbox.heartbeat, "r+b") as file, mmap.mmap(file.fileno(), HEARTBEAT.size) as memory:
            while True:
                memory[:] = HEARTBEAT.pack(time.monotonic())
                time.sleep(timeouts.SILENT / 6)

    def _look(self, with_entries: bool) -> Snapshot:
        counters, now = self.recorder.counters(), time.monotonic()
        if counters != self._counters:
            self._counters, self._counters_since, self._entries = counters, now, None
            self._collectives |= counters.issued
        frame = frames.innermost(self._main) if self._running else None
        stack = (frame and frame.stack()) or self.exit_stack
        on_same_line = self._tracker.seconds_at(stack, now) >= timeouts.SAME_LINE
        leaving = self._leaving(frame)
        if with_entries or self._entries_due(counters, now, leaving, on_same_line):
            self._read_entries(now)
        unfinished = self._entries.unfinished if self._entries else counters.unfinished
        waiting = None if leaving or frame is None else _waiting(frame, stack, counters, bool(unfinished))

        others = [thread for thread in threading.enumerate() if thread not in self._threads]
        if frame and not waiting and now - self._counters_since >= timeouts.SEARCH_INTERVAL:
            self._tracker.search(others, now)
        else:
            self._tracker.forget()
        # A native thread that runs Python code, as autograd's does, gets a dummy in `threading`.
        python_threads = [thread for thread in others if type(thread).__name__ != "_DummyThread"]
        is_elsewhere = (
            frame is None or not on_same_line or stacks.idling(stack) or bytecode.sleeps(frame.code, frame.offset)
        )
        return Snapshot(
            serial=self._last.serial,
            turn=self._turn,
            step=" > ".join(self._calls),
            note=str(self._notes.get(self._main_thread, "")),
            stack=stack,
            waiting=waiting,
            moves=counters.moves + self.progress,
            unfinished=unfinished,
            issued={group: count - self._issued_before.get(group, 0) for group, count in counters.issued.items()},
            members=dict(self.recorder.members),
            rendezvous_counts=self.recorder.rendezvous_counts(),
            entries=self._entries,
            threads=tuple(thread.native_id or 0 for thread in python_threads if thread is not self._main_thread),
            helpers=self._helpers(others, idle=stacks.idling(stack)),
            collectives=sum(self._collectives.values()),
            left=waiting != "rendezvous" and (leaving or self.recorder.left()),
            ended=self._ended,
            raised=self._raised,
            handling=self._handling(frame, now) if frame and not self._raised else None,
            awaited=self._tracker.awaited,
            transfers=self._tracker.transfers,
            overlapping=bool(unfinished) and is_elsewhere,
        )

    def _entries_due(self, counters: Counters, now: float, leaving: bool, on_same_line: bool) -> bool:
        on_nccl = any(group.backend == "nccl" for group in counters.issued)
        if self._entries is not None:
            return on_nccl and self._running and now >= self._next_refresh
        # A rank that is computing would pay for the slow reading, so it is asked much later than one at rest.
        at_rest = bool(counters.unfinished) or not self._running or leaving or self.recorder.left()
        at_rest |= on_nccl and on_same_line  # NCCL's counters miss a new communicator, and some receives.
        return now - self._counters_since >= (timeouts.ENTRIES_WHEN_WAITING if at_rest else timeouts.ENTRIES_WHEN_QUIET)

    def _read_entries(self, now: float) -> None:
        whole_ring = self._ended and int(os.environ.get("WORLD_SIZE") or 1) <= _FEW_RANKS
        began = time.thread_time()
        self._entries = self.recorder.entries(self._began_ns, whole_ring)
        cost = time.thread_time() - began
        self._next_entry_check = now + (cost / _ENTRY_CHECK_SHARE if cost > 0.001 else 0.0)
        # With an operation under way the rank is most likely waiting, and a timeout must be seen promptly.
        self._next_refresh = now + max(timeouts.ENTRIES_AGAIN, 0 if self._entries.unfinished else cost / _REFRESH_SHARE)

    def _leaving(self, frame: FrameCopy | None) -> bool:
        """Returns whether it is destroying the default group. On NCCL that blocks while its peers are busy."""
        inside = (one.variables() for one in (frame.outwards() if frame else ()) if stacks.destroys_a_group(one.code))
        return any("group" in variables and self.recorder.is_default(variables["group"]) for variables in inside)

    def _helpers(self, threads: list[threading.Thread], idle: bool) -> tuple[Helper, ...]:
        """Returns the side threads that have a note, and those that an `idle` main thread may be waiting for."""
        for thread in [thread for thread in list(self._notes) if not thread.is_alive()]:
            del self._notes[thread]
        helpers, ids = [], self._tracker.awaited.threads
        anyone = self._tracker.awaited.anyone and len(ids) == 1  # Only the main thread itself was found.
        for thread in threads:
            note = str(self._notes.get(thread, ""))
            is_awaited = idle and (anyone or thread.native_id in ids)
            if thread is not self._main_thread and (note or is_awaited):
                stack = place.stack() if (place := frames.innermost(thread.ident)) else ()
                if note or (not stacks.idling(stack) and any(not frame.library for frame in stack)):
                    helpers.append(Helper(f"thread {thread.name}", note, stack))
        return tuple(sorted(helpers, key=lambda helper: not helper.note))

    def _handling(self, frame: FrameCopy, now: float) -> Raised | None:
        """Returns the exception that the main thread has been handling for a while, as in a `finally` that blocks."""
        key, count = frames.handled_identity(self._main), sum(self._collectives.values())
        if not issubclass(key[1], (Exception, SystemExit)):
            self._handled = None
            return None
        if self._handled is None or self._handled[0] != key:
            self._handled = key, now, count
        _, since, count_then = self._handled
        # A script that goes on issuing collectives inside `except` has recovered.
        if now - since < timeouts.SETTLE or count > count_then + 1:
            return None
        error = frames.handled_exception(self._main)
        if error is None or id(error) != key[0] or (isinstance(error, SystemExit) and not error.code):
            return None
        with suppress(Exception):  # Reading the user's objects must never end the probe.
            fatal = now - since >= timeouts.CLEAN_UP and exception_escape.escapes(error, frame)
            return replace(stacks.describe_error(error), at=0.0, fatal=fatal)
        return None


def _waiting(frame: FrameCopy, stack: tuple[Frame, ...], counters: Counters, unfinished: bool) -> Wait | None:
    may_be_on_handle = counters.issued and not stacks.idling(stack)
    places = ((one.code, one.offset) for one in frame.outwards())
    on_handle = may_be_on_handle and (
        bytecode.on_handle(frame.code, frame.offset) or (unfinished and bytecode.spins(places))
    )
    return stacks.waiting_in(stack) or ("handle" if on_handle else None)
