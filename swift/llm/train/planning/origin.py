"""Finds which job this is, which checkpoint it resumes, and a folder in which it harms no other job's work."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.config.tuning import ADAPTER_FLAGS
from swift.llm.checkpoint import latest
from swift.llm.checkpoint.format import Start, read_metadata
from swift.llm.checkpoint.run_folder import output_folder, version_of
from swift.llm.model.loading.overrides import ModelOverrides
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.settings import SourceSettings
from swift.llm.tasks.base import Scores, Task
from swift.llm.train.job import Placement
from swift.llm.train.planning import resume
from swift.llm.train.planning.deepspeed_config import adopt_settings
from swift.llm.train.planning.identity import Identity, identity_of
from swift.llm.train.planning.ownership import Ownership, began_from
from swift.system.locks import is_locked

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    args: TrainArguments
    source: ModelSource
    start: Start
    identity: Identity
    resumes_own: bool  # The checkpoint that is resumed was written by this same job.
    folder: Path | None  # The run writes here. None stands for a new run folder under `--output_dir`.
    checkpoints: frozenset[Path]  # These were in `folder` when it was chosen.

    def check_unchanged(self) -> None:
        """Call this once the folder is locked, since another job may have ended in it after it was chosen."""
        if self.folder and {*latest.of_one_run(self.folder)} != self.checkpoints:
            raise UsageError(f"Another job has just written to {self.folder}. Start this one again.")


def find_origin(
    args: TrainArguments,
    task: Task[Any],
    find_model: Callable[[SourceSettings], ModelSource],
    placement: Callable[[], Placement],
) -> Origin:
    by_latest, output = resume.resumes_latest(args), output_folder(args.output_dir, args.model)
    # With `latest`, the identity must not depend on the checkpoints that it is compared with.
    start = _first_start(args) if by_latest else resume.find_start(args)
    source = find_model(resume.inherit_base(args, start).settings(SourceSettings))
    owner = _ownership(args, task, source, start, placement)
    if by_latest and (found := _newest_own(output, owner)):
        start = resume.start_from(found, args)
    elif by_latest and args.adapters:
        start = resume.find_start(args.filled_in(resume_from_checkpoint=None))

    resumes_own = start.resume is not None and owner.differences(start.resume.folder) == []
    inherited = owner.recorded_identity(start.resume) if start.resume and start.resume.args else {}
    if start.resume and inherited.get("task", task.name) != task.name:
        raise UsageError(
            f"{start.resume.folder} was trained by {inherited['task']}, so {task.name} cannot continue its steps. "
            f"To start from its weights, give it to {'--model' if args.tuner_type == 'full' else '--adapters'}."
        )
    is_named = bool(args.resume_from_checkpoint) and not by_latest
    folder = None if args.add_version else _own_folder(output, owner, start, is_named)
    checkpoints = frozenset(latest.of_one_run(folder) if folder else ())
    args = resume.inherit_base(args, start)
    source = replace(source, overrides=ModelOverrides.of(args.settings(SourceSettings)), scores=task.outputs is Scores)
    source = replace(source, pooling=task.pooling)
    if start.weights and args.tuner_type != "full":
        source = source.with_vocabulary_of(start.weights)
    return Origin(args, source, start, inherited | owner.identity, resumes_own, folder, checkpoints)


def _first_start(args: TrainArguments) -> Start:
    """A job that has checkpoints of its own no longer needs the adapter that it began from."""
    if not args.adapters or not Path(args.adapters[0]).expanduser().exists():
        return Start()
    start = resume.find_start(args.filled_in(resume_from_checkpoint=None))
    # A run folder that was given as the adapter now resolves to this job's own newest checkpoint.
    with suppress(UsageError):
        if start.weights and began_from(read_metadata(start.weights), args.adapters[0]):
            return Start()
    return start


def _ownership(
    args: TrainArguments, task: Task[Any], source: ModelSource, start: Start, placement: Callable[[], Placement]
) -> Ownership:
    settled = resume.keep_settings(resume.inherit_base(args, start), start)
    adopted = adopt_settings(settled, ranks=1)
    try:
        identity = identity_of(adopted, task, source, None if start.resume else start.weights)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    # Flags that a checkpoint or a missing adapter decides cannot tell two jobs apart.
    flags = identity.keys() - {"task", "task_settings"}
    settled_elsewhere = {name for name in flags if start.resume and getattr(settled, name) != getattr(args, name)}
    lost_adapter = args.adapters[0] if args.adapters and not start.weights else None
    if start.resume or lost_adapter is not None:
        settled_elsewhere |= {"adapters", *ADAPTER_FLAGS} - ({"lora_dropout"} & args.given)
    if lost_adapter is not None:
        settled_elsewhere |= {"chat_template", *resume.BASE_MODEL_FLAGS} - args.given
    identity = {name: value for name, value in identity.items() if name not in settled_elsewhere}
    return Ownership(settled, task, source, identity, placement, lost_adapter)


def _newest_own(output: Path, owner: Ownership) -> Path | None:
    verdicts = {path: owner.differences(path) for path in latest.candidates(output)}
    own = _of_this_length([path for path, differences in verdicts.items() if differences == []], owner)
    # A checkpoint without readable records may be this job's, unless it lies among another job's.
    of_others = {path.parent for path, differences in verdicts.items() if differences is not None and path not in own}
    unreadable = [path for path, differences in verdicts.items() if differences is None]
    unreadable = [path for path in unreadable if path.parent not in of_others - {path.parent for path in own}]
    if found := latest.candidates(output, {*own, *unreadable}.__contains__):
        if is_locked(found[0].parent):
            raise UsageError(f"Another job with these flags is writing to {found[0].parent}. Wait for it to end.")
        return latest.first_whole(found, output)
    afresh = "from --adapters" if owner.args.adapters else "afresh"
    if others := [(path, differences) for path, differences in verdicts.items() if differences is not None]:
        path, differences = min(others, key=lambda other: len(other[1]))
        logger.warning(
            "No checkpoint in %s is this job's, so the run starts %s. The nearest is %s: %s. "
            "To go on from it anyway, give its path to --resume_from_checkpoint.",
            *(output, afresh, path, "; ".join(differences) or "its run has more steps than this one"),
        )
    elif not owner.args.adapters:
        logger.warning("There is no checkpoint in %s yet, so the run starts afresh.", output)
    return None


def _of_this_length(own: list[Path], owner: Ownership) -> list[Path]:
    """A run of the same length comes first. Otherwise a shorter run is extended, and a longer one left alone."""
    records = [read_metadata(path) for path in own]
    within = [record for record in records if not owner.is_past_the_end(record)]
    too_long = {record.state.first_started for record in records if owner.is_past_the_end(record)}
    runs = {record.state.first_started for record in within if owner.has_same_length(record)}
    runs = runs or {record.state.first_started for record in within} - too_long
    return [record.folder for record in within if record.state.first_started in runs]


def _own_folder(output: Path, owner: Ownership, start: Start, is_named: bool) -> Path | None:
    """With `--add_version false`, a job whose `--output_dir` is taken gets a run folder inside it, and keeps that."""
    if not latest.of_one_run(output):
        return output
    earlier = start.resume.folder.parent if start.resume else output
    is_beside = earlier.parent == output and version_of(earlier) is not None
    if is_beside and not _why_taken(earlier, owner, start, is_named):
        return earlier
    if not (reason := _why_taken(output, owner, start, is_named)):
        return output
    logger.warning("%s holds another job's checkpoints (%s), so this job gets a run folder inside it.", output, reason)
    return None


def _why_taken(folder: Path, owner: Ownership, start: Start, is_named: bool) -> str | None:
    """Returns None where every checkpoint in the folder is this job's."""
    runs = set()
    for path in latest.of_one_run(folder):
        if differences := owner.differences(path):
            return "; ".join(differences)
        if differences is not None:
            if owner.is_past_the_end(record := read_metadata(path)):
                return f"{path.name} has more steps than this run"
            runs.add(record.state.first_started)
    if is_named and runs and start.resume and start.resume.state.first_started not in runs:
        return "they do not come from the run that is resumed"
    return None
