"""`reference.npz`: the reference model's log-probabilities of a run's rows, which are computed once and then kept."""

import hashlib
import logging
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift.config.errors import UsageError, first_line
from swift.llm.data.batching.step_plan import RowOrder
from swift.llm.data.store.cache import file_identity
from swift.llm.data.store.row_store import RowStore
from swift.system.files import replacing

logger = logging.getLogger(__name__)

FILE = "reference.npz"
FORMAT_VERSION = 1


def media_digest(store: RowStore) -> str:
    """A store's fingerprint has only the names of its images and videos. This tells apart what is in them."""
    attached = (sequence.attachment for row in (store if store.kinds else ()) for sequence in row.sequences)
    paths = dict.fromkeys(path for one in attached if one for item in one.media for path in item.sources)
    identities = [file_identity(Path(path)) for path in paths]
    return f"-{hashlib.sha256(repr(identities).encode()).hexdigest()[:16]}" if paths else ""


@dataclass(frozen=True)
class ReferenceTable:
    digest: str
    """Identifies the reference's weights, and all else that its log-probabilities depend on besides the tokens."""
    by_fingerprint: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    media_digests: Mapping[Path, str] = field(default_factory=dict)  # These are by the path of a store.

    def key(self, store: RowStore) -> str:
        return store.fingerprint + self.media_digests.get(store.path, "")

    def of(self, store: RowStore) -> NDArray[np.float32]:
        """Returns the store's array, with shape (rows, roles). NaN stands for what has not been computed."""
        if (key := self.key(store)) not in self.by_fingerprint:
            self.by_fingerprint[key] = np.full((len(store), store.roles), np.nan, np.float32)
        return self.by_fingerprint[key]

    def steps_to_score(self, store: RowStore, order: RowOrder, steps: Iterable[int]) -> list[int]:
        """Those of `steps` that are the first to take a row whose values are unknown."""
        unknown, found = np.isnan(self.of(store)[:, 0]), []
        left = int(unknown.sum())
        for step in steps:
            if not left:
                break
            if count := int(unknown[rows := order.rows_of(step)].sum()):
                unknown[rows], left = False, left - count
                found.append(step)
        return found

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "digest": self.digest, **self.by_fingerprint}
        with replacing(folder / FILE) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)

    def read(self, folder: Path, stores: Iterable[RowStore]) -> None:
        """Takes over what the folder's file holds of these stores, if the same reference computed it."""
        if not (path := folder / FILE).is_file():
            return
        try:
            with np.load(path) as saved:
                version, digest = int(saved["format_version"]), str(saved["digest"])
                found = {key: saved[key] for key in map(self.key, stores) if key in saved}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            logger.warning("%s is damaged, so its values are computed again: %s.", path, first_line(error).rstrip("."))
            return
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has format {version}. Upgrade swift-lockstep to read it.")
        if digest == self.digest:
            for key, values in found.items():
                own = self.by_fingerprint.get(key, values)
                self.by_fingerprint[key] = np.where(np.isnan(own), values, own)
