"""Makes and holds the folder that one run writes into."""

import fcntl
import glob
import itertools
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.train import TrainArguments

logger = logging.getLogger(__name__)


_LOCK = ".lock"
_LEFTOVERS = (".checkpoint-*.partial", ".checkpoint-*.pruned", ".rows-*")


def output_folder(args: TrainArguments) -> Path:
    model = os.path.basename(os.path.abspath(os.path.expanduser(args.model)))
    return Path(args.output_dir or f"output/{model}").expanduser().resolve()


def check_writable(folder: Path) -> None:
    """Without making it."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"Cannot write to --output_dir {folder}: {nearest} is no writable folder.")


@contextmanager
def run_folder(parent: Path, add_version: bool) -> Iterator[Path]:
    """The folder stays locked meanwhile, so that two jobs never share one. The lock dies with its process."""
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder = _next_version(parent) if add_version else parent
            _lock(folder, os.O_RDONLY, folder, stack)
            if not add_version:  # On NFS, only the lock on a file reaches other machines.
                _lock(folder / _LOCK, os.O_RDWR | os.O_CREAT, folder, stack)
                stack.callback((folder / _LOCK).unlink, missing_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write to --output_dir {parent}: {error.strerror}.") from None
        for leftover in [path for pattern in _LEFTOVERS for path in folder.glob(pattern)]:  # Of a killed job.
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            yield folder
        except UsageError:
            if add_version and not (folder / "args.json").exists():  # refused before it began: no run to keep
                shutil.rmtree(folder, ignore_errors=True)
            raise


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`, removed afterwards unless it was renamed. So are those of killed jobs."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for lock in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}{_LOCK}"):
        with suppress(OSError), lock.open("r+b") as file:
            if take_lock(file.fileno()):
                shutil.rmtree(lock.with_suffix(".partial"), ignore_errors=True)
                lock.unlink()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    with ExitStack() as stack:
        _lock(draft.with_suffix(_LOCK), os.O_RDWR | os.O_CREAT, draft, stack)
        stack.callback(draft.with_suffix(_LOCK).unlink, missing_ok=True)
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        draft.mkdir()
        yield draft


def is_locked(folder: Path) -> bool:
    """A job holds a lock on its folder, which dies with it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False


def take_lock(descriptor: int) -> bool:
    """False if another process holds it."""
    with suppress(OSError):  # some network file systems have no locks
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _lock(path: Path, mode: int, folder: Path, stack: ExitStack) -> None:
    descriptor = os.open(path, mode, 0o666)
    stack.callback(os.close, descriptor)
    if not take_lock(descriptor):
        raise UsageError(f"Another job is writing to {folder}. Give this one its own --output_dir.")


def version_of(run: Path) -> int | None:
    """The N of a run folder named vN-date-time."""
    return int(match[1]) if (match := re.match(r"v(\d+)-", run.name)) else None


def _next_version(parent: Path) -> Path:
    versions = [version for path in parent.iterdir() if (version := version_of(path)) is not None]
    version = max(versions, default=-1)
    while True:
        version += 1
        with suppress(FileExistsError):
            folder = parent / f"v{version}-{time.strftime('%Y%m%d-%H%M%S')}"
            folder.mkdir()
            if len(list(parent.glob(f"v{version}-*"))) == 1:
                return folder
            folder.rmdir()  # Another job took the number a second earlier or later.


def set_aside(path: Path) -> None:
    """Moves what an earlier run left under this name into `replaced/`, so that nothing is overwritten."""
    if not path.exists():
        return
    shelf = path.parent / "replaced"
    shelf.mkdir(exist_ok=True)
    target = next(name for n in itertools.count(1) if not (name := shelf / f"{n}-{path.name}").exists())
    path.rename(target)
    logger.warning("An earlier %s was moved to %s.", path.name, target)
