"""Collects a stream's bad rows for the driver to report, and ends the stream where there are too many."""

from collections import deque
from dataclasses import dataclass

from swift.config.errors import UsageError
from swift.llm.data.store.dropped_rows import CONTROL_TOKEN, DropLog, Dropped
from swift.llm.data.store.encoder import Kept
from swift.llm.data.stream.mixing import DrawnRecord
from swift.llm.data.stream.position import StreamPosition

MOST_DROPPED_IN_A_ROW = 100_000  # The ranks would otherwise wait until a huge file has been read for nothing.
_ROWS_BETWEEN_VERDICTS = 1000


@dataclass(frozen=True)
class ChunkFindings:
    """What reading a chunk has found. A row is listed only the first time that the stream comes to it."""

    rows: tuple[Dropped, ...] = ()
    notices: tuple[str, ...] = ()

    def add_to(self, drops: DropLog) -> None:
        for row in self.rows:
            drops.keep(row.source, row.fault) if row.reason == CONTROL_TOKEN else drops.add(row)


class Screening:
    """Judges the rest of an epoch from `start` on. The rows before it count as readable."""

    def __init__(self, start: StreamPosition, max_length: int, strict: bool) -> None:
        self._start, self._drops = start, DropLog(max_length, strict)
        self._found: deque[tuple[int, Dropped]] = deque()
        self._seen = self._dropped_in_a_row = 0
        self._files: dict[int, str] = {}  # Each data set is in this file.
        self._entered_midway: set[str] = set()

    def add(self, drawn: DrawnRecord, outcome: Kept | Dropped) -> None:
        record, own = drawn.record, drawn.positions[drawn.source]
        file = record.source.rpartition(":")[0]
        if drawn.source not in self._files and own.skip + bool(own.mark):
            self._entered_midway.add(file)
        self._files[drawn.source] = file
        self._drops.look_at(record)
        if isinstance(outcome, Dropped):
            self._drops.add(outcome)
            found, self._dropped_in_a_row = outcome, self._dropped_in_a_row + 1
        else:
            self._drops.keep(record.source)
            self._dropped_in_a_row = 0
            found = Dropped(record.source, CONTROL_TOKEN, fault=outcome.control_token or "")
        if (isinstance(outcome, Dropped) or outcome.control_token) and not (self._start.epoch or own.laps):
            self._found.append((drawn.turn, found))
        if self._dropped_in_a_row >= MOST_DROPPED_IN_A_ROW:
            raise self.refusal(f"{MOST_DROPPED_IN_A_ROW:,} rows in a row were dropped, up to {record.source}.")
        self._seen += 1
        if self._seen % _ROWS_BETWEEN_VERDICTS == 0:
            self.require_readable(at_the_end=False)

    def require_readable(self, at_the_end: bool) -> None:
        if not self._start.epoch:
            partly_read = self._entered_midway | (set() if at_the_end else {*self._files.values()})
            self._drops.require_readable(True, partly_read, sum(source.taken for source in self._start.sources))

    def refusal(self, verdict: str) -> UsageError:
        return UsageError("\n".join([verdict, *self._drops.explain()]))

    def take(self, before_turn: float) -> tuple[Dropped, ...]:
        """Rows that were only looked ahead at belong to the next chunk, which a resume may read again."""
        taken = []
        while self._found and self._found[0][0] < before_turn:
            taken.append(self._found.popleft()[1])
        return tuple(taken)
