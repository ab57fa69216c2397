"""Writes the folder of an export, which is whole or absent whatever stops the job."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from swift.config.errors import UsageError
from swift.llm.checkpoint.run_folder import check_writable
from swift.system.files import cannot_write, draft_folder, sync

MODEL_FILES = (
    "*.safetensors",
    "*.index.json",
    "pytorch_model*.bin",
    "*.gguf",
    "Modelfile",
    "config.json",
    "*_config.json",
    "tokenizer.*",
    "chat_template.*",
)


def check_target(target: Path, exist_ok: bool, inputs: Sequence[Path] = ()) -> None:
    """Call it before any work. `inputs` are what the export reads, and must not replace."""
    if target.exists() and not (target.is_dir() and (exist_ok or not any(target.iterdir()))):
        raise UsageError(f"{target} exists already. Move it, or export with another --output_dir or --exist_ok true.")
    if target.is_mount():
        raise UsageError(f"{target} is a mount point, which cannot be replaced in one go. Give a folder inside it.")
    check_writable(target.parent)
    for path in inputs:
        if path.resolve().is_relative_to(target):
            raise UsageError(f"{target} holds {path}, which the export reads. Give another --output_dir.")


@contextmanager
def whole_folder(target: Path, replaces: Sequence[str] = MODEL_FILES) -> Iterator[Path]:
    """Yields a draft, which becomes `target` unless the block raises.

    Of an earlier `target`, what matches `replaces` or has a name that the draft uses goes. The rest is kept.
    """
    with scratch_folder(target) as draft:
        yield draft
        sync(*draft.rglob("*"), draft)
        _move_into_place(draft, target, replaces)


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Yields a hidden folder on the disk of `target`. It is removed afterwards, or after a kill by the next export."""
    try:
        with draft_folder(target) as folder:
            yield folder
    except (OSError, SafetensorError) as error:
        raise cannot_write(target, error) from None


def _move_into_place(draft: Path, target: Path, replaces: Sequence[str]) -> None:
    earlier = target.rename(draft.with_suffix(".replaced")) if target.exists() else None
    draft.rename(target)
    sync(target.parent)
    if earlier:
        for path in list(earlier.iterdir()):
            if not any(map(path.match, replaces)) and not (target / path.name).exists():
                path.rename(target / path.name)
        shutil.rmtree(earlier)
