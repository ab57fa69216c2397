"""Recognises a wait for an asynchronous operation, which is a call into C++ and so leaves no frame of its own."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

_ATTRIBUTES = ("LOAD_METHOD", "LOAD_ATTR")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def on_handle(frame: FrameType) -> bool:
    """Whether the innermost frame is in `work.wait()`, or in a loop that only asks `work.is_completed()`."""
    code = frame.f_code
    return ("wait" in code.co_names or "is_completed" in code.co_names) and _on_handle(code, frame.f_lasti)


@lru_cache(maxsize=256)
def _on_handle(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    return _calls_wait([i for i in instructions if i.offset <= offset]) or _polls(instructions, offset)


def _calls_wait(so_far: list[dis.Instruction]) -> bool:
    if not so_far or so_far[-1].opname not in (*_CALLS, "PRECALL"):
        return False
    # A call starts in the source where its callee does, and its arguments start later.
    callee = [i for i in so_far if i.opname.startswith("LOAD") and _start(i) == _start(so_far[-1])]
    return (
        bool(callee) and callee[-1].opname in _ATTRIBUTES and callee[-1].argval == "wait" and callee[0].argval != "os"
    )


def _polls(instructions: list[dis.Instruction], offset: int) -> bool:
    loops = [
        (i.argval, i.offset) for i in instructions if "JUMP_BACKWARD" in i.opname and i.argval <= offset <= i.offset
    ]
    if not loops:
        return False
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])
    body = [i for i in instructions if first <= i.offset <= last]
    asked = [i.argval for i in body if i.opname in _ATTRIBUTES and i.argval in ("is_completed", "sleep")]
    return "is_completed" in asked and len(asked) == sum(i.opname in _CALLS for i in body)


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
