"""Reads CSV and TSV files with Python's csv module."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import islice

from swift.config.errors import UsageError
from swift.llm.data.columns import Renames
from swift.llm.data.readers import tables
from swift.llm.data.readers.bookmark import Mark
from swift.llm.data.readers.tables import MAX_HEADER_CHARACTERS, MAX_HEADER_ROW, TableHeader, TableRow, find_header
from swift.llm.data.readers.text import BOM, CODE_FENCE, TextFile, TextLine
from swift.llm.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Record

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_BRACKETS = ("()", "[]", "{}")
_THOUSANDS = re.compile(r"(?<![^\s$€£¥\"])\d{1,3}(,\d{3})+\b")


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: TableHeader
    spaced: bool  # A space follows each separator.


def find_dialect(head: str, suffix: str, renames: Renames) -> Dialect | None:
    """Picks the separator that reveals a header, since csv.Sniffer is misled by titles and by prose."""
    declared = _SEPARATOR_LINE.match(head)
    separators = declared[1] if declared else "\t,;|" if suffix == ".tsv" else ",;\t|"
    lines = [TextLine("", f"{text}\n") for text in head.split("\n", 2000)[:2000]]
    dialects = []
    for separator in separators:
        rows = [row.cells for _, row in islice(_rows(lines, separator, spaced=True), MAX_HEADER_ROW)]
        if header := find_header(rows, renames):
            dialects.append(Dialect(separator, header, _is_spaced(lines, separator, header)))
    best = max(
        dialects, key=lambda d: (d.header.is_usable, d.header.known, d.header.named, -d.header.index), default=None
    )
    if best is None or suffix in (".csv", ".tsv") or declared:
        return best
    # A file with another suffix is a table only if two known columns stand near its top.
    most_titles = 0 if suffix == ".txt" else 4
    return best if best.header.is_usable and best.header.known > 1 and best.header.index <= most_titles else None


def read(text: TextFile, dialect: Dialect, renames: Renames) -> Iterator[Record]:
    joined = tables.JoinedTables(dialect.header, renames)
    marks: deque[tuple[str, Mark]] = deque(maxlen=MAX_HEADER_ROW)  # These are of rows that `joined` may hold back.

    def rows() -> Iterator[TableRow]:
        found = _rows(text.lines(), dialect.separator, dialect.spaced, lambda: joined.header)
        yield from (row for _, row in islice(found, dialect.header.index + 1))
        if text.bookmark and text.bookmark.mark:
            *start, (index, names, *counts) = text.bookmark.mark
            joined.header = TableHeader(index, tuple(names), *counts)
            found = _rows(text.lines(start), dialect.separator, dialect.spaced, lambda: joined.header)
        for lines, row in found:
            if lines[0].mark:
                marks.append((row.source, lines[0].mark))
            if len(lines) > 1:
                yield from _checked_quotes(lines, row, dialect, joined.header)
            elif not _SEPARATOR_LINE.match(lines[0].text) and not CODE_FENCE.fullmatch(lines[0].text):
                if len(row.cells) == 1:
                    _refuse_other_separator(lines[0], renames)
                yield row

    for record in joined.records(rows()):
        while marks and _line_of(marks[0][0]) <= _line_of(record.source):
            source, mark = marks.popleft()
            if text.bookmark and source == record.source:
                text.bookmark.mark = [*mark, astuple(joined.header)]
        yield record


def _line_of(source: str) -> int:
    return int(source.rpartition(":")[2])


def _checked_quotes(lines: list[TextLine], row: TableRow, dialect: Dialect, header: TableHeader) -> list[TableRow]:
    """Each line between two stray quotes is a bad row, so that the count shows how much is lost."""
    texts, widths = [line.text for line in lines], {header.width, len(header.names)}
    span = f"opens on line {lines[0].number} and closes on line {lines[-1].number}"
    if any(_encloses_rows(texts, row.cells, dialect.separator, width, dialect.spaced) for width in widths):
        fault = (
            f"a quote {span}, and these lines look like separate rows. "
            'Write a stray quote as "" inside a quoted cell. If they are one row, put each of its cells in quotes.'
        )
        return [TableRow(line.source, [], fault) for line in lines if line.text.strip()]
    if "".join(row.cells[header.width :]).strip():
        counts = f"the row has {len(row.cells)} cells, and the header {header.width}"
        return [row._replace(fault=f"{counts}. A quote {span}: close it, or put quotes around each cell.")]
    return [row]


def _refuse_other_separator(line: TextLine, renames: Renames) -> None:
    if len(line.text) < MAX_HEADER_CHARACTERS and not line.text.startswith(("[", "{")):
        words = [word.strip(' "\n') for word in re.split(r"[,;\t|]", line.text)]
        header = find_header([words], renames) if len(words) > 1 else None
        if header and header.is_usable and header.known > 1 and all(w.isidentifier() or not w for w in words):
            raise UsageError(f"{line.source}: a header with another separator begins here. {tables.GIVE_SEPARATELY}")


def _is_spaced(lines: list[TextLine], separator: str, header: TableHeader) -> bool:
    rows = islice(_rows(lines, separator, spaced=False), header.index, header.index + MAX_HEADER_ROW)
    seconds = [row.cells[1] for _, row in rows if len(row.cells) > 1 and row.cells[1]]
    spaced = [cell.startswith(" ") for cell in seconds]
    return bool(spaced) and spaced[0] and 2 * sum(spaced) > len(spaced)


def _rows(
    lines: Iterable[TextLine], separator: str, spaced: bool, header: Callable[[], TableHeader | None] = lambda: None
) -> Iterator[tuple[list[TextLine], TableRow]]:
    """Yields each row with its lines. A quote that is never closed costs one line, and not all that follow."""
    source, pending, taken = iter(lines), deque[TextLine](), list[TextLine]()
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def feed() -> Iterator[str]:
        while line := pending.popleft() if pending else next(source, None):
            taken.append(line)
            yield line.text

    def split_last_line(names: TableHeader | None) -> bool:
        if parts := names and _split_joined_line(taken[-1], separator, names):
            pending.extendleft(reversed([*taken[:-1], *parts]))
        return bool(parts)

    while True:
        taken.clear()
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True):
                if (names := header()) and len(cells) > len(names.names) and split_last_line(names):
                    break
                fault = next((line.fault for line in taken if line.fault), None)
                yield taken.copy(), TableRow(taken[0].source, cells, fault, taken[0].after_bom)
                taken.clear()
            else:
                return
        except csv.Error as error:
            if split_last_line(names := header()):
                continue
            first, *rest = taken
            pending.extendleft(reversed(rest))
            cells = first.text.rstrip("\n").split(separator)
            # Tab-separated files are often written with no quoting at all.
            is_unquoted = separator == "\t" and (not names or len(cells) == len(names.names))
            fault = first.fault if is_unquoted else _quote_fault(str(error), taken)
            yield [first], TableRow(first.source, cells, fault, first.after_bom)


def _quote_fault(error: str, lines: list[TextLine]) -> str:
    if "field limit" in error:
        return TOO_LARGE
    fault = 'a quote is not closed, or not doubled inside its cell. Write it as "".'
    if len(lines) > 1 and "end of data" not in error:
        return f"{fault} It opens on line {lines[0].number} and runs into a quote on line {lines[-1].number}."
    return fault


def _split_joined_line(line: TextLine, separator: str, header: TableHeader) -> tuple[TextLine, TextLine] | None:
    """A file with no last line end shares that line with the next file's byte order mark or header."""
    end, mark, start = line.text.partition(BOM)
    # A mark between an odd number of quotes on each side is part of a cell's text.
    if not mark or end.count('"') % 2 == start.count('"') % 2 == 1:
        name = "|".join(re.escape(name) for name in header.names if name)
        cell, between = f'(?:"(?:{name})"|{name})', f" *{re.escape(separator)} *"
        unnamed = "" if header.names[0] else f'(?:"")?{between}'
        pattern = re.compile(f"(?i){unnamed}{cell}(?:{between}{cell}){{{len(header.plain_names) - 1}}}(?:{between})*$")
        found = pattern.search(line.text, max(0, len(line.text) - MAX_HEADER_CHARACTERS))
        if not found or not found.start():
            return None
        end, start = line.text[: found.start()], line.text[found.start() :]
        if re.fullmatch(f'(?:"?(?!\\d)\\w*"?{between})+', end):  # It is a header with more columns.
            return None
    return line._replace(text=f"{end}\n"), TextLine(line.source, start, line.fault, after_bom=True)


