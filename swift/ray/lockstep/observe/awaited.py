"""Finds the threads and processes that a rank's main thread waits for. Their work is the rank's, and a logger's is not.

A wait has subjects: the objects that its line names, such as a queue, a future or a `Popen`. It is a wait for the
threads and processes that those objects hold, and for the threads whose code can reach them. Each of these threads
may wait in turn.
"""

import inspect
import io
import os
import socket
import threading
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType, MethodType
from typing import Any

from swift.ray.lockstep import stacks
from swift.ray.lockstep.observe import bytecode, references
from swift.ray.lockstep.observe.frames import FrameCopy
from swift.system import processes

_HANDLE_DEPTH = 3  # A DataLoader's iterator has a list, of processes, each with a `Popen`.
_WAITS_FOR_A_CHILD = {"system", "popen", "Popen", "waitpid", "wait3", "wait4", "waitid"}
_WAITS_FOR_ANYONE = {"acquire", "get", "wait", "join", "result", "recv", "recv_into", "select", "poll", "flock"}
# A loop's body names its logger too, so only the objects of these modules count there.
_SYNCHRONIZING_MODULES = {
    *("builtins", "collections", "concurrent", "multiprocessing", "queue", "_queue", "threading", "_thread")
}


@dataclass
class Findings:
    threads: set[threading.Thread] = field(default_factory=set)
    processes: set[int] = field(default_factory=set)
    pipes: set[int] = field(default_factory=set)
    sockets: set[socket.socket] = field(default_factory=set)
    anyone: bool = False


class Search:
    """This is one inspection of all threads. It holds users' objects, so it must not be kept."""

    def __init__(self, frames: Mapping[threading.Thread, FrameCopy], woke: Callable[[threading.Thread], bool]) -> None:
        """`woke` tells whether a thread has run since the last search, as one that polls has."""
        self._frames = frames
        self._wait = cache(lambda thread: _read_wait(frames[thread], woke(thread)))
        self._reach = cache(lambda thread: _read_reach(thread, frames[thread]))

    def awaited_by(self, main: threading.Thread) -> Findings:
        total, waiters = Findings(threads={main}), [main]
        while waiters:
            found = self._directly_awaited(waiters.pop(), main)
            waiters += found.threads - total.threads
            total.threads |= found.threads
            total.processes |= found.processes
            total.pipes |= found.pipes
            total.sockets |= found.sockets
            total.anyone |= found.anyone
        # The threads that serve a worker process are idle while it works, and their waits lead nowhere.
        total.anyone &= not total.processes
        return total

    def can_reach(self, thread: threading.Thread, target: object) -> bool:
        return id(target) in self._reach(thread).objects

    def _directly_awaited(self, waiter: threading.Thread, main: threading.Thread) -> Findings:
        wait, others = self._wait(waiter), [thread for thread in self._frames if thread not in (waiter, main)]
        found = _handles_in([*wait.subjects, *wait.owners])
        if wait.for_child and (child := processes.newest_child(os.getpid(), waiter.native_id or 0)):
            found.processes.add(child)
        if wait.at_exit:
            found.threads |= {thread for thread in others if not thread.daemon}
        found.threads &= {*others}
        for thread in others if wait.subjects and not wait.joins else ():
            # A heartbeat that waits on the same event will not be the one to set it.
            shared = {*map(id, wait.subjects)} & self._reach(thread).objects.keys()
            if shared and not shared & self._wait(thread).blocked_on:
                found.threads.add(thread)
        if not found.threads and not found.processes:
            unsure = wait.on_threads and any(not self._reach(thread).is_whole for thread in others)
            found.anyone = wait.on_anyone or unsure
        return found


@dataclass
class _Wait:
    subjects: list[object] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)  # These may hold a handle, as a pool holds its workers.
    blocked_on: set[int] = field(default_factory=set)  # The thread is inside methods of the objects with these ids.
    for_child: bool = False
    joins: bool = False
    at_exit: bool = False
    on_threads: bool = False  # Only another thread can end the wait.
    on_anyone: bool = False  # Any thread or process may end the wait, with no object in common.


@dataclass(frozen=True)
class _Reach:
    objects: dict[int, object]  # The keys are the objects' ids.
    is_whole: bool


