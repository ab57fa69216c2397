"""Commits checkpoint folders atomically, checks that they are whole, prunes them, and says what a run starts from."""

import json
import logging
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from swift.config.errors import SwiftError, UsageError
from swift.llm.checkpoint.integrity import FileFacts, is_cut_short
from swift.llm.checkpoint.run_folder import set_aside
from swift.system.files import cannot_write, hidden_beside, replacing, sync, write_json
from swift.system.memory_files import MemoryFile

FORMAT_VERSION = 1
JOB_FORMAT_VERSION = 1
MANIFEST = "manifest.json"
JOB = "job.json"
OPTIMIZER = "optimizer"
FOREIGN_OPTIMIZER = "optimizer.pt"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainerState:
    """This is `trainer_state.json`. Its first fields are named as transformers' Trainer names them."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    best_metric: float | None = None
    best_model_checkpoint: str | None = None
    log_history: list[dict[str, Any]] = field(default_factory=list)
    unlogged_steps: list[dict[str, Any]] = field(default_factory=list)
    rows_per_step: int = 0
    max_tokens_per_micro_batch: int = 0
    compiled: bool = False
    ranks: int = 0
    data_fingerprint: str = ""
    first_started: str = ""
    data_restart: int = 0  # The data began again after this step.
    rows_left_out: int = 0  # This many rows are left out of each epoch.
    saves_without_gain: int = 0
    skipped_in_a_row: int = 0
    loss_scale: dict[str, Any] | None = None
    stream: dict[str, Any] | None = None  # A stream goes on from this `StreamPosition`.


@dataclass(frozen=True)
class JobRecord:
    """This is `job.json`. It is empty for a checkpoint that has no such file."""

    identity: dict[str, Any] = field(default_factory=dict)
    non_finite_steps: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: TrainerState
    args: dict[str, Any]
    job: JobRecord = field(default_factory=JobRecord)


class DamagedError(UsageError):
    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"{folder} is damaged: {fault}. Give its run folder, to resume from the newest whole one.")
        self.fault = fault


def read_checkpoint(folder: Path, weights_only: bool = False) -> Checkpoint:
    """Raises unless the folder is a whole checkpoint in a format that this release knows."""
    if not folder.is_dir():
        raise UsageError(f"There is no checkpoint folder {folder}.")
    if not (folder / MANIFEST).is_file():
        raise DamagedError(folder, f"it has no {MANIFEST}, so it is unfinished or holds no weights")
    with _reading_records(folder):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} has format {manifest['format_version']}. Upgrade swift-lockstep to read it.")
        for name, size in manifest["files"].items():
            if weights_only and (name.startswith(OPTIMIZER) or not name.endswith(".safetensors")):
                continue
            if fault := FileFacts(size, manifest.get("samples", {}).get(name)).fault_of(folder / name):
                raise DamagedError(folder, f"{name} {fault}")
    return read_metadata(folder)


def read_metadata(folder: Path) -> Checkpoint:
    """Does not look at the weights, which may be damaged."""
    with _reading_records(folder):
        job = JobRecord()
        if (folder / JOB).exists():
            saved = json.loads((folder / JOB).read_bytes())
            if (version := saved["format_version"]) > JOB_FORMAT_VERSION:
                raise UsageError(f"{folder / JOB} has format {version}. Upgrade swift-lockstep to read it.")
            job = JobRecord(dict(saved["identity"]), list(saved["non_finite_steps"]))
        state = TrainerState(**json.loads((folder / "trainer_state.json").read_bytes()))
        return Checkpoint(folder, state, dict(json.loads((folder / "args.json").read_bytes())), job)


@contextmanager
def _reading_records(folder: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise DamagedError(folder, f"its records cannot be read ({error!r})") from None


def is_foreign(folder: Path) -> bool:
    """Says whether ms-swift, transformers' Trainer or PEFT wrote these weights."""
    has_weights = (folder / "adapter_config.json").is_file() or (folder / "config.json").is_file()
    return has_weights and not (folder / MANIFEST).exists() and not any(folder.glob("optimizer/*.safetensors"))


