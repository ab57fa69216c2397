"""Finds the data files that a path, a glob or a hub id stands for."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from swift.config.errors import UsageError
from swift.llm import hub
from swift.llm.data.readers import SUFFIXES, suffix_of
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


def locate(name: str, settings: hub.HubSettings) -> Sequence[Path | HubFile]:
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


def _at(path: Path) -> list[Path]:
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
