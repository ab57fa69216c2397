"""Finds the newest whole checkpoint of a run, or of all the runs in an output folder."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from swift.config.errors import UsageError
from swift.llm.train.checkpoint import DamagedError, is_foreign, read_checkpoint, read_foreign, step_of

logger = logging.getLogger(__name__)


def candidates(folder: Path) -> list[Path]:
    """Newest first: by run, and then by step."""
    runs = [(int(found[1]), run) for run in _folders(folder) if (found := re.match(r"v(\d+)-", run.name))]
    inside = [path for _, run in sorted(runs, reverse=True) for path in _of_one_run(run)]
    own = _of_one_run(folder)
    if own and inside and _began(inside[0]) > _began(own[0]):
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
    """None where there has never been a checkpoint."""
    if not (found := candidates(folder)):
        return None
    if (whole := newest_whole(found)) is None:
        raise UsageError(f"No checkpoint in {folder} is whole. Leave out --resume_from_checkpoint to start afresh.")
    return whole


def _of_one_run(run: Path) -> list[Path]:
    """With --add_version false, an earlier run may have left checkpoints of later steps."""
    began = {path: _began(path) for path in _folders(run) if re.fullmatch(r"checkpoint-\d+", path.name)}
    newest = max(began.values(), default="")
    return sorted(began, key=lambda path: (began[path] or newest, step_of(path)), reverse=True)


def _began(checkpoint: Path) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((checkpoint / "trainer_state.json").read_bytes())["first_started"])
    return ""


def _folders(parent: Path) -> list[Path]:
    return [path for path in parent.glob("*") if path.is_dir()]
