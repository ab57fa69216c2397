"""Resolves an entry of `--dataset` (a path, a glob or a hub id) to its files, and samples and holds out their rows."""

import glob
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.typing import NDArray

from swift.config.errors import UsageError
from swift.dataset import RowPreprocessor
from swift.llm import hub
from swift.llm.data.readers import SUFFIXES, read_records, suffix_of
from swift.llm.data.readers.bookmark import Bookmark
from swift.llm.data.readers.exported import ExportedFolder
from swift.llm.data.readers.preprocessing import fresh_copy, preprocessed, resolve
from swift.llm.data.readers.sized_file import LocalFile, RemoteFile, SizedFile
from swift.llm.data.readers.stalls import ReadingActivity, each_watched
from swift.llm.data.records import Record
from swift.llm.data.settings import ReaderSettings
from swift.system.plugins import run_plugins
from swift.system.text import without_secrets

logger = logging.getLogger(__name__)

_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "configuration.json")
_LEFTOVER = re.compile(r"(^|/)(\.|__MACOSX|~\$|cache-[0-9a-f]{16}|(readme|license)(\.txt)?$)", re.IGNORECASE)
_TRAIN, _OTHER_SPLIT = (
    re.compile(rf"(^|[/_.-])({names})([/_.\d-])", re.IGNORECASE)
    for names in ("train", "test|val|valid|validation|dev|eval")
)
# ms-swift's examples name these by their ModelScope ids.
_ON_HUGGING_FACE = {
    "swift/self-cognition": "modelscope/self-cognition",
    "AI-ModelScope/alpaca-gpt4-data-en": "vicgalle/alpaca-gpt4",
    "AI-ModelScope/alpaca-gpt4-data-zh": "llm-wizard/alpaca-gpt4-data-zh",
}


@dataclass(frozen=True)
class HubFile:
    repository: hub.Repository
    name: str

    def fetch(self) -> Path:
        return self.repository.download([glob.escape(self.name)]) / self.name


File = Path | HubFile | ExportedFolder


def name_of(file: File) -> str:
    if isinstance(file, HubFile):
        return f"{file.repository.id}/{file.name}"
    return str(file if isinstance(file, Path) else file.path)


def open_file(file: File) -> SizedFile:
    """A hub's file is read over the network, unless the server cannot send a part of it."""
    if isinstance(file, HubFile):
        if (first := file.repository.read(file.name, 0, 1)) is not None:
            return RemoteFile(file.repository, file.name, first.file_size)
        logger.warning("The hub sends only whole files, so each of %s is downloaded in its turn.", file.repository.id)
    return LocalFile(file if isinstance(file, Path) else file.fetch())


@dataclass(frozen=True)
class Selection:
    """A record is trained on `copies` times per epoch, or is held out for validation."""

    record: Record
    copies: int = 1
    held_out: bool = False


