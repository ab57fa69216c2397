"""The data that the flags name, and a first look at it. Importing this loads neither torch nor transformers."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Self

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import ParseOptions
from swift.llm.data.chat.weights import Weigher
from swift.llm.data.readers.exported import ExportedFolder
from swift.llm.data.readers.preprocessing import namesake
from swift.llm.data.readers.sources import DataSource, Selection
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.dropped_rows import DropLog, Dropped
from swift.llm.data.store.examples import ExampleReader, RowFormat

logger = logging.getLogger(__name__)

QUICK_CHECK_CHARACTERS = 2_000_000
QUICK_CHECK_ROWS = 10_000


@dataclass(frozen=True)
class Inputs:
    train: tuple[DataSource, ...]
    validation: tuple[DataSource, ...]
    read: ExampleReader
    held_out_ratio: float
    seed: int

    @classmethod
    def of(cls, settings: DataSettings, row_format: RowFormat) -> Self:
        train, validation = (
            tuple(DataSource.parse(spec, settings) for spec in specs)
            for specs in (settings.train_specs, settings.validation_specs)
        )
        if validation and settings.split_dataset_ratio:
            logger.warning("--split_dataset_ratio is not used, since --val_dataset is given.")
        last_round_only, needs_answer = (
            settings.loss_scope == "last_round",
            not (row_format.is_prompt or row_format.pooling),
        )
        parsing = ParseOptions(settings.columns or {}, last_round_only, settings.use_chat_template, needs_answer)
        ratio = 0.0 if validation else settings.split_dataset_ratio
        read = ExampleReader(row_format, parsing, read_system_prompt(settings.system))
        return cls(train, validation, read, ratio, settings.data_seed)

    @property
    def sources(self) -> tuple[DataSource, ...]:
        return self.train + self.validation

    @property
    def exports(self) -> list[ExportedFolder]:
        return [folder for source in self.sources for folder in source.exports]

    @property
    def is_all_exported(self) -> bool:
        return all(len(source.exports) == len(source.files) for source in self.sources)

    def training_selections(self, streaming: bool = False) -> Iterator[Selection]:
        """Streams are interleaved, since a run may end before the first of them does."""
        if streaming:
            turns = zip_longest(*(source.stream(self.held_out_ratio) for source in self.train))
            return (selection for turn in turns for selection in turn if selection)
        return (selection for source in self.train for selection in source.selections(self.held_out_ratio, self.seed))

    def validation_selections(self) -> Iterator[Selection]:
        for source in self.validation:
            yield from (replace(selection, held_out=True) for selection in source.selections(0.0, self.seed))


def check_files(settings: DataSettings, row_format: RowFormat) -> None:
    """Finds missing files, and bad rows near the start of each source, before anything slow is loaded."""
    inputs = Inputs.of(settings, row_format)
    _ = Weigher(settings).scales  # Building them refuses unknown names.
    for sources, label in (inputs.train, ""), (inputs.validation, "Validation: "):
        drops = DropLog(0, settings.strict)
        whole = min([_look_through(source, inputs.read, drops) for source in sources], default=True)
        drops.require_readable(whole)
        if whole and not any(source.sample for source in sources):  # Sampling would change the counts.
            for line in drops.explain():
                logger.warning("%s%s", label, line)


def _look_through(source: DataSource, read: ExampleReader, drops: DropLog) -> bool:
    """Returns whether it got to the end."""
    if source.exports:  # Their rows were checked when they were exported.
        for folder in source.exports:
            folder.fetch()
        return False
    rows, characters, is_preprocessed = 0, 0, any(source.preprocessors)
    if not is_preprocessed and (other := namesake(source.name)):
        logger.warning("%s is read with no preprocessor: the one that is registered is for %s.", source.name, other)
    unseen = set() if is_preprocessed else {name.strip().lower() for name in read.parsing.columns}
    for rows, record in enumerate(source.records(), start=1):
        drops.look_at(record)
        try:
            row = record.decode()
            unseen -= {name.strip().lower() for name in row} if unseen and isinstance(row, dict) else set()
            read(row)
            drops.keep(record.source)
        except BadRowError as error:
            drops.add(Dropped.unreadable(record, error))
        characters += len(record.text)
        if characters >= QUICK_CHECK_CHARACTERS or rows >= QUICK_CHECK_ROWS:
            return False
    if not rows:
        raise UsageError(f"{source.name}: there are no rows in it{' that its preprocessor keeps' * is_preprocessed}.")
    if unseen:
        logger.warning("--columns renames %r, which %s does not have.", min(unseen), source.name)
    return True


def read_system_prompt(system: str | None) -> str | None:
    """`--system` is the prompt itself, or the path of a .txt file that holds it."""
    if not system or not system.lower().endswith(".txt"):
        return system
    path = os.path.expanduser(system)
    if not os.path.isfile(path):
        if len(system.split()) > 1 and not os.path.isdir(os.path.dirname(path)):  # It is a sentence.
            return system
        raise UsageError(f"--system {system}: no such file. Give the prompt itself, or the path of a .txt file.")
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UsageError(f"--system {system}: the file is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"--system {system}: cannot be read: {error.strerror}.") from None
