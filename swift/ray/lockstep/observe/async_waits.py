"""Recognises a wait for an asynchronous operation, which is a call into C++ and so leaves no frame of its own."""

import dis
import traceback
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

from swift.ray.lockstep.observe import bytecode

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ASKS_A_HANDLE = {"is_completed", "done", "query"}
_CLOCKS = {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "process_time", "thread_time", "now"}
_FRAMES = 3  # A loop's condition may be a helper that calls another.


def on_handle(frame: FrameType) -> bool:
    """Returns whether the innermost frame is in `work.wait()`, or in a loop that only polls `is_completed`."""
    code = frame.f_code
    return ("wait" in code.co_names or "is_completed" in code.co_names) and _on_handle(code, frame.f_lasti)


def spins(frame: FrameType) -> bool:
    """Returns whether a thread is in a `while` loop that asks a handle, or that does nothing but test its condition.

    That is weaker evidence than `on_handle`, and holds only for a rank with an unfinished collective.
    """
    frames = islice(traceback.walk_stack(frame), _FRAMES)
    return any(_spins(outer.f_code, outer.f_lasti) for outer, _ in frames)


def sleeps(frame: FrameType) -> bool:
    return "sleep" in bytecode.names(bytecode.statement(frame.f_code, frame.f_lasti))


@lru_cache(maxsize=256)
def _on_handle(code: CodeType, offset: int) -> bool:
    so_far = [one for one in bytecode.instructions(code) if one.offset <= offset]
    return _calls_wait(so_far) or _polls(bytecode.loop(code, offset))


def _calls_wait(so_far: list[dis.Instruction]) -> bool:
    if not so_far or so_far[-1].opname not in (*_CALLS, "PRECALL"):
        return False
    # A call starts in the source where its callee does, and its arguments start later.
    callee = [one for one in so_far if one.opname.startswith("LOAD") and _start(one) == _start(so_far[-1])]
    is_method = bool(callee) and callee[-1].opname in bytecode.ATTRIBUTES
    return is_method and callee[-1].argval == "wait" and callee[0].argval != "os"


def _polls(loop: bytecode.Instructions) -> bool:
    attributes = [one.argval for one in loop if one.opname in bytecode.ATTRIBUTES]
    asked = [name for name in attributes if name in ("is_completed", "sleep")]
    return "is_completed" in asked and len(asked) == sum(one.opname in _CALLS for one in loop)


@lru_cache(maxsize=256)
def _spins(code: CodeType, offset: int) -> bool:
    loop = bytecode.loop(code, offset)
    if not loop or any(one.opname == "FOR_ITER" for one in loop):
        return False
    if any(one.opname in bytecode.ATTRIBUTES and one.argval in _ASKS_A_HANDLE for one in loop):
        return True
    # Python tests a `while` loop's condition at its end, under the first line's number.
    header = bytecode.line_of(loop[-1])
    condition = bytecode.names(one for one in loop if bytecode.line_of(one) == header)
    body = bytecode.names(one for one in loop if bytecode.line_of(one) != header)
    return bool(condition) and not condition & _CLOCKS and "sleep" not in condition and body <= {"time", "sleep"}


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
