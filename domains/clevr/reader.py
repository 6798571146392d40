"""CLEVR (Johnson et al. 2017): the domain, and a reader for its layout."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec

from cbns.domains.clevr.layout import SplitFiles
from cbns.domains.clevr.scenes import read_scene_records, scene_labels
from cbns.domains.data.images import ImageFolder
from cbns.domains.data.names import match_names, name_finder
from cbns.domains.data.splits import SceneLabels, Split
from cbns.domains.data.text import as_name
from cbns.domains.tables.questions import read_questions, rows_by_split
from cbns.domains.tables.rows import QuestionRows
from cbns.executors.domain import Domain, Free
from cbns.executors.errors import InputError, located
from cbns.executors.programs import EVERYDAY, WIDE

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
CLEVR_WIDE = msgspec.structs.replace(
    CLEVR, name="clevr-wide", operations=(*CLEVR_PLUS.operations, *WIDE), max_steps=52, max_depth=5
)


def read_split(domain: Domain, files: SplitFiles, replacement: Path | None = None) -> Split:
    name, path, scene_path, folder = files
    path = replacement or path
    assert path is not None
    scene_records = cache(lambda: read_scene_records(scene_path) if scene_path else [])
    name_in_scenes = cache(lambda: {scene.image_index: scene.image_filename for scene in scene_records()})
    file = QuestionRows.read(path)
    numbers = _rows_of(file, name) if replacement else range(len(file.rows))
    questions = read_questions(
        domain, file, numbers, lambda index: name_in_scenes().get(index) or usual_name(name, index)
    )
    image_of_index = {file.rows[n].image_index: q.image for n, q in zip(numbers, questions, strict=True)}
    asked = dict.fromkeys(question.image for question in questions)

    @cache
    def read_scenes() -> Mapping[str, SceneLabels]:
        scenes = {}
        for row, record in enumerate(scene_records()):
            with located(f"{scene_path}: scene {row}"):
                if not record.image_filename and record.image_index is None:
                    raise InputError("it has neither image_filename nor image_index")
                image = record.image_filename or image_of_index.get(record.image_index)
                scenes[image or usual_name(name, record.image_index)] = scene_labels(domain, record)
        scene_records.cache_clear()
        find = name_finder(scenes)

        def scene_of(image: str) -> str | None:
            """Two names that are both files are two images, however alike they are."""
            found = find(image)
            if found in (None, image):
                return found
            paths = [folder / image, folder / str(found)]
            apart = all(map(os.path.isfile, paths)) and not paths[0].samefile(paths[1])
            return None if apart else found

        matched = match_names(asked, scene_of, scene_path)
        return scenes | {image: scenes[found] for image, found in matched.items()}

    return Split(domain, str(path), questions, ImageFolder(folder, asked), read_scenes)


def _rows_of(file: QuestionRows, split: str) -> Sequence[int]:
    """Those that name the split, if any does. Other files are for whichever split they are used with."""
    numbers = rows_by_split(file)
    if (name := as_name(split)) not in numbers:
        return range(len(file.rows))
    return sorted([*numbers[name], *numbers.get("", ())])


def usual_name(split: str, image_index: int | None) -> str:
    return f"CLEVR_{split}_{image_index:06d}.png"
