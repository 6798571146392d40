"""The rows of a question file, which are the same in JSON, JSON lines, a text table and a workbook."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import msgspec

from cbns.domains.data.compressed_texts import CompressedTexts
from cbns.domains.data.files import as_json, parse_records, read_bytes
from cbns.domains.tables.columns import Columns
from cbns.domains.tables.table import TABLE_FORMATS, Row, Table, parse_table
from cbns.executors.errors import InputError, located

QUESTION_COLUMNS = Columns(
    ("image", "question"),
    ("answer", "program", "split", "question_index"),
    dict.fromkeys(("image_filename", "image_index", "image_id"), "image"),
)
JSON_FORMATS = (".json", ".jsonl", ".ndjson")
QUESTION_FORMATS = (*TABLE_FORMATS, *JSON_FORMATS)

# By its content, as a file's name may be wrong or absent. UTF-16 has a NUL beside each sign.
_STARTS_AS_JSON = re.compile(rb'[\s\0\xef\xbb\xbf\xfe\xff]*(\[[\s\0]*([{\]]|$)|\{[\s\0]*["}])')
_NO_PROGRAM = re.compile(rb'null|"\s*"|\[\s*\]')
_NULL, _STORED = msgspec.Raw(b"null"), msgspec.Raw()


class QuestionRow(msgspec.Struct, gc=False):
    question: str | None
    image_filename: str | None = None
    image_index: int | None = None
    image: Any = None
    image_id: Any = None
    question_index: int | str | None = None
    answer: Any = None
    program: msgspec.Raw = _NULL  # left as JSON until it is needed
    split: Any = None
    question_family_index: int | None = None
    template_filename: str | None = None

    def __post_init__(self) -> None:
        """Rows share the texts that they repeat."""
        self.image_filename = self.image_filename and intern(self.image_filename)
        self.split = None if self.split is None else intern(str(self.split).strip())

    @property
    def family(self) -> Hashable:
        if self.question_family_index is None:
            return None
        return self.template_filename, self.question_family_index

    @property
    def has_program(self) -> bool:
        return self.program is not _NULL

    @property
    def named_image(self) -> str | int:
        """A name, or a number in CLEVR's manner."""
        if self.image_filename:
            return self.image_filename
        for given in (self.image_index, self.image, self.image_id):
            if isinstance(given, int | str) and given != "":
                return given
        raise InputError("the image is blank; give image, image_filename or image_index")


class Places(NamedTuple):
    """What an error calls each row."""

    source: str
    unit: str
    labels: Sequence[object]

    def of(self, row: int) -> str:
        return f"{self.source}: {self.unit} {self.labels[row]}"


class QuestionRows:
    def __init__(self, rows: list[QuestionRow], places: Places) -> None:
        if not rows:
            raise InputError(f"{places.source}: there are no questions")
        self.rows, self.places = rows, places
        self.programs = CompressedTexts([row.program for row in rows])
        for row in rows:  # frees the file's text before the questions take their memory
            row.program = _NULL if _NO_PROGRAM.fullmatch(row.program) else _STORED

    @classmethod
    def of_table(cls, table: Table) -> "QuestionRows":
        labels = [row.label for row in table.rows]
        return cls(list(map(_from_cells, table.rows)), Places(table.source, "row", labels))

    @classmethod
    def read(cls, path: Path) -> "QuestionRows":
        content = read_bytes(path)
        if not _STARTS_AS_JSON.match(content) and path.suffix.lower() not in JSON_FORMATS:
            return cls.of_table(parse_table(content, QUESTION_COLUMNS, path))
        with located(path):
            source = as_json(content)
            del content
            rows = parse_records(source, QuestionRow, "questions")
        del source
        return cls(rows, Places(str(path), "question", range(len(rows))))

    def as_table(self) -> Table:
        """A program that is a graph stays JSON."""
        return Table.of(self.places.source, ((n, self._cells(n)) for n in range(len(self.rows))))

    def _cells(self, number: int) -> dict[str, str]:
        row, program = self.rows[number], self.programs[number]
        printed = msgspec.json.decode(program) if program.startswith(b'"') else program.decode()
        cells = {
            "image": row.named_image,
            "question": row.question,
            "answer": row.answer,
            "program": printed if row.has_program else None,
            "split": row.split,
            "question_index": row.question_index,
        }
        return {column: str(value) for column, value in cells.items() if value is not None}


def _from_cells(row: Row) -> QuestionRow:
    cells, program = row.cells, row.cells.get("program")
    return QuestionRow(
        question=cells.get("question"),
        image_filename=cells.get("image") or cells.get("image_filename"),
        image_id=_number(cells.get("image_index") or cells.get("image_id")),
        question_index=_number(cells.get("question_index")),
        answer=cells.get("answer"),
        program=msgspec.Raw(msgspec.json.encode(program)),
        split=cells.get("split"),
    )


def _number(text: str | None) -> int | str | None:
    """Other text, such as 007, is a name."""
    return int(text) if text and re.fullmatch(r"0|[1-9][0-9]{0,17}", text) else text
