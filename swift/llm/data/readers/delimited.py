"""CSV and TSV."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from swift.llm.data.readers.tables import HEADER_WITHIN, Header, find_header
from swift.llm.data.readers.text import Line, Text
from swift.llm.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Reading, Record

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    separator: str
    header: Header
    spaced: bool
    """Typed with a space after each separator."""


def find_table(opening: str, suffix: str, reading: Reading) -> Table | None:
    """The separator is the one that reveals a header. A file of another name needs two known columns to count."""
    declared = _SEPARATOR_LINE.match(opening)
    separators = declared[1] if declared else "\t,;|" if suffix == ".tsv" else ",;\t|"
    lines = [Line("", f"{text}\n") for text in opening.split("\n", 2000)[:2000]]
    tables = []
    for separator in separators:
        rows = [cells for _, cells in islice(_rows(lines, separator, spaced=True), HEADER_WITHIN)]
        if header := find_header(rows, reading):
            tables.append(Table(separator, header, _is_spaced(lines, separator, header)))
    best = max(tables, key=lambda table: table.header.merit, default=None)
    if best is None or suffix in (".csv", ".tsv") or declared:
        return best
    return (
        best
        if best.header.merit[0] and best.header.merit[1] > 1 and best.header.index <= (suffix != ".txt") * 4
        else None
    )


def read(text: Text, table: Table) -> Iterator[Record]:
    rows = _rows(text.lines(), table.separator, table.spaced, len(table.header.names))
    for line, cells in islice(rows, table.header.index + 1, None):
        if line.fault:
            yield Record(line.source, "", line.fault)
        elif record := table.header.record(line.source, cells):
            yield record


def _is_spaced(lines: list[Line], separator: str, header: Header) -> bool:
    rows = islice(_rows(lines, separator, spaced=False), header.index, header.index + HEADER_WITHIN)
    seconds = [cells[1] for _, cells in rows if len(cells) > 1 and cells[1]]
    spaced = [cell.startswith(" ") for cell in seconds]
    return bool(spaced) and spaced[0] and 2 * sum(spaced) > len(spaced)


def _rows(lines: Iterable[Line], separator: str, spaced: bool, width: int = 0) -> Iterator[tuple[Line, list[str]]]:
    """Each row with its first line. A quote that is never closed costs one line, and not all that follow."""
    source, again, taken = iter(lines), deque[Line](), list[Line]()
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line.text

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True):
                yield taken[0]._replace(fault=next((line.fault for line in taken if line.fault), None)), cells
                taken.clear()
            return
        except csv.Error as error:
            first, *rest = taken
            again.extendleft(reversed(rest))
            taken.clear()
            cells = first.text.rstrip("\n").split(separator)
            # Tab-separated files are often written with no quoting at all.
            if not (separator == "\t" and len(cells) == (width or len(cells))):
                unclosed = 'a quote is not closed, or not doubled inside its cell. Write it as "".'
                first = first._replace(fault=TOO_LARGE if "field limit" in str(error) else unclosed)
            yield first, cells
