"""Finds where a rank is, from its frames, from a crash's log, or from outside the process."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import time
import traceback
from collections.abc import Iterable
from functools import cache
from types import CodeType

from swift.config.errors import SwiftError
from swift.ray.lockstep.snapshot import Frame, Raised, Wait

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PACKAGE = os.path.dirname(_OURS.rstrip(os.sep)) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_RAY = re.compile(r"(^|-packages/)(python/)?ray/")
_C10D = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_RENDEZVOUS_FUNCTIONS = {"init_process_group", "new_group", "_new_process_group_helper", "_create_c10d_store"}
_PICKLING = {"_object_to_tensor", "_tensor_to_object"}
_PEER_GONE = re.compile(
    r"connection (reset|closed|was likely closed)|broken pipe|socket closed|remote process exited|ncclRemoteError",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(
    r"timed out (waiting|after)|(wait|application|operation) timeout|failed to pass monitoredBarrier", re.I
)
_IDLING = ("threading.py", "queue.py", "selectors.py", "concurrent/futures/", "multiprocessing/", "asyncio/")
_FROM_TORCH = re.compile(r"gloo|nccl|Dist\w*Error|monitoredBarrier", re.IGNORECASE)
_CRASH_FRAME = re.compile(r'  File "(.+)", line (\d+) in (.+)')


def from_places(places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """Returns the frames, without those of Ray and of this package that run a step."""
    return tuple(Frame(file, line, name, is_library(file)) for file, line, name in places if not is_internal(file))


def from_crash(log: str) -> tuple[Frame, ...]:
    """Returns the main thread's stack in faulthandler's dump, which prints that thread last."""
    threads = re.split(r"^(?:Current thread|Thread|Stack) .*$", log.rpartition("Fatal Python error")[2], flags=re.M)
    for thread in reversed(threads[1:]):
        if places := _CRASH_FRAME.findall(thread):
            return from_places((file, int(line), name) for file, line, name in places)
    return ()


def from_outside(pid: int) -> tuple[Frame, ...]:
    """Returns the main thread's stack by py-spy, or none if the system refuses that."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "dump", "--json", "--nonblocking", "--pid", str(pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=2, check=True).stdout)
        main = next((thread for thread in threads if thread.get("thread_name") == "MainThread"), threads[-1])
        return from_places((frame["filename"], frame["line"], frame["name"]) for frame in main["frames"])
    except (OSError, subprocess.SubprocessError, ValueError, LookupError):
        return ()


def waiting_in(stack: tuple[Frame, ...]) -> Wait | None:
    """Returns what kind of call into torch.distributed the thread is in."""
    if not stack or not stack[0].file.endswith(_C10D) or stack[0].function in _PICKLING:
        return None
    functions = {frame.function for frame in stack if frame.file.endswith(_C10D)}
    if functions & _RENDEZVOUS_FUNCTIONS:
        return "rendezvous"
    # NCCL connects two ranks inside their first send or receive, so the asynchronous calls block too.
    if functions & {"recv", "irecv", "batch_isend_irecv"}:
        return "recv"
    return "send" if functions & {"send", "isend"} else "collective"


def destroys_a_group(code: CodeType) -> bool:
    return code.co_name == "destroy_process_group" and code.co_filename.endswith(_C10D)


def describe_error(error: BaseException) -> Raised:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not is_internal(frame.filename)]
    stack = from_places((frame.filename, frame.lineno or 0, frame.name) for frame in reversed(report.stack))
    text = "".join(report.format()).rstrip()
    if isinstance(error, SwiftError):
        return Raised(str(error), text, time.time(), stack, exit_code=error.exit_code)
    summary = f"{type(error).__name__}: {report}".removesuffix(": ")
    # A script may answer torch's error with one of its own, or with `sys.exit(1)`.
    chain = [summary, *(f"{type(cause).__name__}: {cause}" for cause in (error.__cause__, error.__context__) if cause)]
    from_torch = [words for words in chain if _FROM_TORCH.search(words)]
    gone = any(map(_PEER_GONE.search, from_torch))
    timed_out = not gone and any(map(_TIMED_OUT.search, from_torch))
    return Raised(summary, text, time.time(), stack, gone or timed_out, timed_out, waiting=waiting_in(stack))


def without_internal_frames(error: BaseException) -> BaseException:
    entry = error.__traceback__
    while entry is not None and is_internal(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return error.with_traceback(entry)


def idling(stack: tuple[Frame, ...]) -> bool:
    """Returns whether a thread only waits for another thread or process."""
    return bool(stack) and stack[0].file.removeprefix(_STDLIB).startswith(_IDLING)


@cache
def is_internal(file: str) -> bool:
    return file.startswith(_OURS) or file in ("<string>", "<frozen runpy>") or bool(_RAY.search(file))


def is_standard(file: str) -> bool:
    return file.startswith((_STDLIB, "<frozen")) and "-packages/" not in file


@cache
def is_library(file: str) -> bool:
    return not file.startswith(_PACKAGE) and (file.startswith((_STDLIB, "<frozen")) or "-packages/" in file)
