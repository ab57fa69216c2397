"""Limits a chat template's run time. It is untrusted code, and Jinja's sandbox sets no such limit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from jinja2.exceptions import SecurityError, TemplateSyntaxError

from swift.config.errors import UsageError

TEMPLATE_SECONDS = 10.0


@contextmanager
def sandboxed() -> Iterator[None]:
    """An error in the template itself stops the job, since no row is to blame for it."""
    timed = threading.current_thread() is threading.main_thread()
    if timed:
        # The timer counts CPU time, so that neither a busy machine nor another user of SIGALRM interferes.
        earlier = signal.signal(signal.SIGVTALRM, _too_slow)
        signal.setitimer(signal.ITIMER_VIRTUAL, TEMPLATE_SECONDS)
    try:
        yield
    except SecurityError as error:
        raise UsageError(f"The chat template is refused: it reaches outside its sandbox ({error})") from None
    except TemplateSyntaxError as error:
        raise UsageError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
    finally:
        if timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, earlier)


def _too_slow(number: int, frame: FrameType | None) -> None:
    raise UsageError(f"The chat template has run for {TEMPLATE_SECONDS:g} s on one row. Give another --chat_template.")
