"""Pickles the user's classes and values for the ranks."""

import sys
import threading
from contextlib import ExitStack
from types import ModuleType

from swift.ray.dispatch import Arguments

_REGISTRY = threading.RLock()  # All threads share cloudpickle's list of modules that go by value.


def pack(cls: type, value: object) -> bytes:
    """Pickle a value that goes to an instance of `cls`. Code that a rank could not import goes by value."""
    from ray import cloudpickle

    with ExitStack() as stack:
        for module in _unimportable_modules(cls):
            stack.enter_context(_REGISTRY)
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        packed: bytes = cloudpickle.dumps(value)
    return packed


def pack_each(cls: type, per_rank: list[Arguments]) -> list[bytes]:
    """Pickle each rank's arguments, and those that ranks share only once."""
    distinct = {id(arguments): arguments for arguments in per_rank}
    packed = {key: pack(cls, arguments) for key, arguments in distinct.items()}
    return [packed[id(arguments)] for arguments in per_rank]


def _unimportable_modules(cls: type) -> list[ModuleType]:
    """Returns the modules of a class and its bases that were loaded from off `sys.path`, as test runners do."""
    names = {base.__module__ for base in cls.__mro__} - {"__main__", "builtins"}
    return [sys.modules[name] for name in names if name in sys.modules and not _importable(name.partition(".")[0])]


def _importable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
