"""Finds the headers of a CSV file or a spreadsheet, and turns its rows into records. Cells stay text."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from swift.config.errors import UsageError
from swift.llm.data import columns
from swift.llm.data.readers.text import BOM
from swift.llm.data.records import Record

logger = logging.getLogger(__name__)

MAX_HEADER_ROW = 30
MAX_HEADER_CHARACTERS = 4096
_MIN_TITLE_SIMILARITY = 0.7
GIVE_SEPARATELY = "If files were joined here, give them to --dataset one by one."


@dataclass(frozen=True)
class TableHeader:
    index: int
    names: tuple[str, ...]
    is_usable: bool  # Its columns are enough for a training example.
    known: int  # This many of its columns have a meaning here.
    named: int

    @cached_property
    def plain_names(self) -> frozenset[str]:
        return frozenset(columns.plain(name) for name in self.names if name)

    @cached_property
    def width(self) -> int:
        """Counts the columns up to the last one that has a name."""
        return max(index for index, name in enumerate(self.names) if name) + 1

    def record(self, source: str, cells: Sequence[str]) -> Record | None:
        """Returns None for a row that holds only separators."""
        if not "".join(cells).strip():
            return None
        if "".join(cells[self.width :]).strip():
            counts = f"the row has {len(cells)} cells, and the header {self.width}"
            return Record(source, "", f"{counts}. Put quotes around a cell that holds the separator.")
        row: dict[str, str] = {}
        for name, cell in zip(self.names, [*cells, *[""] * len(self.names)], strict=False):
            if name in row and columns.is_known(name) and cell != row[name]:
                return Record(source, "", f"the header has the column {name!r} twice. Rename one.")
            row[name] = cell
        return Record.of(source, {name: cell for name, cell in row.items() if name})


def find_header(rows: Sequence[Sequence[str]], renames: columns.Renames) -> TableHeader | None:
    """Skips titles and notes. If no row has known columns, a wide one is returned for the error to name."""
    headers = []
    for index, cells in enumerate(rows[:MAX_HEADER_ROW]):
        names = tuple(cell.strip() for cell in cells)
        canonical = [columns.canonical(name, renames) for name in names if name]
        known = {name for name in canonical if columns.is_known(name)}
        if canonical:
            pooled = set() if columns.make_a_row(known) else columns.of_a_pooled_row({*canonical})
            is_usable = columns.make_a_row(known) or bool(pooled)
            headers.append(TableHeader(index, names, is_usable, len(known | pooled), len(canonical)))
    if not (usable := [header for header in headers if header.is_usable]):
        return max(headers[:5], key=lambda header: (header.named > 1, header.known > 0), default=None)
    best = usable[0]
    for header in headers[: headers.index(best)] if best.known == 1 else ():
        # Prompts need no answer column, and one of their rows may have a cell such as "text".
        asks = any(columns.canonical(name, renames) in columns.QUERY for name in header.names)
        if asks and header.named > 1 and len(header.names) == len(best.names):
            return header
    for header in usable[1:]:  # A title may happen to read like a header, and then the real one comes next.
        is_as_good = header.known > 1 and header.known >= min(best.known, header.named)
        if header is headers[headers.index(best) + 1] and is_as_good and header.names != best.names:
            best = header
    return best


class TableRow(NamedTuple):
    source: str
    cells: Sequence[str]
    fault: str | None = None
    after_bom: bool = False

    @property
    def text(self) -> str:
        return " ".join(filter(None, map(str.strip, self.cells)))


class JoinedTables:
    """Where tables were joined, a header comes again, perhaps below a title."""

    def __init__(self, header: TableHeader, renames: columns.Renames, has_margin_notes: bool = False) -> None:
        self.header = header  # This changes at each joined table.
        self._renames, self._has_margin_notes = renames, has_margin_notes
        self._titles: list[str] = []

    def records(self, rows: Iterable[TableRow]) -> Iterator[Record]:
        """A row is held back until it is too far above any header to be its title."""
        rows, held = iter(rows), deque[TableRow]()
        self._titles = [row.text for row in list(islice(rows, self.header.index + 1))[:-1] if row.text]
        for row in rows:
            if header := self._as_header(row):
                yield from self._records(self._without_title(list(held), row))
                held.clear()
                self.header = header
                continue
            held.append(row)
            if len(held) >= MAX_HEADER_ROW:
                yield from self._records([held.popleft()])
        yield from self._records(held)

    def _records(self, rows: Iterable[TableRow]) -> Iterator[Record]:
        for source, cells, fault, _ in rows:
            if fault:
                yield Record(source, "", fault)
            elif record := self.header.record(source, cells[: self.header.width] if self._has_margin_notes else cells):
                yield record

    def _as_header(self, row: TableRow) -> TableHeader | None:
        last = self.header
        may_be_one = sum(map(len, row.cells)) < MAX_HEADER_CHARACTERS and any(map(self._is_name, row.cells))
        if row.fault or not may_be_one or not (header := find_header([row.cells], self._renames)):
            return None
        if header.plain_names == last.plain_names:
            return header
        if not header.is_usable or row.after_bom:
            return header if header.is_usable else None
        has_other_width = len(header.names) != len(last.names)
        new_names = [name for name in header.names if name and not self._is_name(name)]
        if not all(map(str.isidentifier, new_names)) or not (header.known > 1 or has_other_width):
            return None
        if new_names and not has_other_width and all(map(self._is_known, header.plain_names & last.plain_names)):
            logger.warning("%s: %r is read as a row, but it may be a header. %s", row.source, row.text, GIVE_SEPARATELY)
            return None
        if not has_other_width and self._roles(header) != self._roles(last):
            raise UsageError(
                f"{row.source}: {row.text!r} may be a row, or a header that changes what the columns mean. "
                f"{GIVE_SEPARATELY} If it is a row, save the file as JSONL."
            )
        logger.warning("%s: %r is read as the header of the rows below it.", row.source, row.text)
        return header

    def _is_name(self, cell: str) -> bool:
        return len(cell) <= 64 and (columns.plain(cell) in self.header.plain_names or self._is_known(cell))

    def _is_known(self, name: str) -> bool:
        return columns.is_known(columns.canonical(name, self._renames))

    def _roles(self, header: TableHeader) -> list[tuple[bool, bool]]:
        canonical = (columns.canonical(name, self._renames) for name in header.names)
        return [(name in columns.QUERY, name in columns.RESPONSE) for name in canonical]

    def _without_title(self, above: list[TableRow], header: TableRow) -> list[TableRow]:
        """A byte order mark shows where a file began. Otherwise a title resembles the first one, or is one cell."""
        if header.after_bom:
            return above
        rows, title = _split_at_bom(above)
        if not title:
            while rows and (not rows[-1].text or self._is_first_title(rows[-1]) or self._is_fragment(rows[-1])):
                title.insert(0, rows.pop())
        if doubtful := [row for row in title if row.text and not self._is_first_title(row)]:
            logger.warning("%s: %r is skipped as a title above a header.", doubtful[0].source, doubtful[0].text[:80])
        elif rows and not any(row.text for row in title) and (self._titles or title or _is_prose(rows[-1])):
            logger.warning("%s is read as a row, but it may hold a title. %s", rows[-1].source, GIVE_SEPARATELY)
        return rows

    def _is_first_title(self, row: TableRow) -> bool:
        text = row.text[:200]
        return any(SequenceMatcher(None, text, title[:200]).ratio() >= _MIN_TITLE_SIMILARITY for title in self._titles)

    def _is_fragment(self, row: TableRow) -> bool:
        """Tells whether the row is a single cell that cannot be a training example."""
        first = columns.canonical(self.header.names[0], self._renames)
        return not row.fault and len(row.cells) == 1 < self.header.width and not columns.make_a_row({first})


def _split_at_bom(rows: list[TableRow]) -> tuple[list[TableRow], list[TableRow]]:
    """Separates rows from a title. The mark is inside a row if the earlier file had no last line end."""
    for index, row in reversed(list(enumerate(rows))):
        if row.after_bom:
            return rows[:index], rows[index:]
        for column, cell in enumerate(row.cells):
            end, mark, start = cell.partition(BOM)
            if mark and not row.fault:
                last, title = [*row.cells[:column], end], [start, *row.cells[column + 1 :]]
                return [*rows[:index], TableRow(row.source, last)], [TableRow(row.source, title), *rows[index + 1 :]]
    return rows, []


def _is_prose(row: TableRow) -> bool:
    """Tells whether the row has a single filled cell, or was split at a comma that a space follows."""
    return len(row.cells) > 1 and all(not cell or cell.startswith(" ") for cell in row.cells[1:])