def _encloses_rows(lines: Sequence[str], cells: Sequence[str], separator: str, width: int, spaced: bool) -> bool:
    """Tells rows of `width` cells between two stray quotes from a cell of several lines, which has the same syntax."""
    if width < 2 or separator not in lines[0] or separator not in lines[-1]:
        return False
    lines = [line.rstrip("\n") for line in lines if line.strip(f"{separator} \n")]
    # Prose has a space after its commas and a version range has a comparison, but a row has neither.
    between = re.compile(re.escape(separator) + ("" if spaced else r"(?! |[<>!=]=?\d)"))
    ends_fit = all(width in (len(between.split(line)), line.count(separator) + 1) for line in lines[:1] + lines[-1:])
    if len(lines) < 2 or not ends_fit or _is_deliberate(lines, cells, separator):
        return False
    rows = sum(_is_row(between.split(_THOUSANDS.sub("0", line) if width == 2 else line), width) for line in lines)
    return 3 * rows >= 2 * len(lines)


def _is_deliberate(lines: Sequence[str], cells: Sequence[str], separator: str) -> bool:
    """Quotes are deliberate if every cell has them, if one is doubled, or if the cell is a whole bracket."""
    mark = re.escape(separator)
    if lines[0].startswith('"') and lines[-1].endswith('"') and re.search(f'"{mark} ?"', "\n".join(lines)):
        return True
    return all(
        cell[0] + cell[-1] in (*_BRACKETS, "<>") or re.search(f'"[^{mark}\n]|[^{mark}\n]"', cell)
        for cell in cells
        if "\n" in cell
    )


def _is_row(cells: Sequence[str], width: int) -> bool:
    """Code has separators too, but inside brackets, at a line's ends, or on indented lines."""
    if len(cells) != width or cells[0].startswith("  "):
        return False
    is_balanced = all(cell.count(pair[0]) <= cell.count(pair[1]) for cell in cells for pair in _BRACKETS)
    return is_balanced and sum(bool(cell.strip('" ')) for cell in cells) > 1
