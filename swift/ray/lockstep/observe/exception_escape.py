"""Tells whether an exception that a thread is handling is bound to end it.

A rank that sleeps in `finally` and one that sleeps before a retry look alike from outside. The source tells them
apart: follow the exception outwards through every frame, and answer yes only if nothing on the way can stop it.
"""

import ast
import contextlib
import inspect
import linecache
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType

from swift.ray.lockstep.observe.frames import FrameCopy
from swift.ray.lockstep.stacks import is_internal

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EXITS = {"sys.exit", "exit", "quit", "os._exit", "os.abort"}
_PARTS = ("body", "handlers", "orelse", "finalbody", "cases")
_UNKNOWN = object()

ErrorClass = type[BaseException]


def escapes(error: BaseException, innermost: FrameCopy) -> bool:
    frames = list(innermost.outwards())
    ids = [frame.live_id for frame in frames]
    if error.__traceback__ is None or id(error.__traceback__.tb_frame) not in ids:
        return False
    handler = ids.index(id(error.__traceback__.tb_frame))
    in_exit = handler > 0 and frames[handler - 1].code.co_name == "__exit__"
    if in_exit and _may_return_true(frames[handler - 1].code):
        return False
    kind = type(error)
    for frame in frames[handler:]:
        code = frame.code
        if is_internal(code.co_filename) or code.co_filename.startswith((contextlib.__file__, "<frozen importlib")):
            continue
        blocks = _blocks_around(code.co_filename, frame.line or 0)
        if blocks is None or code.co_name == "__del__" or code.co_flags & inspect.CO_COROUTINE:
            return False
        for node, part in blocks:
            if (leaving := _leaves_as(kind, node, part, frame, frame is frames[handler])) is None:
                return False
            kind = leaving
    return True


def _leaves_as(kind: ErrorClass, node: ast.AST, part: str, frame: FrameCopy, handling: bool) -> ErrorClass | None:
    """Returns the class of the exception that leaves a block, or None if it may stop there."""
    if isinstance(node, ast.ExceptHandler):
        return _raised_by(node, kind, frame) if handling else kind
    if isinstance(node, ast.With) and part == "body":
        return None if any(_may_swallow(item.context_expr, frame) for item in node.items) else kind
    if isinstance(node, ast.TryStar | ast.AsyncWith):
        return None
    if isinstance(node, ast.Try):
        if _jumps(node.finalbody):
            return None
        for clause in node.handlers if part == "body" else ():
            caught = BaseException if clause.type is None else _value(clause.type, frame)
            try:
                if issubclass(kind, caught):  # type: ignore[arg-type]
                    return _raised_by(clause, kind, frame)
            except TypeError:
                return None
    return kind


def _raised_by(clause: ast.ExceptHandler, kind: ErrorClass, frame: FrameCopy) -> ErrorClass | None:
    """Returns what an `except` clause is sure to end in."""
    match clause.body[-1]:
        case _ if _jumps(clause.body):
            return None
        case ast.Raise(exc=None):
            return kind
        case ast.Raise(exc=ast.Name(name)) if name == clause.name:
            return kind
        case ast.Raise(exc=ast.Call(func=made)):
            new = _value(made, frame)
            return new if isinstance(new, type) and issubclass(new, BaseException) and new is not SystemExit else None
        case ast.Expr(ast.Call(func=called, args=[ast.Constant(code)])) if code and ast.unparse(called) in _EXITS:
            return SystemExit
    return None


def _may_swallow(manager: ast.expr, frame: FrameCopy) -> bool:
    value = _value(manager.func if isinstance(manager, ast.Call) else manager, frame)
    if value is open:
        return False
    if inspect.isgeneratorfunction(generator := getattr(value, "__wrapped__", None)):
        definition = _definition(generator.__code__)
        clauses = [node for node in _walk(definition.body) if isinstance(node, ast.ExceptHandler)] if definition else []
        return definition is None or any(not isinstance(c.body[-1], ast.Raise) or _jumps(c.body) for c in clauses)
    leave = getattr(value if isinstance(value, type) else type(value), "__exit__", None)
    if inspect.isfunction(leave):
        return _may_return_true(leave.__code__)
    return leave is None  # Those written in C, such as files and locks, swallow nothing.


def _may_return_true(code: CodeType) -> bool:
    if (definition := _definition(code)) is None:
        return True
    returned = [node.value for node in _walk(definition.body) if isinstance(node, ast.Return) and node.value]
    return any(not isinstance(value, ast.Constant) or value.value for value in returned)


def _value(expression: ast.expr, frame: FrameCopy) -> object:
    """Looks names up, and runs none of the user's code."""
    match expression:
        case ast.Name(name):
            scopes = (frame.variables(), frame.globals, frame.builtins)
            return next((scope[name] for scope in scopes if name in scope), _UNKNOWN)
        case ast.Attribute(value=owner, attr=name):
            return inspect.getattr_static(_value(owner, frame), name, _UNKNOWN)
        case ast.Tuple(elts=items):
            return tuple(_value(item, frame) for item in items)
    return _UNKNOWN


def _jumps(statements: Sequence[ast.AST], in_loop: bool = False) -> bool:
    """Returns whether a `return`, `break` or `continue` can leave these statements, which drops the exception."""
    return any(
        isinstance(node, ast.Return)
        or (isinstance(node, ast.Break | ast.Continue) and not in_loop)
        or _jumps(list(ast.iter_child_nodes(node)), in_loop or isinstance(node, ast.For | ast.While))
        for node in statements
        if not isinstance(node, _SCOPES)
    )


def _walk(statements: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _blocks_around(file: str, line: int) -> list[tuple[ast.AST, str]] | None:
    """Returns a function's blocks around a line, innermost first, as (`try`, "finalbody"), or None without source."""
    node: ast.AST | None = _parse(file)
    if node is None:
        return None
    blocks: list[tuple[ast.AST, str]] = []
    while found := [(part, child) for part in _PARTS for child in getattr(node, part, ()) if _holds(child, line)]:
        part, child = found[0]
        blocks = [] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else [(node, part), *blocks]
        node = child
    return blocks


def _holds(node: ast.stmt | ast.ExceptHandler | ast.match_case, line: int) -> bool:
    if isinstance(node, ast.match_case):
        return any(_holds(statement, line) for statement in node.body)
    return node.lineno <= line <= (node.end_lineno or 0)


def _definition(code: CodeType) -> ast.FunctionDef | None:
    tree, line = _parse(code.co_filename), code.co_firstlineno
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.FunctionDef) and line in (node.lineno, *(one.lineno for one in node.decorator_list)):
            return node
    return None


@lru_cache(maxsize=64)
def _parse(file: str) -> ast.Module | None:
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(file))) else None
    except (SyntaxError, ValueError):
        return None
