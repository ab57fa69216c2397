"""Reads Excel workbooks. A cell is read as the text that it shows."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils.escape import unescape

from swift.config.errors import UsageError
from swift.llm.data.columns import Renames
from swift.llm.data.readers.tables import MAX_HEADER_ROW, JoinedTables, TableRow, find_header
from swift.llm.data.records import JOINED_FILES, Record

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 2**31
_NUMBER_FORMAT = re.compile(
    r'("?(?P<currency>[$€£¥])"?)?(?P<thousands>#,##)?(?P<whole>0+)(\.(?P<decimals>0+))?(?P<percent>%)?(_.)?(;.*)?'
)


def read(file: BinaryIO, path: Path, renames: Renames) -> Iterator[Record]:
    try:
        yield from _read(_open(file, path), path, renames)
    except UsageError:
        raise
    except Exception as error:  # Zip, XML and openpyxl each have errors of their own.
        raise UsageError(f"{path}: this is not a readable .xlsx workbook ({error}). Unpack or save it again.") from None


def _open(file: BinaryIO, path: Path) -> Any:
    members = zipfile.ZipFile(file).infolist()
    if min(member.header_offset for member in members) > 0:  # Only the last of several archives would be read.
        raise UsageError(f"{path}: {JOINED_FILES}")
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise UsageError(f"{path}: the workbook unpacks to over {MAX_UNPACKED_BYTES // 2**30} GiB. Save it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # These are about styles and extensions.
        return openpyxl.load_workbook(file, read_only=True, data_only=True)


def _read(book: Any, path: Path, renames: Renames) -> Iterator[Record]:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    found = [(sheet, find_header(list(islice(_rows(sheet), MAX_HEADER_ROW)), renames)) for sheet in sheets]
    headed = [(sheet, header) for sheet, header in found if header]
    if not headed:
        return
    sheet, header = max(headed, key=lambda pair: (pair[1].is_usable, min(pair[1].known, 2)))
    if others := [repr(other.title) for other, own in headed if other is not sheet and own.is_usable]:
        logger.warning("%s: only the sheet %r is read, and not %s.", path, sheet.title, ", ".join(others))
    rows = (TableRow(f"{path}:{number}", cells) for number, cells in enumerate(_rows(sheet), start=1))
    yield from JoinedTables(header, renames, has_margin_notes=True).records(rows)


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs record a wrong size.
    return ([_shown(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows())


def _shown(value: object, number_format: str | None) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if form := _NUMBER_FORMAT.fullmatch(number_format or ""):
            decimals, number = len(form["decimals"] or ""), Decimal(repr(value)) * (100 if form["percent"] else 1)
            number = (number.scaleb(decimals).to_integral_value(ROUND_HALF_UP)).scaleb(-decimals)
            width = len(form["whole"]) + (decimals + 1 if decimals else 0)
            digits = f"{number:0{width}{',' if form['thousands'] else ''}.{decimals}f}"
            return f"{form['currency'] or ''}{digits}{form['percent'] or ''}"
        case float():
            return f"{value:.15g}"  # Excel keeps 15 significant digits.
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(unescape(str(value))).replace("\r\n", "\n")
