"""Names the line of a user's plug-in in an error message."""

import inspect
import sysconfig
from pathlib import Path
from traceback import walk_tb
from typing import Any

from swift.config.errors import first_line

_LIBRARIES = (Path(__file__).parents[1], *map(Path, map(sysconfig.get_path, ("stdlib", "purelib"))))


def failure(error: BaseException) -> str:
    """The error, with the last line on its way that belongs to no library."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    own = [f" ({file}:{line})" for file, line in places if not _is_library(file)]
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}{own[-1] if own else ''}"


def defined_at(function: Any) -> str:
    """Where a function, a method or a callable object's `__call__` begins, as `file:line`."""
    routine = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(routine, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(function).__name__


def accepts(function: Any, *arguments: object, **keywords: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _is_library(file: str) -> bool:
    return file.startswith("<frozen") or any(map(Path(file).is_relative_to, _LIBRARIES))
