"""Tables of text, from a file or a DataFrame, whose rows know where they came from."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cbns.domains.data.files import read_bytes
from cbns.domains.tables.columns import Columns
from cbns.domains.tables.sheets import read_sheet
from cbns.executors.errors import InputError, naming_the_file

TABLE_FORMATS = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first. Text that already has
# apostrophes there gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


class Row(NamedTuple):
    source: str
    label: object
    cells: Mapping[str, str]  # by column, without the blank ones

    @property
    def place(self) -> str:
        return f"{self.source}: row {self.label}"

    def require(self, column: str) -> str:
        if column not in self.cells:
            raise InputError(f"{self.place}: the {column} is blank")
        return self.cells[column]

    def with_cell(self, column: str, text: str) -> "Row":
        return self._replace(cells={**self.cells, column: text})


class Table(NamedTuple):
    source: str
    rows: Sequence[Row]

    @classmethod
    def of(cls, source: object, labelled: Iterable[tuple[object, Mapping[str, str]]]) -> "Table":
        """From each row's label and cells. Blank rows are left out."""
        rows = (
            Row(str(source), label, {name: text.strip() for name, text in cells.items() if text.strip()})
            for label, cells in labelled
        )
        return cls(str(source), [row for row in rows if row.cells])


def read_table(path: Path, columns: Columns) -> Table:
    return parse_table(read_bytes(path), columns, path)


def parse_table(content: bytes, columns: Columns, source: Path) -> Table:
    header, rows, delimiter = read_sheet(content, columns, source)
    positions = columns.find(header, source)
    width = max(position for position, name in enumerate(header, 1) if name.strip())
    for number, cells in rows if delimiter else ():  # in a workbook, such a cell is a note in the margin
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{source}: row {number}: more cells than the {width} named columns; "
                f"put double quotes around text that contains {delimiter!r}"
            )
    return Table.of(
        source,
        (
            (number, {column: _unescaped(cells[at]) for column, at in positions.items() if at < len(cells)})
            for number, cells in rows
        ),
    )


def write_table(path: Path, rows: Sequence[Row], columns: Columns) -> None:
    used = [name for name in columns.optional if any(name in row.cells for row in rows)]
    header = [*columns.required, *used]
    # Without the byte-order mark, Excel misreads UTF-8.
    with naming_the_file(path), path.open("w", encoding="utf-8-sig", newline="") as file:
        # Quotes keep a cell whole even in a spreadsheet that splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(header)
        writer.writerows([spreadsheet_text(row.cells.get(name, "")) for name in header] for row in rows)


def spreadsheet_text(text: str) -> str:
    """As a cell that no spreadsheet takes for a formula. `read_table` gives the text back."""
    return f"'{text}" if _FORMULA.match(text) else text


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


_EITHER = re.compile(r"[1-9]\d?([.,])\d{3}")  # thousands, or three decimals
_GROUPED = re.compile(r"\d{1,3}(?:([.,'\u2019\s])\d{3})(?!\1)(?:[.,]\d*)?")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Those that the table uses beyond doubt."""
    return {mark for text in texts if not _EITHER.fullmatch(text) for mark in re.findall("[.,]", text)[-1:]}


def read_number(text: str, marks: set[str]) -> float:
    """NaN for what is no number. The table's decimal `marks` decide what 1,234 is."""
    text = unicodedata.normalize("NFKC", text)
    if either := _EITHER.fullmatch(text):
        if either[1] == "," and len(marks) != 1:
            raise InputError(
                f"{text!r} is ambiguous; write {text.replace(',', '')} or {text.replace(',', '.')}"
            )
        if marks and either[1] not in marks:
            text = text.replace(either[1], "")
    elif (grouped := _GROUPED.fullmatch(text)) and not re.fullmatch(r"\d+[.,]\d+", text):
        text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