@dataclass(frozen=True)
class DataSource:
    name: str
    files: tuple[File, ...]
    settings: ReaderSettings
    sample: int | None = None
    preprocessor: RowPreprocessor | None = None  # A plug-in has registered this for all the files.

    @classmethod
    def parse(cls, spec: str, settings: ReaderSettings) -> Self:
        """Reads `name` or `name#N`. An existing file wins, so a name may contain `#`."""
        run_plugins(settings.external_plugins)
        name, sample = spec, None
        if not os.path.exists(os.path.expanduser(name)) and "#" in name:
            stem, _, count = name.rpartition("#")
            if re.fullmatch(r"0*[1-9][0-9]{0,11}", count):
                name, sample = stem, int(count)
            elif os.path.exists(os.path.expanduser(stem)):
                raise UsageError(f"{spec}: what follows # must be a number of rows above 0, as in {stem}#500.")
        place, preprocessor = resolve(name, settings)
        return cls(name, tuple(locate(place, settings)), settings, sample, preprocessor)

    @property
    def exports(self) -> list[ExportedFolder]:
        return [file for file in self.files if isinstance(file, ExportedFolder)]

    @cached_property
    def preprocessors(self) -> list[RowPreprocessor | None]:
        """One for each file. A folder or a glob may hold a file that is registered by itself."""
        return [
            self.preprocessor or (resolve(str(file), self.settings)[1] if isinstance(file, Path) else None)
            for file in self.files
        ]

    def paths(self) -> Iterator[Path]:
        """A hub's file is downloaded only when it is reached."""
        return (file if isinstance(file, Path) else file.fetch() for file in self.files)

    def records(self) -> Iterator[Record]:
        copies = dict[int, RowPreprocessor]()
        for index, file in enumerate(self.files):
            if self.settings.streams:
                activity = ReadingActivity(name_of(file))
                yield from each_watched(self._streamed(index, copies, activity), activity, self.settings.stall_timeout)
            else:
                yield from self.records_of(index, copies)

    def _streamed(self, index: int, copies: dict[int, RowPreprocessor], activity: ReadingActivity) -> Iterator[Record]:
        with open_file(self.files[index]) as opened:
            opened.on_read = partial(activity.beat, activity.file)
            yield from self.records_of(index, copies, opened, Bookmark())

    def records_of(
        self,
        index: int,
        copies: dict[int, RowPreprocessor],
        opened: SizedFile | None = None,
        bookmark: Bookmark | None = None,
    ) -> Iterator[Record]:
        """Reads one file. `copies` keeps the preprocessors from file to file, by the ids of the registered ones."""
        file, encoding, renames = self.files[index], self.settings.encoding, self.settings.columns or {}
        path = opened.path if opened else file if isinstance(file, Path) else file.fetch()
        if (preprocessor := self.preprocessors[index]) is None:
            return read_records(path, encoding, renames, opened, bookmark)
        if id(preprocessor) not in copies:
            copies[id(preprocessor)] = fresh_copy(preprocessor)
        records = read_records(path, encoding, {**preprocessor.columns, **renames}, opened, bookmark)
        return preprocessed(records, copies[id(preprocessor)], renames)

    def selections(self, held_out_ratio: float, seed: int) -> Iterator[Selection]:
        """Yields the sampled records in file order."""
        if self.sample is None and not held_out_ratio:
            yield from map(Selection, self.records())
            return
        size = sum(1 for _ in self.records())
        if size == 0:
            return
        wanted = self.sample or size
        if wanted > size:
            logger.warning("%s has %d rows and %d were asked for, so rows are repeated.", self.name, size, wanted)
        copies, held_out = draw(size, wanted, held_out_ratio, seed)
        for record, count, held in zip(self.records(), copies, held_out, strict=False):
            if count:
                yield Selection(record, int(count), bool(held))

    def stream(self, held_out_ratio: float) -> Iterator[Selection]:
        """Needs no count of the rows: `#N` takes the first N, and held-out rows are evenly spaced."""
        for index, record in enumerate(islice(self.records(), self.sample)):
            yield Selection(record, held_out=is_held_out(index, held_out_ratio))


def is_held_out(index: int, ratio: float) -> bool:
    return math.ceil(index * ratio) > math.ceil(max(0, index - 1) * ratio)


