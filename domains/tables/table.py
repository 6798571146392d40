"""Tables of text, from a CSV file or a DataFrame, whose rows know where they came from."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from cbns.domains.data.files import read_text
from cbns.domains.data.text import as_name
from cbns.executors.errors import InputError

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first. Text that already has
# apostrophes there gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")

_log = logging.getLogger("cbns")


class Columns(NamedTuple):
    required: Sequence[str]
    optional: Sequence[str] = ()

    def find(self, header: Iterable[object], source: object) -> dict[str, int]:
        """The position of each column that is there, whatever its case and spacing."""
        names = [as_name(str(name)) for name in header]
        wanted = {column: as_name(column) for column in (*self.required, *self.optional)}
        others = [name for name in names if name and name not in wanted.values()]
        for column, name in wanted.items():
            if names.count(name) > 1:
                raise InputError(f"{source}: there are {names.count(name)} columns called {column!r}")
            if name not in names and column in self.required:
                found = ", ".join(filter(None, names)) or "none"
                raise InputError(f"{source}: the column {column!r} is missing (found: {found})")
            if name not in names and (alike := get_close_matches(name, others, 1, 0.85)):
                _log.warning(f"{source}: the column {alike[0]!r} is ignored. Should it be {column!r}?")
        return {column: names.index(name) for column, name in wanted.items() if name in names}


class Row(NamedTuple):
    place: str
    cells: Mapping[str, str]  # by column, without the blank ones

    def require(self, column: str) -> str:
        if column not in self.cells:
            raise InputError(f"{self.place}: the {column} is blank")
        return self.cells[column]

    def with_cell(self, column: str, text: str) -> "Row":
        return Row(self.place, {**self.cells, column: text})


class Table(NamedTuple):
    source: str
    rows: Sequence[Row]

    @classmethod
    def of(cls, source: object, labelled: Iterable[tuple[object, Mapping[str, str]]]) -> "Table":
        """From each row's label and cells. Blank rows are left out."""
        rows = (
            Row(
                f"{source}: row {label}", {name: text.strip() for name, text in cells.items() if text.strip()}
            )
            for label, cells in labelled
        )
        return cls(str(source), [row for row in rows if row.cells])


def read_table(path: Path, columns: Columns) -> Table:
    """Cells are split at commas, semicolons or tabs, as the header is. Rows count as in a spreadsheet."""
    text = read_text(path)
    try:
        delimiter = csv.Sniffer().sniff(text.lstrip().partition("\n")[0].partition("\r")[0], ",;\t").delimiter
    except csv.Error:
        raise InputError(
            f"{path}: the first row must name the columns ({', '.join(columns.required)}), "
            "with commas, semicolons or tabs between them"
        ) from None
    records: list[list[str]] = []
    try:
        for record in csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
        ):
            records.append([_unescaped(cell) for cell in record])
    except csv.Error as error:
        raise InputError(
            f"{path}: row {len(records) + 1}: a quote is misplaced or not closed ({error})"
        ) from None
    filled = [(number, record) for number, record in enumerate(records, 1) if "".join(record).strip()]
    header = filled.pop(0)[1] if filled else []
    positions = columns.find(header, path)
    width = max(position for position, name in enumerate(header, 1) if name.strip())
    for number, record in filled:
        if "".join(record[width:]).strip():
            raise InputError(
                f"{path}: row {number}: more cells than the {width} named columns; "
                f"put double quotes around text that contains {delimiter!r}"
            )
    return Table.of(
        path,
        (
            (number, {column: record[at] for column, at in positions.items() if at < len(record)})
            for number, record in filled
        ),
    )


def write_table(path: Path, rows: Sequence[Row], columns: Columns) -> None:
    used = [name for name in columns.optional if any(name in row.cells for row in rows)]
    header = [*columns.required, *used]
    # Without the byte-order mark, Excel misreads UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        # Quotes keep a cell whole even in a spreadsheet that splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(header)
        writer.writerows([spreadsheet_text(row.cells.get(name, "")) for name in header] for row in rows)


def spreadsheet_text(text: str) -> str:
    """As a cell that no spreadsheet takes for a formula. `read_table` gives the text back."""
    return f"'{text}" if _FORMULA.match(text) else text


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
