"""Copies another thread's frames without ever holding one while that thread runs.

A frame that is held past its return keeps its variables, and the holder's thread then frees them. Some of torch's
variables are guards whose destructor resets their own thread's dispatcher, in the middle of whatever it does by then.

Python switches threads only after a call and at the end of a loop's body. So live frames pass only through iterators
that are written in C, and through statements with neither.
"""

import ctypes
import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, itemgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

from swift.ray.lockstep import stacks
from swift.ray.lockstep.observe import bytecode
from swift.ray.lockstep.snapshot import Frame

_COPIED = attrgetter("f_code", "f_lasti", "f_lineno", "f_globals", "f_builtins")
_OUR_REFERENCES = 3  # The frame, our own list and `getrefcount`'s argument refer to a frame's variables.
_mark_as_written = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))


@dataclass(frozen=True, eq=False)
class FrameCopy:
    code: CodeType
    offset: int
    line: int | None
    globals: dict[str, Any]
    builtins: dict[str, Any]
    thread: int
    live_id: int
    caller: "FrameCopy | None"

    def outwards(self) -> Iterator["FrameCopy"]:
        frame: FrameCopy | None = self
        while frame is not None:
            yield frame
            frame = frame.caller

    def stack(self) -> tuple[Frame, ...]:
        return stacks.from_places((one.code.co_filename, one.line or 0, one.code.co_name) for one in self.outwards())

    def variables(self) -> dict[str, object]:
        """Returns the arguments and the variables that the code reads, or nothing if the frame has returned."""
        found: dict[str, object] = {}
        live: list[FrameType] = []
        own: list[Any] = []
        dropping = map(found.pop, bytecode.unread_variables(self.code), repeat(None))
        counting = map(sys.getrefcount, own)
        # A profile hook would write the emptied variables back into the frame, unless told that this has been done.
        emptying = chain(map(dict.clear, own), map(_mark_as_written, live, [0]))
        # Before Python 3.13 `f_locals` is a copy that the frame keeps, and it would keep deleted tensors alive.
        is_copy = sys.version_info < (3, 13) and self.code.co_flags & inspect.CO_OPTIMIZED

        live += compress(_live_frames(self.thread), map(self.live_id.__eq__, map(id, _live_frames(self.thread))))
        if live and live[0].f_code is self.code:
            own += [live[0].f_locals]
            found |= own[0]
            if is_copy and live[0].f_trace is None and [*counting] <= [_OUR_REFERENCES]:
                own += [*emptying]
            own += dropping
        del live[:], own[:]
        return found


def innermost(thread: int | None) -> FrameCopy | None:
    """Returns a thread's innermost frame, or None if it has ended."""
    if thread is None:
        return None
    copy = None
    for copied, live_id in [*zip(map(_COPIED, _live_frames(thread)), map(id, _live_frames(thread)), strict=True)][::-1]:
        code, offset, line, in_module, built_in = copied
        copy = FrameCopy(code, offset, line, in_module, built_in, thread, live_id, copy)
    return copy


def handled_exception(thread: int) -> BaseException | None:
    """An exception holds frames, so ask for it only once `handled_identity` has shown that the thread stays put."""
    return next(_live_exception(thread))  # type: ignore[no-any-return]


def handled_identity(thread: int) -> tuple[int, type]:
    """Returns the id and the class of the exception that a thread is handling, or those of None."""
    (identity,) = zip(map(id, _live_exception(thread)), map(type, _live_exception(thread)), strict=True)
    return identity


@contextmanager
def no_collection() -> Iterator[None]:
    """Suspends garbage collection, as any look at another thread's frames must.

    Python 3.11 may collect garbage in the middle of making a frame object. Freeing a tensor then lets the other thread
    run on, and the process crashes or deadlocks. `gc.disable` is left to the scripts that switch it themselves.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == 0:
            gc.set_threshold(*thresholds)


def _live_frames(thread: int) -> Iterator[Any]:
    """Yields frames from the innermost outwards. It looks at the thread only once it is iterated."""
    first = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    return takewhile(bool, accumulate(chain(first, repeat("f_back")), getattr))


def _live_exception(thread: int) -> Iterator[Any]:
    found = map(itemgetter(thread), starmap(sys._current_exceptions, [()]))
    return found if sys.version_info >= (3, 12) else map(itemgetter(1), found)