def draw(size: int, wanted: int, held_out_ratio: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the number of copies of each of `size` rows, `wanted` in all, and whether each is held out.

    Rows are held out before any are repeated, so that no validation row is also trained on.
    """
    distinct = min(size, wanted)
    # The product is rounded first, because 100 * 0.29 is a little under 29.
    share = int(round(distinct * held_out_ratio, 6))
    held_count = min(max(share, 1), distinct - 1) if held_out_ratio else 0
    # RandomState's stream is frozen, so a run resumed under another NumPy draws the same rows.
    held, kept = np.split(np.random.RandomState(seed % 2**32).permutation(size), [held_count])
    whole, remainder = divmod(wanted - held_count, len(kept))

    copies = np.ones(size, np.int64)
    copies[kept] = whole
    copies[kept[:remainder]] += 1
    held_out = np.zeros(size, np.bool_)
    held_out[held] = True
    return copies, held_out


def locate(name: str, settings: hub.HubSettings) -> Sequence[File]:
    """A path that exists wins over every other reading, so a file's name may hold any character."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return _at(Path(path))
    if matches := sorted(glob.glob(path, recursive=True), key=_naturally):
        found = (Path(match) for match in matches if not _is_metadata(os.path.basename(match)))
        if files := list(dict.fromkeys(file for match in found for file in _at(match))):
            return files
    prefix, rest = (name[:4], name[4:]) if name.startswith(hub.PREFIXES) else ("", path)
    stem, _, subsets = rest.partition(":")
    if subsets and os.path.isdir(stem) and not prefix:
        return _in_folder(Path(stem), subsets)
    if prefix or (hub.ID.fullmatch(stem) and suffix_of(stem) not in SUFFIXES and not _starts_in_a_folder(stem)):
        return _on_hub(hub.Repository.named(prefix + stem, "dataset", settings), subsets)
    where = "" if os.path.isabs(path) else f" in {Path.cwd()}"
    raise UsageError(f"{without_secrets(path)}: no such data file{where}. Give a file, a folder, a glob or a hub id.")


def _starts_in_a_folder(name: str) -> bool:
    """Run in a clone of ms-swift, swift/self-cognition would look like a mistyped path."""
    return name not in _ON_HUGGING_FACE and os.path.isdir(name.partition("/")[0])


def _at(path: Path) -> Sequence[File]:
    if ExportedFolder.is_at(path):
        return [ExportedFolder(path)]
    if ExportedFolder.is_at(path / "train"):
        raise UsageError(f"{path} is a whole export. Give {path / 'train'} for training, and its val for validation.")
    if path.is_dir():
        return _in_folder(path)
    if not path.is_file():  # A pipe could block for ever, and cannot be read twice.
        raise UsageError(f"{path}: this is a pipe or a device. Give the path of a file.")
    return [path]


def _in_folder(folder: Path, subsets: str = "") -> list[Path]:
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    chosen = _choose(str(folder), names, folder / "README.md", subsets)
    if len(kinds := sorted(set(map(suffix_of, chosen)))) > 1:
        logger.warning("%s: files of several kinds are read (%s). A glob takes fewer.", folder, ", ".join(kinds))
    return [folder / name for name in chosen]


def _on_hub(repository: hub.Repository, subsets: str) -> Sequence[Path | HubFile]:
    if repository.id.endswith("/self-cognition") and subsets:
        logger.warning("The subset :%s is not needed: the chat template writes the empty <think> block.", subsets)
        subsets = ""
    if not repository.on_modelscope:
        repository = replace(repository, id=_ON_HUGGING_FACE.get(repository.id, repository.id))
    if (names := repository.listing()) is None:
        return _in_folder(repository.download(), subsets)
    card = repository.download(["README.md"]) / "README.md" if "README.md" in names else None
    return [HubFile(repository, name) for name in _choose(repository.id, names, card, subsets)]


def _choose(where: str, names: list[str], card: Path | None, subsets: str) -> list[str]:
    """Picks the training split of the subsets, by the data set's card or else by the files' names."""
    names = sorted((name for name in names if suffix_of(name) in SUFFIXES and not _is_metadata(name)), key=_naturally)
    if not names:
        raise UsageError(f"{where} holds no data file. These are read, also gzipped: {', '.join(SUFFIXES)}.")
    listed = _subsets_in(card)
    if not subsets and len(listed) > 1 and "default" not in listed:
        raise UsageError(f"{where} has several subsets. Add one, as in {where}:{min(listed)}: {', '.join(listed)}.")
    wanted = subsets.split("/") if subsets else ["default"]
    if subsets == "all" or (not subsets and len(listed) < 2):
        wanted = list(listed)
    chosen = [] if wanted else names
    for subset in wanted:
        patterns = listed.get(subset) or [f"{subset}/*", f"*/{subset}/*", f"{subset}.*"]
        if not (own := [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]):
            raise UsageError(f"{where} has no subset {subset!r}. It lists: {', '.join(listed) or 'none'}.")
        chosen += own
    others = [name for name in chosen if _OTHER_SPLIT.search(name) and not _TRAIN.search(name)]
    if others and any(map(_TRAIN.search, chosen)):
        logger.warning("%s: only the training split is read, and not %s.", where, ", ".join(others[:3]))
        chosen = [name for name in chosen if name not in others]
    return list(dict.fromkeys(chosen))


def _subsets_in(card: Path | None) -> dict[str, list[str]]:
    """Reads the patterns of each subset's training files from the YAML header of a data set's README."""
    try:
        configs = yaml.safe_load(card.read_text("utf-8").split("---", 2)[1])["configs"] if card else []
        return {str(config["config_name"]): _patterns(config.get("data_files") or []) for config in configs}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        return {}


def _patterns(files: Any) -> list[str]:
    if isinstance(files, str):
        return [files.replace("**/", "*")]
    training = [entry for entry in files if isinstance(entry, dict) and str(entry["split"]).startswith("train")]
    entries = (entry["path"] if isinstance(entry, dict) else entry for entry in training[:1] or files)
    return [pattern for entry in entries for pattern in _patterns(entry)]


def _is_metadata(name: str) -> bool:
    return os.path.basename(name) in _METADATA or bool(_LEFTOVER.search(name))


def _naturally(name: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]
