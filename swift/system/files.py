"""Writes files and folders atomically, reads and writes JSON, reports a full disk, and locates the cache."""

import errno
import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from swift.config.errors import SwiftError, UsageError
from swift.system.locks import locked, opened
from swift.system.text import json_line


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json_line(value, indent=2), encoding="utf-8")


@contextmanager
def replacing(path: Path, many_writers: bool = False) -> Iterator[Path]:
    """Yields the name of a draft, which replaces `path` unless the block raises. Readers never see half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A single writer always uses the same name, so that it overwrites the draft of a killed process.
    draft = hidden_beside(path) if many_writers else path.with_name(f".{path.name.lstrip('.')}.partial")
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


@contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """Yields a hidden folder beside `target`, and removes it unless it was renamed. Killed jobs' drafts go too."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for lock in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.lock"):
        with suppress(OSError), locked(lock):
            shutil.rmtree(lock.with_suffix(".partial"), ignore_errors=True)
    draft = hidden_beside(target)
    with locked(draft.with_suffix(".lock")):
        try:
            draft.mkdir()
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def hidden_beside(path: Path, suffix: str = "partial") -> Path:
    """Returns a hidden name in the same folder that nobody else uses."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{suffix}")


def sync(*paths: Path) -> None:
    """Flushes files or folders to the disk, so that they survive a power cut."""
    for path in paths:
        with opened(path) as descriptor:
            os.fsync(descriptor)


def cannot_write(path: Path | str, error: Exception, advice: str = "") -> SwiftError:
    return SwiftError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. {advice}".rstrip())


@contextmanager
def reporting_full_disk(target: Path | str) -> Iterator[None]:
    """Turns a full disk, a full quota or a file size limit into an error without a traceback."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise cannot_write(f"to {target}", error, "Make room, and repeat the command.") from None


def cache_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "swift-lockstep")
    return Path(os.environ.get("SWIFT_CACHE") or usual, name).expanduser().absolute()