def read_foreign(folder: Path) -> Checkpoint | None:
    """Returns None for a checkpoint that records no step."""
    if not (path := folder / "trainer_state.json").is_file():
        return None
    if not (weights := [*folder.glob("*model*.safetensors"), *folder.glob("*_model*.bin")]):
        raise DamagedError(folder, "it holds no weights")
    if cut := next(filter(is_cut_short, [*weights, *folder.glob(FOREIGN_OPTIMIZER)]), None):
        raise DamagedError(folder, f"{cut.name} is cut short")
    try:
        state = json.loads(path.read_bytes())
        return Checkpoint(folder, TrainerState(int(state["global_step"]), int(state.get("max_steps") or 0)), {})
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise DamagedError(folder, f"{path.name} gives no global_step ({error!r})") from None


def committed(run: Path) -> list[Path]:
    found = [path.parent for path in run.glob(f"checkpoint-*/{MANIFEST}")]
    return sorted((folder for folder in found if has_numbered_name(folder)), key=step_of)


def has_numbered_name(folder: Path) -> bool:
    return folder.name.removeprefix("checkpoint-").isdecimal()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def stage(checkpoint: Path) -> Path:
    """Makes a hidden folder to fill. Its name is new each time, since a rank that was cut off may still be writing."""
    staging = hidden_beside(checkpoint)
    try:
        staging.mkdir()
    except OSError as error:
        raise cannot_save(staging, error) from None
    return staging


def hand_in(own: Path, staging: Path) -> dict[str, FileFacts]:
    """Syncs one writer's files, on the node that wrote them, and moves them to their places."""
    files = {}
    for path in [path for path in own.rglob("*") if path.is_file()]:
        sync(path)
        name = str(path.relative_to(own))
        files[name] = FileFacts.of(path)
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        path.replace(staging / name)
    shutil.rmtree(own)
    return files


def commit(staging: Path, checkpoint: Path, files: Mapping[str, FileFacts]) -> None:
    """Gives the folder its manifest and then its name, so that a checkpoint is whole or absent."""
    sizes = {name: facts.size for name, facts in sorted(files.items())}
    samples = {name: facts.sample for name, facts in sorted(files.items()) if facts.sample is not None}
    write_json(staging / MANIFEST, {"format_version": FORMAT_VERSION, "files": sizes, "samples": samples})
    sync(staging / MANIFEST, *{(staging / name).parent for name in files}, staging)
    set_aside(checkpoint)
    staging.rename(checkpoint)
    sync(checkpoint.parent)


def cannot_save(staging: Path, error: Exception) -> SwiftError:
    return cannot_write(staging.with_name(staging.name.split(".")[1]), error, "Earlier checkpoints are untouched.")


def write_records(folder: Path, state: TrainerState, args: dict[str, Any], job: JobRecord | None = None) -> None:
    if job is not None:
        write_json(folder / JOB, {"format_version": JOB_FORMAT_VERSION, **asdict(job)})
    write_json(folder / "trainer_state.json", asdict(state))
    write_json(folder / "args.json", args)


def link(name: str, checkpoint: Path) -> None:
    """Points a link beside the checkpoint at it, where the file system has links."""
    with suppress(OSError), replacing(checkpoint.with_name(name)) as draft:
        draft.unlink(missing_ok=True)
        draft.symlink_to(checkpoint.name)


def prune(checkpoints: list[Path], limit: int | None, best: Path | None, spared: Collection[Path] = ()) -> list[Path]:
    """Removes the oldest until `limit` are left, but never the newest, the best or a spared one. Returns those kept."""
    excess = max(0, len(checkpoints) - limit) if limit and limit > 0 else 0
    removed = [folder for folder in checkpoints[:-1] if folder != best and folder not in spared][:excess]
    for folder in removed:
        if folder.exists():
            hidden = folder.rename(hidden_beside(folder, "pruned"))
            shutil.rmtree(hidden, ignore_errors=True)  # The rename keeps a half-deleted checkpoint from being found.
    return [folder for folder in checkpoints if folder not in removed]


@dataclass(frozen=True)
class Start:
    weights: Path | None = None  # This is an adapter, or a whole model that stands in for `--model`.
    resume: Checkpoint | None = None  # This checkpoint's steps are continued.
    with_optimizer: bool = False
    snapshot: tuple[MemoryFile, ...] = ()  # Each rank has a file, with the weights and optimizer of `resume`'s step.


def has_optimizer(folder: Path) -> bool:
    if not (found := (folder / OPTIMIZER).is_dir() or (folder / FOREIGN_OPTIMIZER).is_file()):
        logger.warning("%s holds no optimizer state that can be read here, so that starts afresh.", folder)
    return found
