"""Finds the newest whole checkpoint of a run, or of all the runs in an output folder."""

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from swift.config.errors import UsageError
from swift.llm.checkpoint.format import DamagedError, is_foreign, read_checkpoint, read_foreign, step_of
from swift.llm.checkpoint.run_folder import version_of
from swift.system.files import read_json

logger = logging.getLogger(__name__)


def candidates(folder: Path, wanted: Callable[[Path], bool] = lambda _: True) -> list[Path]:
    """Lists the checkpoints newest first: by run, and then by step."""
    runs = [(version, run) for run in _folders(folder) if (version := version_of(run)) is not None]
    inside = [path for _, run in sorted(runs, reverse=True) for path in of_one_run(run) if wanted(path)]
    own = [path for path in of_one_run(folder) if wanted(path)]
    if own and inside and (began(inside[0]), step_of(inside[0])) > (began(own[0]), step_of(own[0])):
        return inside + own
    return own + inside


def newest_whole(checkpoints: Iterable[Path]) -> Path | None:
    for folder in checkpoints:
        try:
            if not is_foreign(folder):
                read_checkpoint(folder)
            elif read_foreign(folder) is None:
                raise DamagedError(folder, "it has no trainer_state.json")
            return folder
        except DamagedError as damage:
            logger.warning("Passing over %s, which is damaged: %s.", folder, damage.fault)
    return None


def find_in(folder: Path) -> Path | None:
    """Returns the newest whole checkpoint of any job, or None if there has never been one."""
    return first_whole(found, folder) if (found := candidates(folder)) else None


def first_whole(checkpoints: Iterable[Path], folder: Path) -> Path:
    if (whole := newest_whole(checkpoints)) is None:
        raise UsageError(f"No checkpoint in {folder} is whole. Leave out --resume_from_checkpoint to start afresh.")
    return whole


def of_one_run(run: Path) -> list[Path]:
    """With --add_version false, an earlier run may have left checkpoints of later steps."""
    starts = {path: began(path) for path in _folders(run) if re.fullmatch(r"checkpoint-\d+", path.name)}
    newest = max(starts.values(), default="")
    return sorted(starts, key=lambda path: (starts[path] or newest, step_of(path)), reverse=True)


def began(checkpoint: Path) -> str:
    """Returns the time at which the checkpoint's run first started, which a resume keeps."""
    with suppress(UsageError, KeyError):
        return str(read_json(checkpoint / "trainer_state.json")["first_started"])
    return ""


def _folders(parent: Path) -> list[Path]:
    return [path for path in parent.glob("*") if path.is_dir()]
