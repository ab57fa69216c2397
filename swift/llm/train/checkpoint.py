"""A checkpoint folder: how one is committed, recognised as whole, and pruned."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.llm.train.run_folder import set_aside

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class TrainerState:
    """`trainer_state.json`. The first fields are named as transformers' Trainer names them."""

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
    data_restart: int = 0  # the step after which the rows began anew
    skipped_in_a_row: int = 0
    loss_scale: dict[str, Any] | None = None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: TrainerState
    args: dict[str, Any]


def read_checkpoint(folder: Path) -> Checkpoint:
    """Raises unless the folder is a whole checkpoint in a format that this release knows."""
    if not folder.is_dir():
        raise UsageError(f"There is no checkpoint folder {folder}.")
    if not (folder / MANIFEST).is_file():
        inside = max(committed(folder), key=step_of, default=None)
        advice = f"Did you mean {inside}?" if inside else "It is unfinished, or holds no weights."
        raise UsageError(f"{folder} is not a checkpoint: it has no {MANIFEST}. {advice}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} has format {manifest['format_version']}. Upgrade swift-lockstep to read it.")
        for name, size in manifest["files"].items():
            found = (folder / name).stat().st_size if (folder / name).is_file() else None
            if found != size:
                fault = "is missing" if found is None else f"has {found} bytes in place of {size}"
                raise UsageError(f"{folder} is damaged: {name} {fault}. Resume from an earlier checkpoint.")
        state = TrainerState(**json.loads((folder / "trainer_state.json").read_bytes()))
        return Checkpoint(folder, state, json.loads((folder / "args.json").read_bytes()))
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise UsageError(f"{folder} is damaged: its records cannot be read ({error!r}).") from None


def is_foreign(folder: Path) -> bool:
    """Whether ms-swift, transformers' Trainer or PEFT wrote these weights."""
    has_weights = (folder / "adapter_config.json").is_file() or (folder / "config.json").is_file()
    return has_weights and not (folder / MANIFEST).exists() and not any(folder.glob("optimizer/*.safetensors"))


def read_foreign(folder: Path) -> Checkpoint | None:
    """None where it records no step."""
    if not (path := folder / "trainer_state.json").is_file():
        return None
    try:
        state = json.loads(path.read_bytes())
        return Checkpoint(folder, TrainerState(int(state["global_step"]), int(state.get("max_steps") or 0)), {})
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise UsageError(f"{path} is damaged: it gives no global_step ({error!r}).") from None


def committed(run: Path) -> list[Path]:
    found = [path.parent for path in run.glob(f"checkpoint-*/{MANIFEST}")]
    return sorted((folder for folder in found if folder.name.removeprefix("checkpoint-").isdigit()), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


@contextmanager
def staged(checkpoint: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, then syncs it and gives it its name. A checkpoint is whole or absent."""
    staging = checkpoint.with_name(f".{checkpoint.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        files = {str(path.relative_to(staging)): path.stat().st_size for path in staging.rglob("*") if path.is_file()}
        write_json(staging / MANIFEST, {"format_version": FORMAT_VERSION, "files": dict(sorted(files.items()))})
        for path in (*staging.rglob("*"), staging):
            sync(path)
        set_aside(checkpoint)
        staging.rename(checkpoint)
        sync(checkpoint.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_records(folder: Path, state: TrainerState, args: dict[str, Any]) -> None:
    write_json(folder / "trainer_state.json", asdict(state))
    write_json(folder / "args.json", args)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n", encoding="utf-8")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link(name: str, checkpoint: Path) -> None:
    """Points a link beside the checkpoint at it, where the file system has links."""
    pending = checkpoint.with_name(f".{name}.partial")
    with suppress(OSError):
        pending.unlink(missing_ok=True)
        pending.symlink_to(checkpoint.name)
        pending.replace(checkpoint.with_name(name))


def prune(checkpoints: list[Path], limit: int | None, best: Path | None) -> list[Path]:
    """Removes the oldest until `limit` are left, but never the newest or the best. Returns those kept."""
    excess = max(0, len(checkpoints) - limit) if limit and limit > 0 else 0
    doomed = [folder for folder in checkpoints[:-1] if folder != best][:excess]
    for folder in doomed:
        if folder.exists():
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.pruned")))  # never half there under its name
    return [folder for folder in checkpoints if folder not in doomed]
