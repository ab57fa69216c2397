"""Follows references from object to object, and from code to the objects that it names, within fixed bounds."""

import gc
import io
import os
import stat
import threading
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from swift.ray.lockstep import stacks
from swift.ray.lockstep.observe import bytecode

DEPTH = 6
VALUES = (str, bytes, int, float, type(None), ModuleType, CodeType, FrameType)
"""These lead nowhere, and no thread signals another through them."""
_MOST_OBJECTS = 2000
_MOST_ITEMS = 200


def walk(roots: Iterable[object], depth: int, through: object = None) -> tuple[dict[int, object], bool]:
    """Returns the objects within some steps of the roots, by id, and whether those are all.

    With `through`, the thread or process whose code is meant, it follows the user's functions too.
    """
    seen: dict[int, object] = {}
    ahead, is_whole = deque((root, 0) for root in roots), True
    followed: set[tuple[int, int]] = set()
    while ahead and len(seen) < _MOST_OBJECTS:
        one, steps = ahead.popleft()
        if id(one) in seen or issubclass(type(one), VALUES):
            continue
        if type(one) is MethodType:  # Each look at a method makes a new object.
            if (key := (id(one.__func__), id(one.__self__))) in followed:
                continue
            followed.add(key)
        seen[id(one)] = one
        if steps == depth:
            is_whole = False
        elif not issubclass(type(one), threading.Thread) or one is through:
            parts = list(islice(_parts(one, follow_code=through is not None), _MOST_ITEMS))
            is_whole &= len(parts) < _MOST_ITEMS
            ahead += ((part, steps + 1) for part in parts)
    return seen, is_whole and not ahead


def pipes_among(objects: Iterable[Any]) -> set[int]:
    """Returns the inodes of the pipes and local sockets that are open as files or as `Connection`s."""
    inodes = set()
    for one in objects:
        if type(one) is io.FileIO or type(one).__name__ == "Connection":
            with suppress(OSError, ValueError, KeyError, TypeError):  # It may be closed, or another library's.
                facts = os.fstat(one.fileno() if type(one) is io.FileIO else vars(one)["_handle"])
                if stat.S_ISFIFO(facts.st_mode) or stat.S_ISSOCK(facts.st_mode):
                    inodes.add(facts.st_ino)
    return inodes


def _parts(one: Any, follow_code: bool) -> Iterator[object]:
    kind = type(one)
    if kind is MethodType and follow_code and _is_users(one.__func__) and one.__func__.__code__.co_argcount:
        # A heartbeat that calls `self.log` reaches what that method names, and not all of `self`.
        yield from _named_by(one.__func__, {one.__func__.__code__.co_varnames[0]: one.__self__})
    elif kind is FunctionType:
        yield from _named_by(one, {}) if follow_code and _is_users(one) else one.__closure__ or ()
    elif issubclass(kind, type):
        yield from filter(_is_users, list(vars(one).values())) if follow_code else ()
    elif kind is dict:
        yield from list(islice(one.values(), _MOST_ITEMS))
    elif kind is tuple:
        # An iterator's private tuple may have empty slots, as `zip_longest`'s does, and reading one crashes Python.
        yield from reversed(gc.get_referents(one)[-_MOST_ITEMS:])
    elif kind in (list, set, deque):
        yield from list(islice(one, _MOST_ITEMS))
    else:
        for part in gc.get_referents(one):
            # An object's attributes are one step away, whether or not Python has made a dictionary of them.
            yield from list(islice(part.values(), _MOST_ITEMS)) if type(part) is dict else (part,)


def _named_by(function: FunctionType, arguments: dict[str, object]) -> Iterator[object]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            arguments[name] = cell.cell_contents
    scope = ChainMap(arguments, function.__globals__)
    yield from function.__defaults__ or ()
    for code in (function.__code__, *(one for one in function.__code__.co_consts if type(one) is CodeType)):
        yield from (path[-1] for path in bytecode.paths(bytecode.instructions(code), scope))


def _is_users(function: object) -> bool:
    return type(function) is FunctionType and not stacks.is_library(function.__code__.co_filename)
