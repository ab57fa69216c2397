"""Reads what another thread's frame is in the middle of: its statement, its loop, and the objects that they name.

This reveals waits that leave no frame of their own, such as the call into C++ that waits for an asynchronous operation.
None of the user's code is run, and no source is needed.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType, MethodType

Instructions = Sequence[dis.Instruction]

ATTRIBUTES = ("LOAD_METHOD", "LOAD_ATTR")
_VARIABLES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_MISSING = object()
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ASKS_A_HANDLE = {"is_completed", "done", "query"}
_CLOCKS = {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "process_time", "thread_time", "now"}
_FRAMES = 3  # A loop's condition may be a helper that calls another.


@lru_cache(maxsize=512)
def instructions(code: CodeType) -> Instructions:
    return tuple(dis.get_instructions(code))


@lru_cache(maxsize=256)
def statement(code: CodeType, offset: int) -> Instructions:
    """Returns the instructions on the lines of the call that is under way."""
    current = [one for one in instructions(code) if one.offset <= offset][-1:]
    if not current or not (span := current[0].positions) or span.lineno is None:
        return ()
    return tuple(one for one in instructions(code) if span.lineno <= line_of(one) <= (span.end_lineno or span.lineno))


@lru_cache(maxsize=256)
def loop(code: CodeType, offset: int) -> Instructions:
    """Returns the instructions of the innermost loop around an offset, or none."""
    everything = instructions(code)
    spans = [(one.argval, one.offset) for one in everything if "JUMP_BACKWARD" in one.opname]
    if not (spans := [(first, last) for first, last in spans if first <= offset <= last]):
        return ()
    first, last = min(spans, key=lambda span: span[1] - span[0])
    return tuple(one for one in everything if first <= one.offset <= last)


def line_of(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def names(among: Iterable[dis.Instruction]) -> set[str]:
    """Returns the variables and attributes that are read."""
    return {name for one in among if one.opname.startswith(_VARIABLES + ATTRIBUTES) for name in _names_of(one)}


def paths(among: Iterable[dis.Instruction], scope: Mapping[str, object]) -> Iterator[list[object]]:
    """Returns the objects along each dotted name: `self.queue.get` gives `self`, the queue and a method."""
    path: list[object] = []
    for one in among:
        if one.opname == "EXTENDED_ARG":
            continue
        if one.opname in ATTRIBUTES and path:
            value = inspect.getattr_static(path[-1], one.argval, _MISSING)
            if value is not _MISSING and value is not inspect.getattr_static(type(path[-1]), one.argval, _MISSING):
                path.append(value)
                continue
            if type(value) is FunctionType:
                path.append(MethodType(value, path[-1]))
        if path:
            yield path
        path = []
        for name in _names_of(one) if one.opname.startswith(_VARIABLES) else ():
            if path:
                yield path
            path = [scope[name]] if name in scope else []
    if path:
        yield path


@lru_cache(maxsize=256)
def unread_variables(code: CodeType) -> frozenset[str]:
    """Returns the variables that are only assigned, as one is that keeps a guard alive until its function returns."""
    return frozenset(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]) - names(instructions(code))


def _names_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """Since Python 3.13 one instruction may load two variables."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def on_handle(code: CodeType, offset: int) -> bool:
    """Returns whether the innermost frame is in `work.wait()`, or in a loop that only polls `is_completed`."""
    return ("wait" in code.co_names or "is_completed" in code.co_names) and _on_handle(code, offset)


def spins(places: Iterable[tuple[CodeType, int]]) -> bool:
    """Returns whether a thread is in a `while` loop that asks a handle, or that does nothing but test its condition.

    That is weaker evidence than `on_handle`, and holds only for a rank with an unfinished collective.
    """
    return any(_spins(code, offset) for code, offset in islice(places, _FRAMES))


def sleeps(code: CodeType, offset: int) -> bool:
    return "sleep" in names(statement(code, offset))


@lru_cache(maxsize=256)
def _on_handle(code: CodeType, offset: int) -> bool:
    so_far = [one for one in instructions(code) if one.offset <= offset]
    return _calls_wait(so_far) or _polls(loop(code, offset))


def _calls_wait(so_far: list[dis.Instruction]) -> bool:
    if not so_far or so_far[-1].opname not in (*_CALLS, "PRECALL"):
        return False
    # A call starts in the source where its callee does, and its arguments start later.
    callee = [one for one in so_far if one.opname.startswith("LOAD") and _start(one) == _start(so_far[-1])]
    is_method = bool(callee) and callee[-1].opname in ATTRIBUTES
    return is_method and callee[-1].argval == "wait" and callee[0].argval != "os"


def _polls(around: Instructions) -> bool:
    attributes = [one.argval for one in around if one.opname in ATTRIBUTES]
    asked = [name for name in attributes if name in ("is_completed", "sleep")]
    return "is_completed" in asked and len(asked) == sum(one.opname in _CALLS for one in around)


@lru_cache(maxsize=256)
def _spins(code: CodeType, offset: int) -> bool:
    around = loop(code, offset)
    if not around or any(one.opname == "FOR_ITER" for one in around):
        return False
    if any(one.opname in ATTRIBUTES and one.argval in _ASKS_A_HANDLE for one in around):
        return True
    # Python tests a `while` loop's condition at its end, under the first line's number.
    header = line_of(around[-1])
    condition = names(one for one in around if line_of(one) == header)
    body = names(one for one in around if line_of(one) != header)
    return bool(condition) and not condition & _CLOCKS and "sleep" not in condition and body <= {"time", "sleep"}


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
