"""Tells a CSV cell of several lines from rows that lie between two stray quotes. The syntax is the same for both."""

import re
from collections.abc import Sequence

_BRACKETS = ("()", "[]", "{}")
_THOUSANDS = re.compile(r"(?<![^\s$€£¥\"])\d{1,3}(,\d{3})+\b")


def encloses_rows(lines: Sequence[str], cells: Sequence[str], separator: str, width: int, spaced: bool) -> bool:
    """Tells whether the lines that were parsed as `cells` look like rows of `width` cells each."""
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
