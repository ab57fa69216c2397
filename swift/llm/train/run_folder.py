"""Makes and holds the folder that one run writes into."""

import fcntl
import itertools
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from swift.config.errors import UsageError

logger = logging.getLogger(__name__)


@contextmanager
def run_folder(parent: Path, add_version: bool) -> Iterator[Path]:
    """The folder stays locked meanwhile, so that two jobs never share one. The lock dies with its process."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = _next_version(parent) if add_version else parent
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"Cannot write to --output_dir {parent}: {error.strerror}.") from None
    try:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another job is writing to {folder}. Give this one its own --output_dir.") from None
        yield folder
    except UsageError:
        if add_version and not (folder / "args.json").exists():  # refused before it began: no run to keep
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        os.close(descriptor)


def _next_version(parent: Path) -> Path:
    versions = [int(match[1]) for name in os.listdir(parent) if (match := re.match(r"v(\d+)-", name))]
    version = max(versions, default=-1)
    while True:
        version += 1
        with suppress(FileExistsError):
            folder = parent / f"v{version}-{time.strftime('%Y%m%d-%H%M%S')}"
            folder.mkdir()
            return folder


def set_aside(path: Path) -> None:
    """Moves what an earlier run left under this name into `replaced/`, so that nothing is overwritten."""
    if not path.exists():
        return
    shelf = path.parent / "replaced"
    shelf.mkdir(exist_ok=True)
    target = next(name for n in itertools.count(1) if not (name := shelf / f"{n}-{path.name}").exists())
    path.rename(target)
    logger.warning("An earlier %s was moved to %s.", path.name, target)
