"""Finds the header of a CSV file or a spreadsheet, and pairs cells with it. Cells stay text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from swift.llm.data import columns
from swift.llm.data.records import Record

MAX_HEADER_ROW = 30
MAX_HEADER_CHARACTERS = 4096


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
            headers.append(TableHeader(index, names, columns.make_a_row(known), len(known), len(canonical)))
    if not (usable := [header for header in headers if header.is_usable]):
        return max(headers[:5], key=lambda header: (header.named > 1, header.known > 0), default=None)
    best = usable[0]
    for header in usable[1:]:  # A title may happen to read like a header, and then the real one comes next.
        is_as_good = header.known > 1 and header.known >= min(best.known, header.named)
        if header is headers[headers.index(best) + 1] and is_as_good and header.names != best.names:
            best = header
    return best
