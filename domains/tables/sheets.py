"""The cells of a text table or a workbook, from the row that names its columns."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from cbns.domains.data.files import OFFICE, ZIP, as_text
from cbns.domains.tables.columns import Columns
from cbns.executors.errors import InputError, located

MAX_TITLE_ROWS = 100
_DELIMITERS = ",;\t|"
_DECLARED = re.compile(r'\s*"?sep=([^\r\n])"?[,; \t]*(\r\n?|\n)', re.IGNORECASE)  # Excel hides this line

_log = logging.getLogger("cbns")


class Sheet(NamedTuple):
    header: Sequence[str]
    rows: Sequence[tuple[int, Sequence[str]]]  # numbered as in a spreadsheet
    delimiter: str | None


def read_sheet(content: bytes, columns: Columns, source: object) -> Sheet:
    with located(source):
        if content.startswith((ZIP, OFFICE)):
            rows, delimiter = _workbook_rows(content, columns, source), None
        else:
            rows, delimiter = _text_rows(as_text(content), columns)
        filled = list(_filled(rows))
        fit, at = _header(filled, columns)
        if not fit:
            raise InputError(
                f"the first row must name the columns ({', '.join(columns.required)}), "
                "with commas, semicolons or tabs between them; "
                f"up to {MAX_TITLE_ROWS} title rows may come first"
            )
    header = filled[at][1]
    # Files that were joined repeat their header.
    return Sheet(header, [(number, row) for number, row in filled[at + 1 :] if row != header], delimiter)


def cell_text(value: object) -> str:
    """Spreadsheets and DataFrames hold whole numbers as floats."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _filled(rows: Iterable[list[str]]) -> Iterator[tuple[int, list[str]]]:
    return ((number, row) for number, row in enumerate(rows, 1) if "".join(row).strip())


def _header(filled: Iterable[tuple[int, list[str]]], columns: Columns) -> tuple[int, int]:
    """The most required columns that an early row names, and the first row that does."""
    fits = []
    with suppress(csv.Error):  # with the wrong delimiter, a quote may never close
        for _, row in islice(filled, MAX_TITLE_ROWS + 1):
            fits.append(columns.fit(row))
    return (max(fits), fits.index(max(fits))) if fits else (0, 0)


def _text_rows(text: str, columns: Columns) -> tuple[list[list[str]], str]:
    """The delimiter is the one that makes a header of some row."""
    declared = _DECLARED.match(text)
    lines = io.StringIO(text[declared.end() :] if declared else text, newline="").readlines()

    def split(delimiter: str, strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)

    candidates = (declared[1] if declared else "") + _DELIMITERS
    delimiter = max(candidates, key=lambda candidate: _header(_filled(split(candidate)), columns)[0])
    rows: list[list[str]] = []
    try:
        for row in split(delimiter, strict=True):
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"row {len(rows) + 1}: a quote is misplaced or not closed ({error})") from None
    return rows, delimiter


def _workbook_rows(content: bytes, columns: Columns, source: object) -> list[list[str]]:
    """Those of the visible sheet that has the columns."""
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible = [s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
        sheets = {name: rows for name in visible if (rows := _cells(book.get_sheet_by_name(name)))}
    except calamine.CalamineError as error:
        kind = "a ZIP archive" if content.startswith(ZIP) else "an Office file"
        raise InputError(f"it is {kind}, but no workbook that can be read ({error})") from None
    fits = {name: _header(_filled(rows), columns)[0] for name, rows in sheets.items()}
    if len(whole := [name for name, fit in fits.items() if fit == len(columns.required)]) > 1:
        raise InputError(
            f"the sheets {whole[0]!r} and {whole[1]!r} both have the columns; keep one, or join them"
        )
    chosen = max(fits, key=fits.__getitem__, default="")
    if whole and (others := [name for name in sheets if name != chosen]):
        _log.warning(f"{source}: only the sheet {chosen!r} is read, and not {', '.join(map(repr, others))}")
    return sheets.get(chosen, [])


def _cells(sheet: Any) -> list[list[str]]:
    """A cell that is merged down a column, as one image beside its questions, stands in each row."""
    rows = [list(map(cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows
