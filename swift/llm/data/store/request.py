"""Says which rows to prepare. Importing this loads neither torch nor transformers."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from swift.llm.data.store.examples import RowFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from swift.llm.data.media.processor import MediaProcessor
    from swift.llm.data.settings import DataSettings


@dataclass(frozen=True)
class StreamLimit:
    """How much of a stream to prepare, for a command that needs all its rows before it starts."""

    rows: int
    tokens: int = 0


@dataclass(frozen=True)
class DataRequest:
    """Which rows to prepare, for which model, and in which folder."""

    settings: DataSettings
    row_format: RowFormat
    tokenizer: PreTrainedTokenizerBase
    max_length: int
    folder: Path
    now: datetime = field(default_factory=datetime.now)
    """The time shown to templates that print the date. A resumed run passes the original's."""
    vision: MediaProcessor | None = None
    limit: StreamLimit | None = None
    for_export: bool = False  # The stores then keep their records and their media.
