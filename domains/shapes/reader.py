"""SHAPES (Andreas et al. 2016): the domain, and a reader and a writer for its layout."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cbns.domains.data.files import read_text, write_bytes
from cbns.domains.data.images import ImageArray, as_bytes
from cbns.domains.data.splits import Split
from cbns.domains.tables.questions import read_questions
from cbns.domains.tables.rows import Places, QuestionRow, QuestionRows
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError, located, naming_the_file
from cbns.executors.programs import Program, Token


def from_s_expression(domain: Domain, text: str) -> Program:
    names = {_name(token): token.text for token in domain.tokens}
    order: list[str] = []
    waiting: list[str] = []
    for opens, name, closes in re.findall(r"(\()?\s*([^\s()]+)|(\))", text.casefold()):
        if opens:
            waiting.append(name)
        elif not closes:
            order.append(name)
        elif waiting:
            order.append(waiting.pop())
    if waiting or text.count("(") != text.count(")"):
        raise InputError("the program's brackets are unbalanced")
    for name in order:
        if name not in names:
            raise InputError(f"unknown operation {name!r} (known: {', '.join(names)})")
    program = domain.program(names[name] for name in order)
    program.check()
    return program


def to_s_expression(program: Program) -> str:
    texts: list[str] = []
    for token, inputs in zip(program, program.inputs(), strict=True):
        parts = [_name(token), *(texts[source] for source in inputs)]
        texts.append(f"({' '.join(parts)})" if inputs else parts[0])
    return texts[-1]


def _name(token: Token) -> str:
    return token.argument if token.argument and token.operation in ("find", "shift") else token.text


SHAPES = Domain(
    name="shapes",
    attributes={"color": ("red", "green", "blue"), "shape": ("circle", "square", "triangle")},
    relations={"left_of": (-1, 0), "right_of": (1, 0), "above": (0, 1), "below": (0, -1)},
    operations=("find", "shift", "is"),
    layout=Grid(rows=3, columns=3),
    max_steps=8,
)

QUESTIONS, PROGRAMS, ANSWERS, IMAGES = ".query_str.txt", ".query", ".output", ".input.npy"


def split_stems(root: Path) -> dict[str, str]:
    """Each split's file stem. `train` is the largest `train.*`."""
    paths = sorted(root.glob(f"[!.]*{QUESTIONS}"), key=lambda path: path.stat().st_size)
    stems = [path.name.removesuffix(QUESTIONS) for path in paths]
    trains = [("train", stem) for stem in stems if stem.partition(".")[0] == "train"]
    return dict(sorted(dict([*zip(stems, stems, strict=True), *trains]).items()))


def read_split(domain: Domain, root: Path, stem: str) -> Split:
    path, program_path, answer_path, image_path = (
        root / (stem + suffix) for suffix in (QUESTIONS, PROGRAMS, ANSWERS, IMAGES)
    )
    images = _read_images(image_path) if image_path.exists() else None
    texts = _rows(path, None if images is None else len(images), image_path)
    if not texts:
        raise InputError(f"{path}: there are no questions")
    programs, answers = (
        _rows(other, len(texts), path) if other.exists() else [(0, "")] * len(texts)
        for other in (program_path, answer_path)
    )
    places = Places(str(path), "line", [line for line, _ in texts])
    rows = [
        QuestionRow(text, str(row), answer=answer)
        for row, ((_, text), (_, answer)) in enumerate(zip(texts, answers, strict=True))
    ]
    questions = read_questions(domain, QuestionRows(rows, places), range(len(rows)))
    for row, (line, program) in enumerate(programs):
        if program:
            read_program = partial(_program, domain, program, f"{program_path}: line {line}")
            questions[row] = replace(questions[row], read_program=read_program)
    return Split(domain, str(path), questions, ImageArray(images, str(image_path)))


def write_split(split: Split, root: Path, stem: str) -> None:
    published = {"yes": "true", "no": "false"}
    columns = {
        PROGRAMS: [to_s_expression(program) if (program := q.program) else "" for q in split],
        ANSWERS: [published.get(q.answer or "", q.answer or "") for q in split],
        QUESTIONS: [q.text for q in split],
    }
    width, height = split.domain.layout.image_size
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(split), height, width, 3)}
    # Row by row, because `np.save` does not say why a write failed.
    with naming_the_file(path := root / (stem + IMAGES)), path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for question in split:
            file.write(split.picture(question.image).pixels.permute(1, 2, 0).numpy()[..., ::-1].tobytes())
    for suffix, lines in columns.items():
        write_bytes(root / (stem + suffix), "".join(f"{line}\n" for line in lines).encode())


def _rows(path: Path, expected: int | None, counted_in: Path) -> list[tuple[int, str]]:
    """Numbered lines. Blank ones are rows without a value only if the rows do not add up otherwise."""
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1)]
    filled = [(number, line) for number, line in lines if line]
    if expected is None or len(filled) == expected:
        return filled
    if len(lines) >= expected >= (filled[-1][0] if filled else 0):
        return lines[:expected]
    raise InputError(f"{path}: {len(filled):,} rows, but {counted_in.name} has {expected:,}")


def _read_images(path: Path) -> np.ndarray:
    try:
        images = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a whole array of numbers ({error})") from None
    if images.ndim != 4 or images.shape[-1] not in (3, 4) or images.dtype.kind not in "uif":
        raise InputError(f"{path}: expected rows x height x width x 3 pixels, not {images.shape}")
    try:
        return as_bytes(images)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _program(domain: Domain, text: str, place: str) -> Program:
    with located(place):
        return from_s_expression(domain, text)
