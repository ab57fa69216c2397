"""Prepares what a streamed job is planned from: the first chunk, and all the validation rows."""

import logging
import shutil
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import TextIO

from swift.llm.data.readers.sources import Selection
from swift.llm.data.readers.stalls import watched
from swift.llm.data.rows import Row
from swift.llm.data.store.dropped_rows import LISTING, DropLog, Dropped
from swift.llm.data.store.prepare import Preparation, PreparedData, prepare_data
from swift.llm.data.stream.chunks import Chunk, ChunkReader
from swift.llm.data.stream.cursor import HELD_OUT_AMONG
from swift.llm.data.stream.position import StreamPosition
from swift.llm.data.stream.screening import ChunkFindings

logger = logging.getLogger(__name__)


class StreamPreparation(Preparation):
    """Its `rows` are only those for validation, since a `ChunkReader` reads the others."""

    def rows(self, listing: TextIO | None = None) -> Generator[tuple[Selection, Row], None, None]:
        if self.inputs.validation:
            yield from self._usable(self.inputs.validation_selections(), listing, for_validation=True)
        if not (ratio := self.inputs.held_out_ratio):
            return
        firsts = (one for source in self.inputs.train for one in islice(source.stream(ratio), HELD_OUT_AMONG))
        drops = DropLog(self.encoder.max_length, self._settings.strict, listing)
        for selection, outcome in self._encode((one for one in firsts if one.held_out), processes=1):
            if isinstance(outcome, Dropped):
                drops.add(outcome)
            else:
                drops.keep(selection.record.source, outcome.control_token)
                yield from ((selection, row) for row in outcome.rows)
        for line in drops.explain():
            logger.warning("Validation: %s", line)
        self.dropped.update(drops.counts)

    def _processes(self, limit: object) -> int:
        """Asking for the size of a hub's files would download them."""
        return self._settings.dataset_num_proc or 1


def prepare_head(reader: ChunkReader, start: StreamPosition) -> tuple[PreparedData, Chunk, ChunkFindings]:
    """The first chunk stands for the training rows in the `PreparedData`."""
    request, preparation = reader.request, reader.preparation

    def first_chunk() -> tuple[Chunk, ChunkFindings]:
        with closing(reader.chunks(start)) as chunks:
            return next(chunks)

    head, findings = watched(first_chunk, reader.activity, request.settings.stall_timeout)
    data = prepare_data(request, preparation)
    shutil.rmtree(data.train.path)
    drops = DropLog(request.max_length)
    if findings.rows:
        with (request.folder / LISTING).open("a", encoding="utf-8", errors="backslashreplace") as listing:
            findings.add_to(drops := DropLog(request.max_length, listing=listing))
    for line in drops.explain():
        logger.warning("%s", line)
    preparation.warn_of_the_whole()
    dummies = {**data.dummies, **head.dummies}
    if request.vision and "image" in request.vision.placeholders:  # A later row may have one, if none has so far.
        dummies.setdefault("image", preparation.encoder.dummy("image"))
    dropped = dict(preparation.dropped + drops.counts)
    return replace(data, train=head.store, dropped=dropped, dummies=dict(sorted(dummies.items()))), head, findings
