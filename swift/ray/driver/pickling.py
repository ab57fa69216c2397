"""Pickles the user's classes and values for the ranks."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from swift.ray.dispatch import Arguments


def pack(cls: type, value: object) -> bytes:
    """Pickle a value that goes to an instance of `cls`. Code that a rank could not import goes by value."""
    from ray import cloudpickle

    with _by_value(_unimportable_modules(cls)):
        packed: bytes = cloudpickle.dumps(value)
    return packed


def pack_each(cls: type, per_rank: list[Arguments]) -> list[bytes]:
    """Pickle each rank's arguments, and those that ranks share only once."""
    distinct = {id(arguments): arguments for arguments in per_rank}
    packed = {key: pack(cls, arguments) for key, arguments in distinct.items()}
    return [packed[id(arguments)] for arguments in per_rank]


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    from ray import cloudpickle

    added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _unimportable_modules(cls: type) -> list[ModuleType]:
    """The modules of a class and its bases that were loaded from a file off `sys.path`, as test runners do."""
    names = {base.__module__ for base in cls.__mro__} - {"__main__", "builtins"}
    return [sys.modules[name] for name in names if name in sys.modules and not _importable(name.partition(".")[0])]


def _importable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
