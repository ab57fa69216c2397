"""Keeps prepared rows between runs, under a key made of everything that could change their tokens."""

from __future__ import annotations

import hashlib
import inspect
import json
import logging
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift.llm.data.chat.template import freeze_time
from swift.llm.data.store.examples import RowFormat
from swift.llm.data.store.inputs import Inputs, read_system_prompt
from swift.llm.data.store.prepare import PreparedData, StreamLimit, prepare_data
from swift.llm.data.store.row_store import RowStore
from swift.system.cache_folder import cache_folder

if TYPE_CHECKING:
    from swift.llm.data.media.processor import MediaProcessor
    from swift.llm.data.settings import DataSettings

logger = logging.getLogger(__name__)

KEPT_DAYS = 14
KEPT_BYTES = 50 * 2**30

_SUMMARY = "summary.json"
_HASHED_WHOLE = 256 * 2**20


def prepare_cached(
    settings: DataSettings,
    row_format: RowFormat,
    tokenizer: Any,
    max_length: int,
    folder: Path,
    now: datetime,
    vision: MediaProcessor | None = None,
    shared: bool = False,
    limit: StreamLimit | None = None,
) -> PreparedData:
    """Rows with images are not cached, since their files have to be checked anew, and nor are streams."""
    if limit or not settings.load_from_cache_file:
        return prepare_data(settings, row_format, tokenizer, max_length, folder, now, vision, limit)
    inputs = Inputs.of(settings, row_format)
    files = _identities(inputs)
    entry = cache_folder("rows") / _key(settings, [files, _described(row_format)], tokenizer, max_length, now, vision)
    # Ranks on other machines could not follow a link into this one's cache.
    if cached := _fetch(entry, folder, shutil.copyfile if shared else os.symlink):
        return cached
    notices = BufferingHandler(capacity=2**30)
    logging.getLogger("swift.llm.data").addHandler(notices)
    try:
        data = prepare_data(settings, row_format, tokenizer, max_length, folder, now, vision)
    finally:
        logging.getLogger("swift.llm.data").removeHandler(notices)
    may_have_media = data.dummies or (vision and data.dropped)
    if not may_have_media and files == _identities(inputs):  # No file changed meanwhile.
        try:
            summary = {"dropped": data.dropped, "template_variables": data.template_variables}
            _keep(folder, entry, summary | {"notices": [note.getMessage() for note in notices.buffer]})
        except OSError as error:
            logger.warning("The prepared rows are not cached in %s: %s. Set SWIFT_CACHE.", entry.parent, error.strerror)
    return data


def _key(
    settings: DataSettings,
    files: list[object],
    tokenizer: Any,
    max_length: int,
    now: datetime,
    vision: MediaProcessor | None,
) -> str:
    templates = tokenizer.chat_template
    templates = [
        freeze_time(text or "", now) for text in (templates.values() if isinstance(templates, dict) else [templates])
    ]
    facts = [
        settings.cache_key,
        files,
        [max_length, read_system_prompt(settings.system), vision and vision.placeholders],
        [templates, time.time() if "strftime_now" in "".join(templates) else None],
        [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens],
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else pickle.dumps(tokenizer),
        [version(name) for name in ("transformers", "tokenizers", "jinja2")],
        [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))],
    ]
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]


def _described(row_format: RowFormat) -> object:
    """A task's code may lie outside this package, and may be edited between runs."""
    try:
        return repr(row_format), [
            inspect.getsource(sys.modules[cls.__module__]) for cls in type(row_format).__mro__[:-1]
        ]
    except (OSError, TypeError):  # A notebook's code has no file, so its rows are never found again.
        return time.time()


def _identities(inputs: Inputs) -> list[object]:
    return [
        [(str(path), file_identity(path)) for path in source.paths()] for source in (*inputs.train, *inputs.validation)
    ]


def file_identity(path: Path) -> object:
    """A large file goes by its times, of which `ctime` cannot be set back."""
    status = path.stat()
    if status.st_size > _HASHED_WHOLE:
        return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fetch(entry: Path, folder: Path, instead_of_linking: Callable[[Path, Path], object]) -> PreparedData | None:
    try:
        summary = json.loads((entry / _SUMMARY).read_bytes())
        if _files(entry) != summary["files"]:
            raise ValueError("it is damaged")
        _link(summary["files"], entry, folder, instead_of_linking)
        train = RowStore(folder / "train")
        validation = RowStore(folder / "validation") if (folder / "validation").exists() else None
    except (OSError, ValueError, KeyError):
        for damaged in (entry, folder / "train", folder / "validation"):
            shutil.rmtree(damaged, ignore_errors=True)
        return None
    with suppress(OSError):
        os.utime(entry)
    for notice in summary["notices"]:
        logger.warning("%s", notice)
    return PreparedData(train, validation, summary["dropped"], {}, True, summary["template_variables"])


def _keep(folder: Path, entry: Path, summary: dict[str, Any]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
        draft = Path(scratch, "entry")
        _link(_files(folder), folder, draft, shutil.copyfile)
        (draft / _SUMMARY).write_text(json.dumps(summary | {"files": _files(draft)}))
        with suppress(OSError):  # Another job was faster.
            draft.rename(entry)
    _evict(entry.parent)


def _evict(root: Path) -> None:
    total = 0
    with suppress(OSError):  # Another job is evicting too.
        for age, entry in enumerate(sorted(root.iterdir(), key=os.path.getmtime, reverse=True)):
            total += sum(_files(entry).values())
            is_old = time.time() - entry.stat().st_mtime > KEPT_DAYS * 86_400
            if is_old or (age and total > KEPT_BYTES and not entry.name.startswith(".")):
                shutil.rmtree(entry)


def _files(folder: Path) -> dict[str, int]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != _SUMMARY)
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths}


def _link(names: dict[str, int], source: Path, target: Path, instead: Callable[[Path, Path], object]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if "/" not in name:  # The held-out rows go to the user, who may edit them.
            shutil.copyfile(source / name, target / name)
            continue
        try:
            os.link(source / name, target / name)
        except OSError:
            instead(source / name, target / name)
