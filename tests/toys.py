"""One scene of three toys, and questions about it, for writing in any format."""

import csv
import json

import openpyxl

THINGS = [
    {"size": "large", "color": "gray", "material": "metal", "shape": "cube", "pixel_coords": [90, 210, 9]},
    {"size": "small", "color": "red", "material": "rubber", "shape": "cube", "pixel_coords": [220, 90, 12]},
    {
        "size": "small",
        "color": "cyan",
        "material": "rubber",
        "shape": "sphere",
        "pixel_coords": [390, 160, 10],
    },
]
SCENE = {"image_index": 0, "image_filename": "toys.png", "objects": THINGS}
OBJECTS = [
    {"image": "toys.png", "x": thing["pixel_coords"][0] + 0.5, "y": thing["pixel_coords"][1]}
    | {name: value for name, value in thing.items() if name != "pixel_coords"}
    for thing in THINGS
]


def asked(*pairs):
    return [{"image": "toys.png", "question": text, "answer": answer} for text, answer in pairs]


def write(path, records):
    """In the format that the path's suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = [header, *([record.get(key) for key in header] for record in records)]
    if path.suffix == ".json":
        path.write_text(json.dumps({"scenes" if "objects" in header else "questions": records}))
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    elif path.suffix == ".xlsx":
        workbook({"Sheet": rows}).save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


def workbook(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book
