"""What the guard foresees for an exception that is being handled, against what Python then does."""

import contextlib
import runpy
import sys
import textwrap
import threading
import time

import pytest

from swift.ray.lockstep.observe import bytecode, exception_escape, frames

INNER = {
    "finally": "try: fail()\nfinally:\n    pause()",
    "finally-returns": "try: fail()\nfinally:\n    pause()\n    return",
    "reraise": "try: fail()\nexcept ValueError:\n    pause()\n    raise",
    "wrap": "try: fail()\nexcept ValueError as e:\n    pause()\n    raise KeyError() from e",
    "exit": "try: fail()\nexcept ValueError:\n    pause()\n    sys.exit(1)",
    "swallow": "try: fail()\nexcept ValueError:\n    pause()",
    "retry": "for n in (1, 2):\n    try: n == 2 or fail()\n    except ValueError:\n        pause()\n"
    "        if n < 2: continue\n        raise",
    "generator": "with cleaning():\n    fail()",
    "exit-method": "with Closing():\n    fail()",
    "exit-method-swallows": "with Swallowing():\n    fail()",
}
OUTER = {
    "bare": "inner()",
    "caught": "try:\n    inner()\nexcept Exception:\n    pass",
    "other-class": "try:\n    inner()\nexcept (OSError, KeyError):\n    pass",
    "reraised": "try:\n    inner()\nexcept BaseException:\n    raise",
    "suppressed": "with contextlib.suppress(BaseException):\n    inner()",
    "with-file": "with open(__file__):\n    inner()",
    "in-handler": "try: 1 / 0\nexcept ZeroDivisionError:\n    inner()",
}
PROGRAM = """
def fail(): raise ValueError
@contextlib.contextmanager
def cleaning():
    try: yield
    finally:
        pause()
class Closing:
    def __enter__(self): pass
    def __exit__(self, *_):
        pause()
class Swallowing(Closing):
    def __exit__(self, *_):
        pause()
        return True
def inner():
{inner}
{outer}
"""


@pytest.mark.parametrize("outer", OUTER)
@pytest.mark.parametrize("inner", INNER)
def test_an_exception_is_called_fatal_exactly_when_it_ends_the_script(tmp_path, monkeypatch, inner, outer):
    script, foreseen = tmp_path / "script.py", []
    script.write_text(PROGRAM.format(inner=textwrap.indent(INNER[inner], "    "), outer=OUTER[outer]))
    monkeypatch.setattr(exception_escape, "is_internal", lambda file: file != str(script))

    def pause():
        foreseen.append(
            exception_escape.escapes(sys.exception(), frames.innermost(threading.get_ident()).caller.caller)
        )

    try:
        runpy.run_path(str(script), {"pause": pause, "sys": sys, "contextlib": contextlib})
    except (ValueError, KeyError, SystemExit):
        assert foreseen == [True]
    else:
        assert foreseen == [False]


def test_only_a_wait_or_a_bare_polling_loop_counts_as_waiting_on_a_handle():
    seen = []

    class Work:
        def look(self, *_):
            seen.append(bytecode.on_handle(sys._getframe(1).f_code, sys._getframe(1).f_lasti))
            return len(seen) % 2

        wait = is_completed = compute = look

    work = Work()
    work.wait(work.compute())
    assert seen == [False, True]
    while True:
        if work.is_completed():
            break
        time.sleep(0)
    assert seen[2:] == [True]
    while True:
        if work.is_completed():
            break
        work.compute()
        if len(seen) > 4:
            break
    assert not any(seen[3:])
