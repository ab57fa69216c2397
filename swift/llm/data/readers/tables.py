"""What CSV files and spreadsheets share: finding the header, and pairing cells with it. Cells stay text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from swift.llm.data import columns
from swift.llm.data.records import ReadOptions, Record

HEADER_WITHIN = 30


@dataclass(frozen=True)
class TableHeader:
    index: int
    names: tuple[str, ...]
    merit: tuple[bool, int, int]
    """Whether its columns make a row, how many of them are known, and how many there are."""

    @cached_property
    def plain_names(self) -> frozenset[str]:
        return frozenset(columns.plain(name) for name in self.names if name)

    @cached_property
    def width(self) -> int:
        """Up to its last name."""
        return max(index for index, name in enumerate(self.names) if name) + 1

    def record(self, source: str, cells: Sequence[str]) -> Record | None:
        """None for a row of bare separators."""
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


def find_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> TableHeader | None:
    """Titles and notes may stand above it. With no known column anywhere, the widest row serves for the error."""
    headers = []
    for index, cells in enumerate(rows[:HEADER_WITHIN]):
        names = tuple(cell.strip() for cell in cells)
        meant = [columns.meant(name, options.columns) for name in names if name]
        known = {name for name in meant if columns.is_known(name)}
        if meant:
            headers.append(TableHeader(index, names, (columns.make_a_row(known), len(known), len(meant))))
    if not (usable := [header for header in headers if header.merit[0]]):
        return max(headers[:5], key=lambda header: (header.merit[2] > 1, header.merit[1] > 0), default=None)
    best = usable[0]
    for header in usable[1:]:  # A title may happen to read like a header, and then the real one comes next.
        is_as_good = header.merit[1] > 1 and header.merit[1] >= min(best.merit[1], header.merit[2])
        if header is headers[headers.index(best) + 1] and is_as_good and header.names != best.names:
            best = header
    return best
