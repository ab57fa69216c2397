"""Writes the folder of an export, which is whole or absent whatever stops the job."""

import glob
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from swift.config.errors import SwiftError, UsageError
from swift.llm.checkpoint.run_folder import check_writable
from swift.system.files import cannot_write, draft_folder, sync
from swift.system.locks import is_locked

MODEL_FILES = (
    "*.safetensors",
    "*.index.json",
    "pytorch_model*.bin",
    "*.gguf",
    "Modelfile",
    "config.json",
    "*_config.json",
    "tokenizer.*",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    *("pooling.json", "modules.json", "config_sentence_transformers.json", "1_Pooling", "1_LogitScore"),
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
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and report the system's errors only in their text.
        if isinstance(error, SwiftError) or not (isinstance(error, OSError) or "(os error" in str(error)):
            raise
        raise cannot_write(target, error) from None


def _move_into_place(draft: Path, target: Path, replaces: Sequence[str]) -> None:
    """Also rescues the user's files from an earlier folder that a killed export had set aside."""
    own = draft.with_suffix(".replaced")
    if target.exists():
        target.rename(own)
    draft.rename(target)
    sync(target.parent)
    for earlier in list(target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.replaced")):
        if earlier == own or not is_locked(earlier.with_suffix(".lock")):
            for path in list(earlier.iterdir()):
                if not any(map(path.match, replaces)) and not (target / path.name).exists():
                    path.rename(target / path.name)
            shutil.rmtree(earlier)
