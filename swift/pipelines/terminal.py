"""Keeps the terminal for our own output, and sends what libraries print to a log file."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.text import Text

from swift.config.errors import SwiftError
from swift.system.text import printable


class Terminal(logging.Handler):
    """While it is open, the package's warnings are shown as notices, each once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._stack = ExitStack()
        self._said: set[str] = set()
        self.out = self._console(sys.stdout)
        self.err = self._console(sys.stderr)

    def __enter__(self) -> "Terminal":
        logger = logging.getLogger("swift")
        logger.addHandler(self)
        self._stack.callback(logger.removeHandler, self)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def emit(self, record: logging.LogRecord) -> None:
        self.notice(record.getMessage())

    def notice(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            # On a terminal, going through the progress bar's console keeps the bar whole.
            console = self.out if self.out.is_terminal and self.err.is_terminal else self.err
            console.print(f"note: {printable(text)}", style="yellow")

    def line(self, label: str, text: str | Text) -> None:
        self.out.print(Text.assemble((f"{label:<11}", "bold"), printable(text) if isinstance(text, str) else text))

    @contextmanager
    def divert(self, log: Path) -> Iterator[None]:
        """Also catches what C++ writes to the file descriptors."""
        log.parent.mkdir(exist_ok=True)
        with ExitStack() as stack:
            # Libraries keep the stream that they find at import, so it has to outlive this block.
            for stream, descriptor in (sys.stdout, 1), (sys.stderr, 2):
                stream.flush()
                stack.enter_context(_pointed_at(descriptor, log))
                stack.callback(stream.flush)
            stack.enter_context(redirect_stdout(sys.__stdout__))
            stack.enter_context(redirect_stderr(sys.__stderr__))
            try:
                yield
            except SwiftError:
                print(printable(traceback.format_exc()), file=sys.stderr)
                raise

    def _console(self, stream: TextIO) -> Console:
        with suppress(OSError, AttributeError):  # A notebook's or a test's stream has no descriptor.
            if stream.fileno() in (1, 2):
                own = os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace")
                stream = self._stack.enter_context(own)
        # Data is shown as it is, never as markup.
        return Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def _pointed_at(descriptor: int, log: Path) -> Iterator[None]:
    original = os.dup(descriptor)
    try:
        with log.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
