"""The journal of rollouts, from which a restart or a resume replays what was sampled and rewarded."""

import logging
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift.config.errors import UsageError, first_line
from swift.llm.checkpoint.format import committed, step_of
from swift.system.files import replacing

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER = "rollouts"


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Completions, group by group. The first five arrays have a line for each, and the others one for each token."""

    rows: NDArray[np.int64]  # These are the places of their prompts in the row store.
    lengths: NDArray[np.int64]
    is_cut: NDArray[np.bool_]
    engines: NDArray[np.int64]  # A line has the number of the engine, and if that is a server, of the engine there.
    rewards: NDArray[np.float64]  # It has a column for each reward, with NaN where that is left out.
    ids: NDArray[np.int32]
    sampled: NDArray[np.float32]  # These are the engine's log-probabilities, at a temperature of 1.
    untempered: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    """The same from the trainer. This and the next two are empty unless a loss needs them."""
    old: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    reference: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))

    def split(self, per_token: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(per_token, np.cumsum(self.lengths)[:-1])


@dataclass(frozen=True)
class Journal:
    """Each entry is named for the first step that trains on it, and is replayed only by the run that wrote it."""

    run: Path
    resumed: Path | None
    origin: str  # This is a digest of everything that decides the run's weights.
    data: str  # This is the fingerprint of the prompts.

    def write(self, step: int, rollouts: Rollouts) -> None:
        marks: dict[str, Any] = {"format_version": FORMAT_VERSION, "origin": self.origin, "data": self.data}
        with replacing(entry(self.run, step)) as draft, draft.open("wb") as file:
            np.savez(file, **marks, **vars(rollouts))

    def read(self, step: int) -> Rollouts | None:
        for path, is_in_checkpoint in self._places(step):
            try:
                with np.load(path) as saved:
                    if (version := saved["format_version"]) > FORMAT_VERSION:
                        raise UsageError(f"{path} has format {version}. Upgrade swift-lockstep to read it.")
                    # A checkpoint's own entry fits its weights, even if the run goes on with other flags.
                    if saved["data"] == self.data and (is_in_checkpoint or saved["origin"] == self.origin):
                        return Rollouts(**{one.name: saved[one.name] for one in fields(Rollouts)})
            except UsageError:
                raise
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                logger.warning("%s is damaged, so it is not replayed: %s.", path, first_line(error).rstrip("."))
        return None

    def prune(self, steps_of_an_entry: int) -> None:
        """Removes the entries that no checkpoint of the run comes before."""
        for oldest in committed(self.run)[:1]:
            for path in (self.run / FOLDER).glob("step-*.npz"):
                if int(path.stem.removeprefix("step-")) + steps_of_an_entry <= step_of(oldest) + 1:
                    path.unlink()

    def _places(self, step: int) -> Iterator[tuple[Path, bool]]:
        for folder in (self.run, *([self.resumed, self.resumed.parent] if self.resumed else [])):
            if (path := entry(folder, step)).is_file():
                yield path, folder == self.resumed


def entry(folder: Path, step: int) -> Path:
    return folder / FOLDER / f"step-{step}.npz"
