"""Runs the files of `--external_plugins`, looks up what they register, and names the line at which one fails."""

import difflib
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import walk_tb
from typing import Any, TypeVar

from swift.config.errors import UsageError, first_line

Entry = TypeVar("Entry")


def run_plugins(paths: Iterable[str | Path]) -> None:
    """Each file runs once in a process, and again if it has been edited since."""
    for path in paths:
        try:
            content = (path := Path(path).expanduser().absolute()).read_bytes()
        except OSError as error:
            raise UsageError(f"--external_plugins {path}: cannot read that file: {error.strerror}.") from None
        _run_once(path, content)


def registered_as(registry: Mapping[str, Entry], key: str, flag: str) -> Entry:
    if key not in registry:
        advice = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(key, list(registry), n=1))
        known = f" These are known: {', '.join(registry)}." if registry else ""
        raise UsageError(f"{flag} {key} is unknown.{advice}{known} --external_plugins adds more.")
    return registry[key]


@cache
def _run_once(path: Path, content: bytes) -> None:
    try:
        sys.path.append(str(path.parent))
        spec: Any = spec_from_file_location(path.stem, path, loader=SourceFileLoader(path.stem, str(path)))
        module, namesake = module_from_spec(spec), sys.modules.get(path.stem)
        if namesake is None or getattr(namesake, "__file__", None) == str(path):
            sys.modules[path.stem] = module
        exec(compile(content, str(path), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        advice = " docs/plugins.md lists what a plug-in can import from swift." if "swift" in str(error) else ""
        lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == str(path)]
        cause = f"{type(error).__name__}: {first_line(error)}{f' (line {lines[-1]})' if lines else ''}"
        raise UsageError(f"--external_plugins {path} failed: {cause}.{advice}") from None
