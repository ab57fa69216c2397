"""Reads and tokenizes the data into row stores. Importing this loads neither torch nor transformers."""

from __future__ import annotations

import logging
import os
import shutil
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TextIO

from swift.config.errors import UsageError
from swift.llm.data.chat.conversation import Json, named_columns
from swift.llm.data.chat.pooled_inputs import PooledInputs
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.chat.variables import SelfCognition, VariableCounts
from swift.llm.data.media.files import MediaFiles
from swift.llm.data.media_references import MediaKind
from swift.llm.data.readers.sources import Selection
from swift.llm.data.records import Record
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.store.dropped_rows import FOR_LENGTH, LISTING, DropLog, Dropped
from swift.llm.data.store.encoder import Encoded, Encoder, Kept
from swift.llm.data.store.exports import open_exports
from swift.llm.data.store.inputs import Inputs
from swift.llm.data.store.pooled_encoder import PooledEncoder
from swift.llm.data.store.request import DataRequest, StreamLimit
from swift.llm.data.store.row_store import RowStore, RowWriter
from swift.system.parallel_map import parallel_map
from swift.system.resources import free_memory, usable_cores

logger = logging.getLogger(__name__)

HELD_OUT = "val_dataset.jsonl"
BATCH_ROWS = 256
BATCH_CHARACTERS = 1_000_000
# A worker spends seconds and hundreds of megabytes on its imports, so it needs this much data to pay for itself.
BYTES_PER_WORKER = 5_000_000
BYTES_OF_A_WORKER = 2**29


@dataclass(frozen=True)
class PreparedData:
    train: RowStore
    validation: RowStore | None
    dropped: Mapping[str, int]  # This counts the rows left out, by reason.
    dummies: Mapping[MediaKind, Sequence] = field(default_factory=dict)  # Each kind of media has a short chat.
    cached: bool = False
    template_variables: Json = field(default_factory=dict)
    """The chat template's variables under which most answers are trained."""
    too_long: int = 0  # This many rows have just been dropped or cut for their length.


