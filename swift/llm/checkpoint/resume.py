"""The weights and the step that a run starts from."""

import logging
from dataclasses import dataclass
from pathlib import Path

from swift.llm.checkpoint.format import FOREIGN_OPTIMIZER, OPTIMIZER, Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    weights: Path | None = None  # This is an adapter, or a whole model that stands in for `--model`.
    resume: Checkpoint | None = None  # This checkpoint's steps are continued.
    with_optimizer: bool = False


def has_optimizer(folder: Path) -> bool:
    if not (found := (folder / OPTIMIZER).is_dir() or (folder / FOREIGN_OPTIMIZER).is_file()):
        logger.warning("%s holds no optimizer state that can be read here, so that starts afresh.", folder)
    return found
