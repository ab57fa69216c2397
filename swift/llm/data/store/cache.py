"""Keeps prepared rows between runs, under a key made of everything that could change their tokens."""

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
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from swift.llm.data.chat.template import freeze_time
from swift.llm.data.chat.weights import Weigher
from swift.llm.data.store.exports import open_exports, other_loss_flag
from swift.llm.data.store.inputs import Inputs, read_system_prompt
from swift.llm.data.store.prepare import PreparedData, prepare_data
from swift.llm.data.store.request import DataRequest
from swift.llm.data.store.row_store import RowStore
from swift.system.files import cache_folder

logger = logging.getLogger(__name__)

KEPT_DAYS = 14
KEPT_BYTES = 50 * 2**30

_SUMMARY = "summary.json"
_HASHED_WHOLE = 256 * 2**20
_Copy = Callable[[Path, Path], object]


def prepare_cached(request: DataRequest, shared: bool = False) -> PreparedData:
    """Rows with images are not cached, since their files have to be checked anew, and nor are streams."""
    inputs, folder = Inputs.of(request.settings, request.row_format), request.folder
    # Ranks on other machines could not follow a link into this one's cache.
    instead_of_linking: _Copy = shutil.copyfile if shared else os.symlink
    if exported := _as_exported(request, inputs, instead_of_linking):
        return exported
    if request.limit or not request.settings.load_from_cache_file:
        return prepare_data(request)
    files = _identities(inputs)
    entry = cache_folder("rows") / _key(request, inputs, files)
    if cached := _fetch(entry, folder, instead_of_linking):
        return cached
    notices = BufferingHandler(capacity=2**30)
    logging.getLogger("swift.llm.data").addHandler(notices)
    try:
        data = prepare_data(request)
    finally:
        logging.getLogger("swift.llm.data").removeHandler(notices)
    may_have_media = data.dummies or (request.vision and data.dropped)
    if not may_have_media and files == _identities(inputs):  # No file changed meanwhile.
        try:
            summary = {"dropped": data.dropped, "template_variables": data.template_variables}
            _keep(folder, entry, summary | {"notices": [note.getMessage() for note in notices.buffer]})
        except OSError as error:
            logger.warning("The prepared rows are not cached in %s: %s. Set SWIFT_CACHE.", entry.parent, error.strerror)
    return data


def _as_exported(request: DataRequest, inputs: Inputs, instead_of_linking: _Copy) -> PreparedData | None:
    """Takes exported stores as they are, unless their rows must be chosen, joined or cut."""
    sides = {"train": inputs.train, "validation": inputs.validation}
    is_whole = not (request.limit or inputs.held_out_ratio or any(source.sample for source in inputs.sources))
    if not is_whole or not inputs.is_all_exported or len(inputs.exports) != sum(map(bool, sides.values())):
        return None
    if any(one.manifest.has_media or one.manifest.longest > request.max_length for one in inputs.exports):
        return None
    if any(other_loss_flag(one, request) for one in inputs.exports):
        return None
    open_exports(request, inputs)
    stores = []
    for side, export in zip(sides, inputs.exports, strict=False):
        (path := request.folder / side).mkdir(parents=True)
        for name in export.manifest.files:
            _link_file(export.path.absolute() / name, path / name, instead_of_linking)
        stores.append(RowStore(path))
    variables = inputs.exports[0].manifest.template_variables
    return PreparedData(stores[0], stores[1] if stores[1:] else None, {}, cached=True, template_variables=variables)


def _key(request: DataRequest, inputs: Inputs, files: list[object]) -> str:
    settings, tokenizer, vision = request.settings, request.tokenizer, request.vision
    own = tokenizer.chat_template
    templates = [freeze_time(text or "", request.now) for text in (own.values() if isinstance(own, dict) else [own])]
    preprocessors = [one for source in inputs.sources for one in source.preprocessors if one]
    facts = [
        [settings.cache_key, files, request.row_format.cache_key, _code_of(request.row_format)],
        [(vars(plugin), _code_of(plugin)) for plugin in (*preprocessors, *Weigher(settings).scales)],
        [path.read_bytes() for path in _plugin_files(settings.external_plugins)],
        [request.max_length, read_system_prompt(settings.system), vision and vision.placeholders],
        [templates, time.time() if "strftime_now" in "".join(templates) else None],
        [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens],
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else pickle.dumps(tokenizer),
        [version(name) for name in ("transformers", "tokenizers", "jinja2")],
        [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))],
    ]
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]


def _code_of(instance: object) -> object:
    """The code of a task or a plug-in may lie outside this package, and may be edited between runs."""
    try:
        return [inspect.getsource(sys.modules[cls.__module__]) for cls in type(instance).__mro__[:-1]]
    except (OSError, TypeError, KeyError):  # A notebook's code has no file, so its rows are never found again.
        return time.time()


def _plugin_files(plugins: Iterable[str]) -> Iterator[Path]:
    """Each plug-in, and the modules beside it that have been imported."""
    for plugin in (Path(name).expanduser().absolute() for name in plugins):
        yield plugin
        beside = {path.stem for path in plugin.parent.iterdir()} - {"swift", "__main__"}
        for name in sorted(name for name in list(sys.modules) if name.partition(".")[0] in beside):
            if (file := Path(getattr(sys.modules[name], "__file__", None) or "")).is_relative_to(plugin.parent):
                yield file


def _identities(inputs: Inputs) -> list[object]:
    files = [[(str(path), file_identity(path)) for path in source.paths()] for source in inputs.sources]
    return [*files, *(export.manifest for export in inputs.exports)]


def file_identity(path: Path) -> object:
    """A large file is identified by its size and times, of which `ctime` cannot be set back."""
    status = path.stat()
    if status.st_size > _HASHED_WHOLE:
        return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fetch(entry: Path, folder: Path, instead_of_linking: _Copy) -> PreparedData | None:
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


def _link(names: Iterable[str], source: Path, target: Path, instead: _Copy) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if "/" not in name:  # The held-out rows go to the user, who may edit them.
            shutil.copyfile(source / name, target / name)
        else:
            _link_file(source / name, target / name, instead)


def _link_file(source: Path, target: Path, instead: _Copy) -> None:
    try:
        os.link(source, target)
    except OSError:
        instead(source, target)
