"""Turns a stream into chunks: small row stores that each hold the rows of some steps."""

import math
import os
import secrets
import shutil
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from swift.config.errors import UsageError
from swift.llm.data.batching.step_plan import RowOrder, require_a_rollout
from swift.llm.data.media_references import MediaKind
from swift.llm.data.readers.sources import Selection
from swift.llm.data.readers.stalls import ReadingActivity
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.settings import StreamSettings
from swift.llm.data.store.encoder import Encoded, Encoder, Kept
from swift.llm.data.store.pooled_encoder import PooledEncoder
from swift.llm.data.store.prepare import BATCH_ROWS, Preparation, in_batches
from swift.llm.data.store.request import DataRequest
from swift.llm.data.store.row_store import RowStore, RowWriter
from swift.llm.data.stream import mixing
from swift.llm.data.stream.cutting import Cutter
from swift.llm.data.stream.position import StreamPosition
from swift.llm.data.stream.screening import ChunkFindings, Screening
from swift.system.files import reporting_full_disk
from swift.system.parallel_map import parallel_map

_BATCH_ROWS_WITH_MEDIA = 8  # A batch of slow URLs must not look like a stall.

Companions = Callable[[RowStore, RowOrder], Iterator[Row] | None]


@dataclass(frozen=True)
class Chunk:
    """All of its files lie in `folder`. In GRPO it has whole rollouts, and `order` counts those and not steps."""

    folder: Path
    position: StreamPosition
    following: StreamPosition
    store: RowStore
    order: RowOrder
    companions: RowStore | None
    dummies: Mapping[MediaKind, Sequence]

    @property
    def steps(self) -> range:
        return range(self.position.step, self.following.step)

    @property
    def ends_epoch(self) -> bool:
        return self.following.epoch > self.position.epoch

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class _Waiting(NamedTuple):
    row: Row
    drawn: mixing.DrawnRecord
    piece: int
    downloads: Path  # The media that came from URLs or from the record itself are in this folder.


