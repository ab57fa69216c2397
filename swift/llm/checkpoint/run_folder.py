"""Makes and holds the folder that one run writes into."""

import itertools
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from swift.config.errors import UsageError
from swift.system.locks import locked

logger = logging.getLogger(__name__)

_LEFTOVERS = (".checkpoint-*.partial", ".checkpoint-*.pruned", ".rows-*")


def output_folder(output_dir: str | None, model: str) -> Path:
    name = os.path.basename(os.path.abspath(os.path.expanduser(model)))
    return Path(output_dir or f"output/{name}").expanduser().resolve()


def check_writable(folder: Path) -> None:
    """Checks the folder without creating it."""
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
            stack.enter_context(locked(folder))
            if not add_version:  # On NFS, only the lock on a file reaches other machines.
                stack.enter_context(locked(folder / ".lock"))
        except BlockingIOError:
            raise UsageError(f"Another job is writing to {folder}. Give this one its own --output_dir.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to --output_dir {parent}: {error.strerror}.") from None
        for leftover in [path for pattern in _LEFTOVERS for path in folder.glob(pattern)]:  # A killed job left these.
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            yield folder
        except UsageError:
            if add_version and not (folder / "args.json").exists():  # The job was refused before it began.
                shutil.rmtree(folder, ignore_errors=True)
            raise


def version_of(run: Path) -> int | None:
    """Returns the N of a run folder named vN-date-time."""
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
    replaced = path.parent / "replaced"
    replaced.mkdir(exist_ok=True)
    target = next(name for n in itertools.count(1) if not (name := replaced / f"{n}-{path.name}").exists())
    path.rename(target)
    logger.warning("An earlier %s was moved to %s.", path.name, target)
