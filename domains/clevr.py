"""CLEVR (Johnson et al. 2017): the domain, and a reader for its layout."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import msgspec

from cbns.domains.clevr_programs import Node, from_graph
from cbns.domains.clevr_scenes import SceneRecord, read_scene_records, scene_labels
from cbns.domains.dataset import Question, SceneLabels, Split
from cbns.domains.files import parse_json, read_json
from cbns.domains.images import ImageFolder, name_finder
from cbns.domains.text import answer_label, question_words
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


class _QuestionRecord(msgspec.Struct):
    question: str | None
    image_filename: str | None = None
    image_index: int | None = None
    question_index: int | str | None = None
    answer: bool | int | float | str | None = None
    program: msgspec.Raw = msgspec.Raw(b"null")  # left as JSON until it is needed
    question_family_index: int | None = None
    template_filename: str | None = None


class _QuestionFile(msgspec.Struct):
    questions: list[_QuestionRecord]


def split_names(root: Path, given_questions: bool) -> list[str]:
    """The splits with a question file, and with `given_questions` also those with only images or scenes."""
    names = [*_files(root, "questions")]
    if given_questions:
        names += [*_files(root, "scenes"), *(path.name for path in root.glob("images/*/"))]
    return sorted(set(names))


def read_split(domain: Domain, root: Path, name: str, questions: Path | None = None) -> Split:
    path = questions or _files(root, "questions")[name]
    content = read_json(path, _QuestionFile | list[_QuestionRecord])  # type: ignore[arg-type,var-annotated]
    records = content if isinstance(content, list) else content.questions
    if not records:
        raise InputError(f"{path}: there are no questions")
    scene_path = _files(root, "scenes").get(name)
    scene_records = cache(lambda: read_scene_records(scene_path) if scene_path else [])
    name_in_scenes = cache(lambda: {scene.image_index: scene.image_filename for scene in scene_records()})

    rows = []
    for row, record in enumerate(records):
        place = f"{path}: question {row}"
        with located(place):
            question_words(record.question or "")
            _require_image(record)
        image = record.image_filename or name_in_scenes().get(record.image_index)
        has_family = record.question_family_index is not None
        has_program = not _NO_PROGRAM.fullmatch(record.program)
        rows.append(
            Question(
                index=row if record.question_index is None else record.question_index,
                text=record.question or "",
                image=image or usual_name(name, record.image_index),
                answer=answer_label(record.answer),
                family=(record.template_filename, record.question_family_index) if has_family else None,
                read_program=partial(_program, domain, record.program, place) if has_program else None,
            )
        )
    image_of_index = {record.image_index: row.image for record, row in zip(records, rows, strict=True)}

    @cache
    def read_scenes() -> Mapping[str, SceneLabels]:
        scenes = {}
        for row, record in enumerate(scene_records()):
            with located(f"{scene_path}: scene {row}"):
                _require_image(record)
                image = record.image_filename or image_of_index.get(record.image_index)
                scenes[image or usual_name(name, record.image_index)] = scene_labels(domain, record)
        find = name_finder(scenes)
        return scenes | {row.image: scenes[found] for row in rows if (found := find(row.image))}

    folder = root / "images" / name
    return Split(domain, str(path), rows, ImageFolder(folder), read_scenes)


def _require_image(record: _QuestionRecord | SceneRecord) -> None:
    if not record.image_filename and record.image_index is None:
        raise InputError("it has neither image_filename nor image_index")


def usual_name(split: str, image_index: int | None) -> str:
    return f"CLEVR_{split}_{image_index:06d}.png"


def _program(domain: Domain, graph: msgspec.Raw, place: str) -> Program:
    with located(place):
        nodes: Sequence[Node] = parse_json(graph, list[Node])
        return from_graph(domain, nodes)


def _files(root: Path, kind: str) -> dict[str, Path]:
    """By split. The published names are `questions/CLEVR_val_questions.json` and the like."""
    pattern = re.compile(rf"(?:CLEVR_)?([^.].*)_{kind}\.json", re.IGNORECASE)
    matches = ((pattern.fullmatch(path.name), path) for path in sorted((root / kind).glob("*")))
    return {match[1]: path for match, path in matches if match}
