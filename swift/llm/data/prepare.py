"""From the data flags to row stores. Importing this loads neither torch nor transformers."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from swift.config.errors import UsageError
from swift.llm.data.conversation import parse_conversation
from swift.llm.data.drops import DropLog
from swift.llm.data.encoder import Dropped, Encoder
from swift.llm.data.faults import located
from swift.llm.data.media import Kind
from swift.llm.data.media_files import MediaFiles
from swift.llm.data.pool import parallel_map
from swift.llm.data.records import read_records
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.sources import Pick, Source
from swift.llm.data.store import RowStore, RowWriter
from swift.llm.data.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from swift.config.train import TrainArguments
    from swift.llm.data.vision import Vision

logger = logging.getLogger(__name__)

QUICK_CHECK_CHARACTERS = 2_000_000
BATCH_ROWS = 256
BATCH_CHARACTERS = 1_000_000
# A worker spends seconds and hundreds of megabytes on its imports, so it needs this much data to pay for itself.
BYTES_PER_WORKER = 5_000_000
BYTES_OF_A_WORKER = 2**29


@dataclass(frozen=True)
class PreparedData:
    train: RowStore
    validation: RowStore | None
    dropped: Mapping[str, int]
    """The number of rows left out, by reason."""
    blanks: Mapping[Kind, Sequence] = field(default_factory=dict)
    """A short chat for each kind of media in the rows."""
    cached: bool = False


def check_files(args: TrainArguments) -> None:
    """Finds missing files, and bad lines near the start of each, before anything slow is loaded."""
    read_system_prompt(args.system)
    for source in [Source.parse(spec) for spec in (*args.dataset, *args.val_dataset)]:
        seen = 0
        for record in read_records(source.path):
            with located(record.source):
                parse_conversation(record.decode())
            seen += len(record.text)
            if seen >= QUICK_CHECK_CHARACTERS:
                break
        if not seen:
            raise UsageError(f"{source.path}: the file has no rows. Give it one JSON object a line.")


def prepare_data(
    args: TrainArguments,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    folder: Path,
    now: datetime | None = None,
    vision: Vision | None = None,
) -> PreparedData:
    """Fills `folder` with the stores `train` and `validation`, and with `val_dataset.jsonl` if rows are split off.

    `now` is the time shown to templates that print the date. A resumed run passes the original's, to get its tokens.
    """
    template, system = ChatTemplate(tokenizer, now, vision), read_system_prompt(args.system)
    root = os.environ.get("ROOT_IMAGE_DIR")
    files = MediaFiles(folder / "media", root, vision.limits.url_timeout) if vision else None
    encoder = Encoder(tokenizer, template, system, max_length, args.truncation_strategy, vision, files)
    train_sources = [Source.parse(spec) for spec in args.dataset]
    validation_sources = [Source.parse(spec) for spec in args.val_dataset]
    ratio = 0.0 if validation_sources else args.split_dataset_ratio
    if ratio != args.split_dataset_ratio:
        logger.warning("--split_dataset_ratio is not used, since --val_dataset is given.")

    def picks() -> Iterator[Pick]:
        for source in train_sources:
            yield from source.picks(ratio, args.data_seed)
        for source in validation_sources:
            yield from (Pick(pick.record, pick.copies, held_out=True) for pick in source.picks(0.0, args.data_seed))

    processes = args.dataset_num_proc or _automatic_processes(train_sources + validation_sources)
    train_drops, validation_drops = DropLog(max_length), DropLog(max_length)
    split_file = folder / "val_dataset.jsonl"
    with ExitStack() as stack:
        train_writer = stack.enter_context(RowWriter(folder / "train"))
        validation_writer = stack.enter_context(RowWriter(folder / "validation"))
        split = stack.enter_context(split_file.open("w", encoding="utf-8")) if ratio else None
        for pick, outcome in stack.enter_context(closing(_encode(picks(), encoder, processes))):
            if isinstance(outcome, Dropped):
                (validation_drops if pick.held_out else train_drops).add(outcome, pick.copies)
                continue
            for _ in range(pick.copies):
                (validation_writer if pick.held_out else train_writer).append(outcome)
            if split and pick.held_out:
                split.write(pick.record.text + "\n")

    train, validation = RowStore(folder / "train"), RowStore(folder / "validation")
    _require_rows(train, args.dataset, train_drops)
    if validation_sources:
        _require_rows(validation, args.val_dataset, validation_drops)
    for line in train_drops.explain():
        logger.warning("%s", line)
    for line in validation_drops.explain():
        logger.warning("Validation: %s", line)
    blanks = {kind: encoder.blank(kind) for kind in sorted(train.kinds | validation.kinds)}
    if not validation:
        shutil.rmtree(validation.path)
        split_file.unlink(missing_ok=True)
        if ratio:
            logger.warning("--split_dataset_ratio left no usable row for validation, so there will be none.")
    return PreparedData(train, validation or None, dict(train_drops.counts + validation_drops.counts), blanks)


def read_system_prompt(system: str | None) -> str | None:
    """`--system` is the prompt itself, or the path of a .txt file that holds it."""
    if not system or not system.lower().endswith(".txt"):
        return system
    path = os.path.expanduser(system)
    if not os.path.isfile(path):
        if len(system.split()) > 1 and not os.path.isdir(os.path.dirname(path)):  # A sentence that ends in a name.
            return system
        raise UsageError(f"--system {system}: no such file. Give the prompt itself, or the path of a .txt file.")
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UsageError(f"--system {system}: the file is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"--system {system}: cannot be read: {error.strerror}.") from None


def _encode(
    picks: Iterable[Pick], encoder: Encoder, processes: int
) -> Generator[tuple[Pick, Row | Dropped], None, None]:
    """Each pick with what became of it, in order. Each notice is logged once."""
    said: set[str] = set()
    with closing(parallel_map(encoder, _batches(picks), processes)) as results:
        for batch, encoded in results:
            for notice in sorted(encoded.notices - said):
                logger.warning("%s", notice)
            said |= encoded.notices
            yield from zip(batch, encoded.outcomes, strict=True)


def _batches(picks: Iterable[Pick]) -> Iterator[list[Pick]]:
    batch: list[Pick] = []
    characters = 0
    for pick in picks:
        batch.append(pick)
        characters += len(pick.record.text)
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _automatic_processes(sources: list[Source]) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = sum(source.path.stat().st_size for source in sources)
    return max(1, min(size // BYTES_PER_WORKER, cores, psutil.virtual_memory().available // 2 // BYTES_OF_A_WORKER))


def _require_rows(store: RowStore, specs: tuple[str, ...], drops: DropLog) -> None:
    if not store:
        reasons = drops.explain() or ["There are no rows. Give a file with one JSON object a line."]
        raise UsageError("\n".join([f"No usable row in {', '.join(specs)}.", *reasons]))
