"""A folder that `swift export --to_cached_dataset` wrote: a row store, its records, and a manifest."""

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError

MANIFEST = "cached_dataset.json"
RECORDS = "rows.jsonl"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ExportManifest:
    made_with: dict[str, Any]
    """All that decided the tokens and must be the same in training, by the names that the user is shown."""
    max_length: int
    truncation_strategy: str
    too_long: int  # This many rows were dropped or cut for their length.
    longest: int  # The longest sequence has this many tokens.
    has_media: bool
    template_variables: dict[str, Any]
    files: dict[str, list[int]] = field(default_factory=dict)  # Each file has its size and its CRC-32.
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        """Lists the files that are in the folder now."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): [path.stat().st_size, _checksum(path)] for path in paths}
        (folder / MANIFEST).write_text(json.dumps(asdict(replace(self, files=files)), indent=1) + "\n")


@dataclass(frozen=True)
class ExportedFolder:
    path: Path

    @staticmethod
    def is_at(folder: Path) -> bool:
        """A folder that has lost its manifest is still recognised, to be reported as damaged."""
        return (folder / MANIFEST).exists() or (folder / "trained_by_role.bin").exists()

    @cached_property
    def manifest(self) -> ExportManifest:
        try:
            saved = json.loads((self.path / MANIFEST).read_bytes())
            manifest = None if saved["format_version"] > FORMAT_VERSION else ExportManifest(**saved)
        except (OSError, ValueError, TypeError, KeyError):
            raise self._damaged(f"{MANIFEST} is missing or unreadable") from None
        if manifest and any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
            raise self._damaged(f"{MANIFEST} lists a file outside the folder")
        if manifest is None:
            raise UsageError(f"{self.path} was exported by a newer release. Upgrade swift, or export it again.")
        return manifest

    def fetch(self) -> Path:
        """The rows as JSON, for readers that need no tokens."""
        self._check(RECORDS, contents=False)
        return self.path / RECORDS

    def verify(self) -> None:
        for name in self.manifest.files:
            self._check(name, contents=True)

    def _check(self, name: str, contents: bool) -> None:
        path, (size, checksum) = self.path / name, self.manifest.files.get(name, (None, None))
        if not path.is_file():
            raise self._damaged(f"{name} is missing")
        if path.stat().st_size != size or (contents and _checksum(path) != checksum):
            raise self._damaged(f"{name} is not as it was written")

    def _damaged(self, how: str) -> UsageError:
        return UsageError(f"The cached data set {self.path} is damaged: {how}. Copy or export it again.")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
