"""Finds the newest whole checkpoint of a run, or of all the runs in an output folder."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.train.checkpoint import DamagedError, is_foreign, read_checkpoint, read_foreign, step_of
from swift.llm.train.run_folder import is_locked

logger = logging.getLogger(__name__)


def candidates(folder: Path) -> list[Path]:
    """Newest first: by run, and then by step."""
    runs = [(int(found[1]), run) for run in _folders(folder) if (found := re.match(r"v(\d+)-", run.name))]
    inside = [path for _, run in sorted(runs, reverse=True) for path in _of_one_run(run)]
    own = _of_one_run(folder)
    if own and inside and began(inside[0]) > began(own[0]):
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


def of_this_job(folder: Path, args: TrainArguments) -> list[Path]:
    """Jobs that share an output folder each go on with their own run, and never with one that is still going."""
    found = candidates(folder)
    if own := {began(path) for path in found if _is_alike(path, args)}:
        found = [path for path in found if began(path) in own]
        if is_locked(found[0].parent):
            raise UsageError(f"Another job with these flags is writing to {found[0].parent}. Wait for it to end.")
    going = {began(path) for path in found if is_locked(path.parent)}
    return [path for path in found if began(path) not in going]


def find_in(folder: Path, job: TrainArguments | None = None) -> Path | None:
    """Of that job, or of any. None where there has never been a checkpoint."""
    if not (found := of_this_job(folder, job) if job else candidates(folder)):
        return None
    if (whole := newest_whole(found)) is None:
        raise UsageError(f"No checkpoint in {folder} is whole. Leave out --resume_from_checkpoint to start afresh.")
    return whole


def _of_one_run(run: Path) -> list[Path]:
    """With --add_version false, an earlier run may have left checkpoints of later steps."""
    starts = {path: began(path) for path in _folders(run) if re.fullmatch(r"checkpoint-\d+", path.name)}
    newest = max(starts.values(), default="")
    return sorted(starts, key=lambda path: (starts[path] or newest, step_of(path)), reverse=True)


def _is_alike(checkpoint: Path, args: TrainArguments) -> bool:
    ours = {name: getattr(args, name) for name in ("tuner_type", "lora_rank", "seed", "max_steps", "num_train_epochs")}
    ours |= {"dataset": list(args.dataset), "learning_rate": args.peak_learning_rate}
    with suppress(OSError, ValueError, LookupError, TypeError):
        theirs = json.loads((checkpoint / "args.json").read_bytes())
        return Path(theirs["model"]).name == Path(args.model).name and all(theirs[name] == ours[name] for name in ours)
    return False


def began(checkpoint: Path) -> str:
    """When its run first started, which a resume keeps."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((checkpoint / "trainer_state.json").read_bytes())["first_started"])
    return ""


def _folders(parent: Path) -> list[Path]:
    return [path for path in parent.glob("*") if path.is_dir()]
