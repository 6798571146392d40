import csv

import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

from cbns import InputError
from cbns.domains.tables.columns import Columns
from cbns.domains.tables.table import Table, decimal_marks, read_number, read_table, write_table

COLUMNS = Columns(("image", "question"), ("answer",))
CLEAN = 'image,question,answer\n007,"Red, or ""blue""; é?",None\nb.png,Any?,\n'
CELLS = [
    {"image": "007", "question": 'Red, or "blue"; é?', "answer": "None"},
    {"image": "b.png", "question": "Any?"},
]


def read(folder, content):
    path = folder / "t.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, COLUMNS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        "sep=,\r\n" + CLEAN,
        'sep=:\nimage:question:answer\n007:Red, or "blue"; é?:None\nb.png:Any?:\n',
        "A survey; by image,,\nQuestion\n,,\n" + CLEAN,
        CLEAN + "image,question,answer\n",
        'image;question;answer;notes, remarks, more\n007;"Red, or ""blue""; é?";None\nb.png;Any?;;a, b\n',
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n,,\n" + CLEAN.replace("\n", "\n\n , ,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.removesuffix(",\n"),
        ' Image , QUESTION,Answer \n 007 , "Red, or ""blue""; é?",None \nb.png,Any?, \n',
        'image;question;answer\n007;"Red, or ""blue""; é?";None\nb.png;Any?;\n',
        'image\tquestion\tanswer\n007\tRed, or "blue"; é?\tNone\nb.png\tAny?\t\n',
        ',answer,notes,question,image\n0,None,x,"Red, or ""blue""; é?",007\n1,,y,Any?,b.png\n',
    ],
)
def test_ordinary_mess_changes_no_cell(tmp_path, content):
    assert [row.cells for row in read(tmp_path, content).rows] == CELLS


def test_rows_are_numbered_as_in_a_spreadsheet(tmp_path):
    table = read(tmp_path, 'image,question\n\na,"two\nlines"\nb,one\n')
    assert [row.place.rpartition(": ")[2] for row in table.rows] == ["row 3", "row 4"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", r"the first row must name the columns \(image, question\)"),
        ("My data\na.png,Any?\n", "the first row must name the columns"),
        ("file,question\na,b\n", r"the column 'image' is missing \(found: file, question\)"),
        ("image,question,Image\n", "2 columns called 'image'"),
        ("image,question\na,Red, or blue?\n", "row 2: more cells than the 2 named columns"),
        ('image,question\na,b\nc,"open\nd,e\n', "row 3: a quote is misplaced or not closed"),
        (bytes(range(256)), "save it as UTF-8"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"t\.csv: .*{cause}"):
        read(tmp_path, content)


def test_a_misspelt_optional_column_is_pointed_out(tmp_path, caplog):
    read(tmp_path, "image,question,answers,notes\n")
    assert [message.partition("t.csv: ")[2] for message in caplog.messages] == [
        "the column 'answers' is ignored. Should it be 'answer'?"
    ]


@given(st.lists(st.text("=+-@'\",; \t\r\n\\aé1", max_size=6), max_size=8))
def test_written_text_is_no_formula_and_reads_back_unchanged(tmp_path, texts):
    table = Table.of("t", enumerate({"image": "a", "question": text} for text in ["=1+1", "'=", *texts]))
    write_table(path := tmp_path / "t.csv", table.rows, COLUMNS)
    with path.open(encoding="utf-8-sig", newline="") as file:
        written = [question for _, question in csv.reader(file)]
    assert written[:3] == ["question", "'=1+1", "''="]
    assert not [cell for cell in written if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert [row.cells for row in read_table(path, COLUMNS).rows] == [row.cells for row in table.rows]


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path, caplog):
    rows = [["A survey"], [], ["Image", "Question", "Answer"], [7, "Any?", True], [None, "Count.", 2.0, "!"]]
    book = toys.workbook({"Notes": [["Read me"]], "Data": rows, "Old": rows, "Blank": []})
    book["Data"].merge_cells("A4:A5")
    book.save(path := tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="the sheets 'Data' and 'Old' both have the columns"):
        read_table(path, COLUMNS)
    book["Old"].sheet_state = "hidden"
    book.save(path)
    assert [(row.label, *row.cells.values()) for row in read_table(path, COLUMNS).rows] == [
        (4, "7", "Any?", "True"),
        (5, "7", "Count.", "2"),
    ]
    assert caplog.messages == [f"{path}: only the sheet 'Data' is read, and not 'Notes'"]


@pytest.mark.parametrize(
    "column",
    [
        {"119,5": 119.5, "1,234": 1.234, "1.234": 1234, "1.234,5": 1234.5, "1 234,5": 1234.5},
        {"119.5": 119.5, "1,234": 1234, "1.234": 1.234, "1,234.5": 1234.5, "1'234": 1234},
        {"119,500": 119.5, "0,125": 0.125, "\uff11\uff12": 12},
        {"1.234": 1.234, "7": 7},
    ],
)
def test_a_tables_other_numbers_show_its_decimal_mark(column):
    assert {text: read_number(text, decimal_marks(column)) for text in column} == column


def test_a_comma_that_could_be_either_is_refused():
    with pytest.raises(InputError, match=r"'1,234' is ambiguous; write 1234 or 1\.234"):
        read_number("1,234", decimal_marks(["1,234", "7"]))