@dataclass
class ChunkReader:
    """It can be sent to another process. A chunk is the same whichever reader makes it, and wherever that began."""

    request: DataRequest
    settings: StreamSettings
    preparation: Preparation
    companions: Companions | None = None
    processes: int = 1
    activity: ReadingActivity = field(default_factory=ReadingActivity)

    def chunks(self, position: StreamPosition) -> Generator[tuple[Chunk, ChunkFindings], None, None]:
        """Goes on for ever, epoch after epoch."""
        while True:
            downloads = self.request.folder / f"downloads-{secrets.token_hex(4)}"
            try:
                with reporting_full_disk(self.request.folder):
                    position = yield from self._rest_of_epoch(position, downloads)
            finally:
                shutil.rmtree(downloads, ignore_errors=True)

    def _rest_of_epoch(
        self, position: StreamPosition, downloads: Path
    ) -> Generator[tuple[Chunk, ChunkFindings], None, StreamPosition]:
        screening = Screening(position, self.request.max_length, self.request.settings.strict)
        waiting: list[_Waiting] = []
        with closing(self._rows(position, screening, downloads)) as rows:
            while True:
                indices, order = Cutter(self.settings, position, _lengths(waiting, rows)).cut()
                if not len(indices):
                    raise screening.refusal(f"No usable row in {', '.join(self.request.settings.train_specs)}.")
                if self.settings.steps_per_rollout:
                    require_a_rollout(order)
                if order.left_out >= order.rows:
                    cause = f"{order.rows} rows fill no batch of {position.batch}"
                    raise UsageError(f"--dataloader_drop_last leaves nothing: {cause}.")
                taken = [waiting[index] for index in indices.tolist()]
                step = position.step + order.steps_per_epoch * (self.settings.steps_per_rollout or 1)
                del waiting[: len(taken)]
                if waiting:
                    following = mixing.before(waiting[0].drawn, waiting[0].piece, position, step)
                else:
                    following = position.next_epoch(step)
                chunk = self._write(taken, order, position, following)
                for folder in downloads.glob("*") if waiting else ():
                    if int(folder.name) < int(waiting[0].downloads.name):
                        shutil.rmtree(folder)
                yield chunk, ChunkFindings(screening.take(following.turn if waiting else math.inf))
                if chunk.ends_epoch:
                    return following
                position = following

    def _rows(self, start: StreamPosition, screening: Screening, downloads: Path) -> Generator[_Waiting, None, None]:
        preparation, size = self.preparation, _BATCH_ROWS_WITH_MEDIA if self.request.vision else BATCH_ROWS
        with closing(mixing.rest_of_epoch(preparation.inputs, self.settings, start, self.activity)) as records:
            batches = ((downloads / str(number), batch) for number, batch in enumerate(in_batches(records, size)))
            encode = partial(_encode, preparation.encoder)
            with closing(parallel_map(encode, batches, self.processes)) as results:
                for (folder, batch), encoded in results:
                    self.activity.beat(batch[-1].record.source.rpartition(":")[0])
                    preparation.take_note(encoded)
                    for drawn, outcome in zip(cast(list[mixing.DrawnRecord], batch), encoded.outcomes, strict=True):
                        screening.add(drawn, outcome)
                        if isinstance(outcome, Kept):
                            preparation.variables.add(outcome.variables)
                            for piece in range(start.piece if drawn.turn == start.turn else 0, len(outcome.rows)):
                                yield _Waiting(outcome.rows[piece], drawn, piece, folder)
        screening.require_readable(at_the_end=True)

    def _write(self, rows: list[_Waiting], order: RowOrder, start: StreamPosition, following: StreamPosition) -> Chunk:
        # The name is new each time, since another node may remember what a name held before a restart.
        folder = self.request.folder / f"chunk-{start.step}-{secrets.token_hex(4)}"
        roles = len(self.request.row_format.role_names)
        store = _stored((_with_own_media(one, folder / "media") for one in rows), folder / "rows", roles)
        others = self.companions(store, order) if self.companions else None
        companions = _stored(others, folder / "companions", 1) if others else None
        dummies = {kind: self.preparation.encoder.dummy(kind) for kind in sorted(store.kinds)}
        start = replace(start, fingerprint=store.fingerprint)
        return Chunk(folder, start, following, store, order, companions, dummies)


def _lengths(waiting: list[_Waiting], rows: Iterator[_Waiting]) -> Iterator[int]:
    """Goes through the rows that wait, and then adds more to them."""
    yield from (sum(map(len, one.row.sequences)) for one in waiting)
    for one in rows:
        waiting.append(one)
        yield sum(map(len, one.row.sequences))


def _encode(encoder: Encoder | PooledEncoder, batch: tuple[Path, list[Selection]]) -> Encoded:
    """Each batch downloads into a folder of its own, which can be removed once its rows are stored."""
    folder, selections = batch
    if isinstance(encoder, Encoder) and encoder.files:
        encoder = replace(encoder, files=replace(encoder.files, downloads=folder))
    elif isinstance(encoder, PooledEncoder) and (files := encoder.inputs.files):
        encoder = replace(encoder, inputs=replace(encoder.inputs, files=replace(files, downloads=folder)))
    return encoder(selections)


def _stored(rows: Iterator[Row], path: Path, roles: int) -> RowStore:
    with RowWriter(path, roles=roles) as writer:
        for row in rows:
            writer.append(row)
    return RowStore(path)


def _with_own_media(waiting: _Waiting, folder: Path) -> Row:
    def adopt(source: str) -> str:
        if Path(source).parent != waiting.downloads:
            return source
        if not (own := folder / Path(source).name).exists():
            folder.mkdir(exist_ok=True)
            try:
                os.link(source, own)
            except OSError:  # Some file systems have no links.
                shutil.copyfile(source, own)
        return str(own)

    def moved(sequence: Sequence) -> Sequence:
        if (attached := sequence.attachment) is None:
            return sequence
        media = tuple(replace(item, sources=tuple(map(adopt, item.sources))) for item in attached.media)
        return replace(sequence, attachment=replace(attached, media=media))

    return replace(waiting.row, sequences=tuple(map(moved, waiting.row.sequences)))
