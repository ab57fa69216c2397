"""Puts off a request to stop, so that the job can save first."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from swift.ray import context
from swift.ray.context import StopRequest

_DUPLICATE_WINDOW = 0.05  # Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
_DRIVER_NOTICE = 3.0


@contextmanager
def deferring_signals(
    on_request: Callable[[int], None], numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM)
) -> Iterator[StopRequest]:
    """The first signal calls `on_request`, and takes effect when the block ends. A second one does at once."""
    request, arrivals = StopRequest(on_request), list[float]()
    on_main_thread = threading.current_thread() is threading.main_thread()

    def restore() -> None:
        context.current.stop_request = outer
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def on_signal(number: int, _: FrameType | None) -> None:
        arrivals.append(time.monotonic())
        if arrivals[-1] - arrivals[0] <= _DUPLICATE_WINDOW:
            request.make(number)
        else:
            request.withdraw()
            restore()
            signal.raise_signal(number)

    outer, context.current.stop_request = context.current.stop_request, request
    caught = [number for number in numbers if on_main_thread and signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, on_signal) for number in caught}
    try:
        yield request
    finally:
        restore()
        if request.number is not None:
            signal.raise_signal(request.number)


def block_sigterm() -> None:
    """A scheduler may send SIGTERM to all of a job's processes at once. Ray's must last until the ranks have saved.

    Every process that is started from here inherits this, and is ended with SIGKILL.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def unblock_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def survive_job_sigterm() -> None:
    """Lets a rank ignore a SIGTERM that the driver got too, so that it can save. Any other ends it as usual."""
    is_for_us_alone = threading.Event()

    def decide() -> None:
        if not context.interrupted():
            is_for_us_alone.set()
            os.kill(os.getpid(), signal.SIGTERM)

    def on_signal(number: int, _: FrameType | None) -> None:
        if is_for_us_alone.is_set() or os.getpid() != rank:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        (timer := threading.Timer(_DRIVER_NOTICE, decide)).daemon = True
        timer.start()

    rank = os.getpid()
    signal.signal(signal.SIGTERM, on_signal)


def pass_on(number: int) -> None:
    """Takes a signal that another of the job's processes got. It never counts as a second one, since all may get it."""
    if (request := context.current.stop_request) is not None:
        request.make(number)
    else:
        os.kill(os.getpid(), number)