class Preparation:
    def __init__(self, request: DataRequest) -> None:
        settings, tokenizer, vision = request.settings, request.tokenizer, request.vision
        self.inputs, self._settings, self._limit = Inputs.of(settings, request.row_format), settings, request.limit
        self.dropped: Counter[str] = Counter()
        self.cut = 0
        self.variables = VariableCounts()
        image_root = os.environ.get("ROOT_IMAGE_DIR")
        files = MediaFiles(request.folder / "media", image_root, vision.limits.url_timeout) if vision else None
        limit, exported = (request.max_length, settings.truncation_strategy), open_exports(request, self.inputs)
        self.encoder: Encoder | PooledEncoder
        if spec := request.row_format.pooling:
            inputs = PooledInputs(spec, tokenizer, *limit, vision, files, request.now)
            self.encoder = PooledEncoder(self.inputs.read, inputs, exported)
        else:
            renderer = Renderer.of(settings, ChatTemplate(tokenizer, request.now, vision))
            names = SelfCognition(settings.model_name, settings.model_author)
            self.encoder = Encoder(tokenizer, renderer, self.inputs.read, names, *limit, vision, files, exported)
        self._weights: set[float | None] = set()
        self._said: set[str] = set()
        self._placeholders: set[str] = set()

    def rows(self, listing: TextIO | None = None) -> Generator[tuple[Selection, Row], None, None]:
        """Yields the usable rows in file order, and reports the others after the training and the validation files."""
        yield from self._usable(self.inputs.training_selections(bool(self._limit)), listing, for_validation=False)
        if self.inputs.validation:
            yield from self._usable(self.inputs.validation_selections(), listing, for_validation=True)
        self.warn_of_the_whole()

    def warn_of_the_whole(self) -> None:
        if notice := self.variables.notice():
            logger.warning("%s", notice)
        if not self.inputs.is_all_exported:
            self._warn_of_idle_flags()

    def _warn_of_idle_flags(self) -> None:
        names, row_format = self._settings.loss_scale_names, self.inputs.read.row_format
        if names and self._weights <= {None, 1} and not (row_format.is_prompt or row_format.is_scored):
            logger.warning("--loss_scale %s has no effect: it gives every token the weight 1.", "+".join(names))
        for flag in ("model_name", "model_author"):
            is_given, placeholder = getattr(self._settings, flag), flag.removeprefix("model_").upper()
            if is_given and flag not in self._placeholders:
                logger.warning("--%s has no effect: no row has the placeholder {{%s}}.", flag, placeholder)
            elif not is_given and flag in self._placeholders:
                logger.warning(
                    "Rows have the placeholder {{%s}}, which stays as it is without --%s.", placeholder, flag
                )

    def _usable(
        self, selections: Iterable[Selection], listing: TextIO | None, for_validation: bool
    ) -> Iterator[tuple[Selection, Row]]:
        limit = None if for_validation else self._limit
        drops, rows, tokens = DropLog(self.encoder.max_length, self._settings.strict, listing), 0, 0
        with closing(self._encode(selections, self._processes(limit))) as outcomes:
            for selection, outcome in outcomes:
                drops.look_at(selection.record)
                if isinstance(outcome, Dropped):
                    drops.add(outcome, selection.copies)
                    continue
                drops.keep(selection.record.source, outcome.control_token)
                self.cut += outcome.is_cut
                if not selection.held_out:
                    self.variables.add(outcome.variables, selection.copies)
                for row in outcome.rows:
                    if for_validation or not selection.held_out:
                        rows, tokens = rows + 1, tokens + sum(map(len, row.sequences))
                    yield selection, row
                if limit and rows >= limit.rows and tokens >= limit.tokens:
                    break
        drops.require_readable()
        if not rows:
            specs = self._settings.validation_specs if for_validation else self._settings.train_specs
            raise UsageError("\n".join([f"No usable row in {', '.join(specs)}.", *drops.explain()]))
        for line in drops.explain():
            logger.warning("%s%s", "Validation: " if for_validation else "", line)
        self.dropped.update(drops.counts)

    def _encode(
        self, selections: Iterable[Selection], processes: int
    ) -> Generator[tuple[Selection, Kept | Dropped], None, None]:
        """Yields each selection with its outcome, in order."""
        with closing(parallel_map(self.encoder, in_batches(selections), processes)) as results:
            for batch, encoded in results:
                self.take_note(encoded)
                yield from zip(batch, encoded.outcomes, strict=True)

    def take_note(self, encoded: Encoded) -> None:
        """Each notice is logged once."""
        for notice in sorted(encoded.notices - self._said):
            logger.warning("%s", notice)
        self._said |= encoded.notices
        self._placeholders |= encoded.placeholders
        self._weights |= encoded.weights

    def _processes(self, limit: StreamLimit | None) -> int:
        if self.inputs.is_all_exported:  # Sending rows between processes costs as much as reading them.
            return 1
        if self._settings.dataset_num_proc:
            return self._settings.dataset_num_proc
        if limit:
            size = max(1000 * limit.rows, 4 * limit.tokens)
        else:
            size = sum(path.stat().st_size for source in self.inputs.sources for path in source.paths())
        return max(1, min(size // BYTES_PER_WORKER, usable_cores(), free_memory() // 2 // BYTES_OF_A_WORKER))


def prepare_data(request: DataRequest, preparation: Preparation | None = None) -> PreparedData:
    """Fills `folder` with the stores `train` and `validation`, the rows that were split off, and a list of bad ones."""
    preparation, folder = preparation or Preparation(request), request.folder
    splits, last = preparation.inputs.held_out_ratio, None
    roles = len(request.row_format.role_names)
    with ExitStack() as stack:
        train_writer = stack.enter_context(RowWriter(folder / "train", request.for_export, roles))
        validation_writer = stack.enter_context(RowWriter(folder / "validation", request.for_export, roles))
        split, listing = (
            stack.enter_context((folder / name).open("w", encoding="utf-8", errors="backslashreplace"))
            for name in (HELD_OUT, LISTING)
        )
        for selection, row in stack.enter_context(closing(preparation.rows(listing))):
            writer = validation_writer if selection.held_out else train_writer
            if selection is not last and (selection.held_out or request.for_export):
                writer.keep_record(_as_kept((last := selection).record, request, preparation.encoder))
                if splits and selection.held_out:
                    split.write(selection.record.text + "\n")
            for _ in range(selection.copies):
                writer.append(row)

    for name in (HELD_OUT, LISTING):
        if not (folder / name).stat().st_size:
            (folder / name).unlink()
    train, validation = RowStore(folder / "train"), RowStore(folder / "validation")
    dummies = {kind: preparation.encoder.dummy(kind) for kind in sorted(train.kinds | validation.kinds)}
    if not validation:
        shutil.rmtree(validation.path)
        if splits:
            logger.warning("--split_dataset_ratio left no usable row for validation, so there will be none.")
    dropped, variables = dict(preparation.dropped), preparation.variables.defaults()
    too_long = preparation.cut + sum(preparation.dropped[reason] for reason in FOR_LENGTH)
    return PreparedData(train, validation or None, dropped, dummies, template_variables=variables, too_long=too_long)


def _as_kept(record: Record, request: DataRequest, encoder: Encoder | PooledEncoder) -> Record:
    """Answers are scored against what is trained, so a kept record has {{NAME}} and {{AUTHOR}} filled in.

    Training from an export is not given `--columns` again, so there the records have their new names.
    """
    has_names = request.settings.model_name or request.settings.model_author
    if has_names and isinstance(encoder, Encoder) and not encoder.is_exported(record):
        conversation = encoder.read(record.decode()).conversations[0]
        record = replace(record, text=encoder.self_cognition.fill_json(record.text, conversation))
    if not (request.for_export and request.settings.columns):
        return record
    pooled = bool(request.row_format.pooling)
    return Record.of(record.source, named_columns(record.decode(), request.settings.columns, pooled))


def in_batches(selections: Iterable[Selection], rows: int | None = None) -> Iterator[list[Selection]]:
    batch: list[Selection] = []
    characters = 0
    for selection in selections:
        batch.append(selection)
        characters += len(selection.record.text)
        if len(batch) == (rows or BATCH_ROWS) or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
