"""Reads one data set's training records from any position on, and says where each of them lies."""

from collections.abc import Generator
from functools import partial

from swift.config.errors import UsageError
from swift.dataset import RowPreprocessor
from swift.llm.data.readers.bookmark import Bookmark
from swift.llm.data.readers.sources import DataSource, is_held_out, name_of, open_file
from swift.llm.data.readers.stalls import ReadingActivity, watched
from swift.llm.data.records import Record
from swift.llm.data.stream.position import SourcePosition

HELD_OUT_AMONG = 10_000  # Validation rows must be known before step 1, so they come from this many first rows.


class Cursor:
    """`upcoming` is the next record, or None at the end, and `position` is just before it."""

    def __init__(
        self, source: DataSource, start: SourcePosition, held_out_ratio: float, activity: ReadingActivity
    ) -> None:
        self.source, self.position, self._held_out_ratio, self._activity = source, start, held_out_ratio, activity
        self._records = self._read(start)
        self.upcoming: Record | None = None
        self.advance()

    def advance(self) -> None:
        if following := next(self._records, None):
            self.upcoming, self.position = following
        elif self.upcoming is not None:
            end = SourcePosition(self.position.taken + 1, len(self.source.files), laps=self.position.laps)
            self.upcoming, self.position = None, end

    def start_again(self) -> None:
        self._records = self._read(SourcePosition(laps=self.position.laps + 1))
        self.advance()
        if self.upcoming is None:
            raise UsageError(f"{self.source.name}: there are no rows in it.")

    def close(self) -> None:
        self._records.close()

    def _read(self, start: SourcePosition) -> Generator[tuple[Record, SourcePosition], None, None]:
        source, taken, replays = self.source, start.taken - start.skip, False
        copies: dict[int, RowPreprocessor] = {}
        for index in range(start.file, len(source.files)):
            beat = partial(self._activity.beat, name_of(source.files[index]))
            beat()
            with open_file(source.files[index]) as file:
                if index == start.file and start.size not in (None, file.size):
                    raise UsageError(f"{file.path} had {start.size:,} bytes, and has changed while it was streamed.")
                file.on_read, bookmark = beat, Bookmark(start.mark if index == start.file else None)
                mark, skip, preprocessor = bookmark.mark, 0, source.preprocessors[index]
                for record in source.records_of(index, copies, file, bookmark):
                    if bookmark.mark is not mark:
                        mark, skip = bookmark.mark, 0
                    # A preprocessor that remembers rows gives the same ones only if it sees them all again.
                    replays = replays or bool(preprocessor and _differ(preprocessor, copies[id(preprocessor)]))
                    if taken >= start.taken and not self._is_held_out(taken):
                        if replays:
                            yield record, SourcePosition(taken, skip=taken, laps=start.laps)
                        else:
                            yield record, SourcePosition(taken, index, file.size, mark, skip, start.laps)
                    taken, skip = taken + 1, skip + 1
                    if taken >= (source.sample or taken + 1):
                        return
                    beat()

    def _is_held_out(self, index: int) -> bool:
        return index < HELD_OUT_AMONG and is_held_out(index, self._held_out_ratio)


def why_not_at(source: DataSource, position: SourcePosition) -> str | None:
    """Names the change to the files that makes the position meaningless."""
    if position.size is None:
        return None
    if position.file >= len(source.files):
        return f"{source.name} has fewer files"
    file = source.files[position.file]
    with watched(partial(open_file, file), ReadingActivity(name_of(file)), source.settings.stall_timeout) as opened:
        size = opened.size
        return None if size == position.size else f"{opened.path} has {size:,} bytes, not {position.size:,}"


def _differ(fresh: RowPreprocessor, used: RowPreprocessor) -> bool:
    try:
        return vars(fresh) != vars(used)
    except (ValueError, RuntimeError):  # Arrays and tensors cannot be compared in this way.
        return True
