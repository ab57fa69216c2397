"""Shows how far a long part of an export has come: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from swift.pipelines.terminal import Terminal

T = TypeVar("T")

_REPORT_EVERY = 10.0


@contextmanager
def progress(terminal: Terminal, label: str, total: int, unit: str) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each unit."""
    columns = f"{label:<10}", MofNCompleteColumn(), unit, BarColumn(20), TimeElapsedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=terminal.out, transient=True, redirect_stdout=False, redirect_stderr=False)
    task, reported = bar.add_task("", total=total), time.monotonic()

    def advance() -> None:
        nonlocal reported
        bar.advance(task)
        if not terminal.out.is_terminal and time.monotonic() > reported + _REPORT_EVERY:
            terminal.line(label, f"{bar.tasks[0].completed:,.0f} of {total:,} {unit}")
            reported = time.monotonic()

    with bar if terminal.out.is_terminal else nullcontext():
        yield advance


def with_progress(terminal: Terminal, label: str, items: Collection[T], unit: str) -> Iterator[T]:
    with progress(terminal, label, len(items), unit) as advance:
        for item in items:
            yield item
            advance()
