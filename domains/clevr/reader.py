"""CLEVR (Johnson et al. 2017): the domain, and a reader for its layout."""

import re
from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from cbns.domains.clevr.compressed_texts import CompressedTexts
from cbns.domains.clevr.programs import Node, from_graph
from cbns.domains.clevr.scenes import SceneRecord, read_scene_records, scene_labels
from cbns.domains.data.files import parse_json, read_json
from cbns.domains.data.images import ImageFolder, name_finder
from cbns.domains.data.splits import Question, SceneLabels, Split
from cbns.domains.data.text import answer_label, require_question
from cbns.executors.domain import Domain, Free
from cbns.executors.errors import InputError, located
from cbns.executors.programs import EVERYDAY, Program

CLEVR = Domain(
    name="clevr",
    attributes={
        "size": ("small", "large"),
        "color": ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
        "material": ("rubber", "metal"),
        "shape": ("cube", "sphere", "cylinder"),
    },
    relations={"left": (-1, 0), "right": (1, 0), "front": (0, -1), "behind": (0, 1)},
    layout=Free(),
)
CLEVR_PLUS = msgspec.structs.replace(CLEVR, name="clevr-plus", operations=(*CLEVR.operations, *EVERYDAY))

_NO_PROGRAM = re.compile(rb'null|""|\[\s*\]')
_NULL, _IN_GRAPHS = msgspec.Raw(b"null"), msgspec.Raw()


class _QuestionRecord(msgspec.Struct, gc=False):
    question: str | None
    image_filename: str | None = None
    image_index: int | None = None
    question_index: int | str | None = None
    answer: bool | int | float | str | None = None
    program: msgspec.Raw = _NULL  # left as JSON until it is needed
    question_family_index: int | None = None
    template_filename: str | None = None

    @property
    def family(self) -> Hashable:
        return self.template_filename, self.question_family_index


class _QuestionFile(msgspec.Struct):
    questions: list[_QuestionRecord]


def split_names(root: Path, given_questions: bool) -> list[str]:
    """The splits with a question file, and with `given_questions` also those with only images or scenes."""
    names = [*_files(root, "questions")]
    if given_questions:
        names += [*_files(root, "scenes"), *(path.name for path in root.glob("images/*/"))]
    return sorted(set(names))


def read_split(domain: Domain, root: Path, name: str, questions: Path | None = None) -> Split:
    path, scene_path = questions or _files(root, "questions")[name], _files(root, "scenes").get(name)
    scene_records = cache(lambda: read_scene_records(scene_path) if scene_path else [])
    name_in_scenes = cache(lambda: {scene.image_index: scene.image_filename for scene in scene_records()})
    rows, image_of_index = _read_questions(
        domain, path, lambda index: name_in_scenes().get(index) or usual_name(name, index)
    )

    @cache
    def read_scenes() -> Mapping[str, SceneLabels]:
        scenes = {}
        for row, record in enumerate(scene_records()):
            with located(f"{scene_path}: scene {row}"):
                _require_image(record)
                image = record.image_filename or image_of_index.get(record.image_index)
                scenes[image or usual_name(name, record.image_index)] = scene_labels(domain, record)
        scene_records.cache_clear()
        find, asked = name_finder(scenes), dict.fromkeys(row.image for row in rows)
        return scenes | {image: scenes[found] for image in asked if (found := find(image))}

    folder = root / "images" / name
    return Split(domain, str(path), rows, ImageFolder(folder), read_scenes)


def _read_questions(
    domain: Domain, path: Path, image_named: Callable[[int | None], str]
) -> tuple[list[Question], dict[int | None, str]]:
    """With the name of the image that has each index. Nothing that is kept refers to the file's text."""
    content = read_json(path, _QuestionFile | list[_QuestionRecord])  # type: ignore[arg-type,var-annotated]
    records = content if isinstance(content, list) else content.questions
    if not records:
        raise InputError(f"{path}: there are no questions")
    graphs = CompressedTexts([record.program for record in records])
    for record in records:  # frees the file's text before the rows take their memory
        record.program = _NULL if _NO_PROGRAM.fullmatch(record.program) else _IN_GRAPHS
    label, shared = lru_cache(None, typed=True)(answer_label), dict[Hashable, Any]()
    rows, image_of_index = list[Question](), {}
    try:
        for row, record in enumerate(records):
            require_question(text := record.question or "")
            _require_image(record)
            image = record.image_filename or image_named(record.image_index)
            image = image_of_index[record.image_index] = shared.setdefault(image, image)
            family = None if record.question_family_index is None else record.family
            rows.append(
                Question(
                    row if record.question_index is None else record.question_index,
                    text,
                    image,
                    label(record.answer),
                    shared.setdefault(family, family),
                    None if record.program is _NULL else _ProgramReader(domain, path, graphs, row),
                )
            )
    except InputError as error:
        raise InputError(f"{path}: question {len(rows)}: {error}") from None
    return rows, image_of_index


def _require_image(record: _QuestionRecord | SceneRecord) -> None:
    if not record.image_filename and record.image_index is None:
        raise InputError("it has neither image_filename nor image_index")


def usual_name(split: str, image_index: int | None) -> str:
    return f"CLEVR_{split}_{image_index:06d}.png"


class _ProgramReader(msgspec.Struct, gc=False):
    """A quarter of the size of a `partial`."""

    domain: Domain
    path: Path
    graphs: CompressedTexts
    row: int

    def __call__(self) -> Program:
        try:
            return from_graph(self.domain, parse_json(self.graphs[self.row], list[Node]))
        except InputError as error:
            raise InputError(f"{self.path}: question {self.row}: {error}") from None


def _files(root: Path, kind: str) -> dict[str, Path]:
    """By split. The published names are `questions/CLEVR_val_questions.json` and the like."""
    pattern = re.compile(rf"(?:CLEVR_)?([^.].*)_{kind}\.json", re.IGNORECASE)
    matches = ((pattern.fullmatch(path.name), path) for path in sorted((root / kind).glob("*")))
    return {match[1]: path for match, path in matches if match}