def _read_wait(innermost: FrameCopy, woke: bool) -> _Wait:
    """Reads the standard library's frames and the first one outside it, and more of them for a thread that polls."""
    wait, code = _Wait(), innermost.code
    sleeps, polls = bytecode.sleeps(code, innermost.offset), False
    for frame in innermost.outwards():
        loop = _polling_loop(frame) if woke and not polls else ()
        polls = polls or bool(loop)
        variables = frame.variables()
        _add_named_objects(wait, frame, ChainMap(variables, frame.globals), loop)
        _add_library_call(wait, frame, variables.get("self"))
        if frame.caller is None or _is_internal(frame.caller):
            break
        caller_may_poll = frame is innermost and sleeps and woke and not polls  # A loop may sleep in a helper.
        if not stacks.is_standard(frame.code.co_filename) and not caller_may_poll:
            break
    called = bytecode.names(bytecode.statement(code, innermost.offset))
    wait.for_child = bool(called & _WAITS_FOR_A_CHILD) or called >= {"os", "wait"}
    wait.on_threads = code.co_filename == threading.__file__
    may_block = stacks.is_library(code.co_filename) or bool(called & _WAITS_FOR_ANYONE)
    wait.on_anyone = polls or (may_block and not sleeps and not wait.on_threads)
    return wait


def _polling_loop(frame: FrameCopy) -> bytecode.Instructions:
    loop = bytecode.loop(frame.code, frame.offset)
    return loop if any("_IF_" in one.opname for one in loop) else ()


def _add_named_objects(wait: _Wait, frame: FrameCopy, scope: Mapping[str, object], loop: bytecode.Instructions) -> None:
    """Adds what the frame's statement names. Of a polling `loop`, only its conditions and its queues count."""
    among = loop or bytecode.statement(frame.code, frame.offset)
    for path in bytecode.paths(among, scope):
        named = _object_of(path)
        if type(named).__module__.partition(".")[0] in _SYNCHRONIZING_MODULES and _is_shared_state(named):
            wait.subjects.append(named)
        wait.owners += [one for one in path if _is_process(one) or (not loop and type(one) is io.TextIOWrapper)]
    tested = {bytecode.line_of(one) for one in among if "_IF_" in one.opname or not loop}
    for path in bytecode.paths([one for one in among if bytecode.line_of(one) in tested], scope):
        wait.subjects += filter(_is_shared_state, [_object_of(path)])


def _add_library_call(wait: _Wait, frame: FrameCopy, owner: object) -> None:
    """Adds the object whose method the frame runs, if that is a library's."""
    file = frame.code.co_filename
    if stacks.is_library(file) and owner is not None and not _is_internal(frame):
        wait.owners.append(owner)
        if stacks.is_standard(file):
            wait.subjects.append(owner)
            wait.blocked_on.add(id(owner))
    if file == threading.__file__:
        wait.joins |= frame.code.co_name == "join"
        wait.at_exit |= frame.code.co_name == "_shutdown"


def _read_reach(thread: threading.Thread, innermost: FrameCopy) -> _Reach:
    """Returns what a thread's code names, and what can be reached from there."""
    frames = [frame for frame in innermost.outwards() if frame.code.co_filename != threading.__file__]
    roots: list[object] = []
    for frame in frames:
        scope = ChainMap(frame.variables(), frame.globals)
        roots += (path[-1] for path in bytecode.paths(bytecode.instructions(frame.code), scope))
    objects, is_whole = references.walk(roots, references.DEPTH, through=thread)
    # A library's functions are not followed, so its thread may reach more.
    return _Reach(objects, is_whole and bool(frames) and not stacks.is_library(frames[-1].code.co_filename))


def _handles_in(subjects: list[object]) -> Findings:
    held: Iterable[Any] = references.walk(subjects, _HANDLE_DEPTH)[0].values()
    found = Findings(pipes=references.pipes_among(held))
    for one in held:
        if issubclass(type(one), threading.Thread):
            found.threads.add(one)
        elif issubclass(type(one), socket.socket):
            found.sockets.add(one)
        elif _is_process(one) and type(pid := getattr(one, "pid", None)) is int:
            found.processes.add(pid)
    if found.processes:
        found.pipes.clear()  # Every forked child has a copy of a pipe, so a process handle is better evidence.
    return found


def _object_of(path: list[object]) -> object:
    return last.__self__ if type(last := path[-1]) is MethodType else last


def _is_shared_state(one: object) -> bool:
    """Returns whether one thread could signal another through it."""
    is_code = issubclass(type(one), (type, FunctionType)) or inspect.isbuiltin(one)
    return not is_code and not issubclass(type(one), (*references.VALUES, tuple, os.PathLike, io.TextIOBase))


def _is_process(one: object) -> bool:
    """`subprocess`, `multiprocessing` and its forks all give their handle this name."""
    return type(one).__name__ == "Popen"


def _is_internal(frame: FrameCopy) -> bool:
    code = frame.code
    starts_thread = code.co_filename == threading.__file__ and code.co_name in ("run", "_bootstrap_inner")
    return starts_thread or stacks.is_internal(code.co_filename)
