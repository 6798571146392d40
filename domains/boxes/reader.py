"""A folder of photographs as a data set, with its own questions or with some written from its boxes."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from cbns.domains.boxes.geometry import middles, upwards
from cbns.domains.boxes.labels import BoxedImage, BoxLabels
from cbns.domains.boxes.photos import PHOTOS, class_named, domain_of
from cbns.domains.boxes.questions import LabelQuestions
from cbns.domains.boxes.vqa import is_vqa, read_vqa
from cbns.domains.data.answers import some_of
from cbns.domains.data.images import GivenImages, file_names
from cbns.domains.data.names import is_image, name_finder
from cbns.domains.data.naming import mentions
from cbns.domains.data.splits import TRAIN, UNLABELLED, Dataset, Question, SceneLabels, Split
from cbns.domains.tables.questions import read_questions, rows_by_split
from cbns.domains.tables.rows import QuestionRows
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.scenes import free_relations

_log = logging.getLogger("cbns")


def read_photographs(
    root: Path, labels: BoxLabels | None, files: Mapping[str, Path], domain: Domain | None, given: Path | None
) -> Dataset:
    """`files` has the folder's own questions by split, or for all splits under the empty name.

    A `given` file replaces them.
    """
    domain = domain or (domain_of(labels.classes, labels.groups) if labels else PHOTOS)
    names = [*dict.fromkeys([*(labels.splits if labels else ()), *filter(None, files)])]
    folder = _Folder(root, labels, domain)
    readers = {
        name: partial(folder.split, name, given or files.get(name) or files.get(""), bool(given))
        for name in names or [TRAIN]
    }
    return Dataset(
        domain, str(root), readers, not names or (len(names) == 1 and bool(labels and labels.unsplit))
    )


class _Folder:
    def __init__(self, root: Path, labels: BoxLabels | None, domain: Domain) -> None:
        self.root, self.labels, self.domain = root, labels, domain
        self.files = cache(lambda: sorted(filter(is_image, file_names(root))))
        known = mentions(domain)
        self.value_of = [class_named(domain, known, name) for name in (labels.classes if labels else ())]
        self.questions = LabelQuestions(domain, self.value_of)
        if labels and not any(self.value_of):
            raise InputError(f"{root}: none of its classes is among the domain's: {some_of(labels.classes)}")
        if labels and None in self.value_of:
            lacking = [name for name, value in zip(labels.classes, self.value_of, strict=True) if not value]
            _log.warning(
                f"{root}: {len(lacking):,} classes are not the domain's, and are left out: {some_of(lacking)}"
            )

    def split(self, name: str, path: Path | None, replaced: bool) -> Split:
        splits = self.labels.splits if self.labels else {}
        read = splits.get(TRAIN if self.labels and self.labels.unsplit else name, list)
        boxed = {image.name: image for image in read()}
        questions, file_of = self._asked(name, path, boxed, replaced) if path else ([], {})
        if not path or name == TRAIN:  # so that no labelled image is left out of training
            asked = set(file_of.values()) if not replaced else boxed
            unasked = [image for image in boxed.values() if image.name not in asked]
            written = [one for image in unasked for one in self.questions.about(image)]
            questions += [replace(one, index=row) for row, one in enumerate(written, len(questions))]
            file_of |= {image.name: image.name for image in unasked}
        if crowded := [one.name for one in boxed.values() if len(one.classes) > self.domain.layout.slots]:
            _log.warning(
                f"{self.root}: {len(crowded):,} images of {name} have more than the limit of "
                f"{self.domain.layout.slots} objects, so they cannot be counted. The first: {crowded[0]}"
            )
        paths = {
            asked: boxed[file].path if file in boxed else self.root.absolute() / file
            for asked, file in file_of.items()
        }
        labelled = {asked: boxed[file] for asked, file in file_of.items() if file in boxed}
        scenes = partial(_scenes, self.domain, self.value_of, labelled)
        return Split(self.domain, str(path or self.root), questions, GivenImages(paths), scenes)

    def _asked(
        self, split: str, path: Path, boxed: Mapping[str, BoxedImage], replaced: bool
    ) -> tuple[list[Question], dict[str, str]]:
        """With the file of each image that they name, if it is there."""

        @cache
        def by_number() -> dict[str, str]:
            """VQA names an image by COCO's id, with which its file's name ends."""
            numbered = ((re.search(r"(\d+)\.\w+$", name), name) for name in (*self.files(), *boxed))
            ids = {str(one.image_id): name for name, one in boxed.items() if one.image_id is not None}
            return {str(int(number[1])): name for number, name in numbered if number} | ids

        file = read_vqa(path) if (of_vqa := is_vqa(path)) else QuestionRows.read(path)
        rows = rows_by_split(file)
        numbers = rows.get(split, range(len(file.rows)))
        questions = read_questions(self.domain, file, numbers, lambda id: by_number().get(str(id), str(id)))
        finders = name_finder(boxed), cache(lambda: name_finder(self.files()))
        found = {
            name: finders[0](name) or finders[1]()(name) for name in dict.fromkeys(q.image for q in questions)
        }
        if boxed and not (replaced or split in rows or of_vqa):  # one table for all the splits
            questions = [question for question in questions if found[question.image] in boxed]
        return questions, {q.image: name for q in questions if (name := found[q.image])}


def _scenes(
    domain: Domain, value_of: Sequence[str | None], images: Mapping[str, BoxedImage]
) -> dict[str, SceneLabels]:
    scenes, size = {}, torch.tensor(domain.layout.image_size)
    number_of = torch.tensor([domain.classes.index(value) if value else UNLABELLED for value in value_of])
    for name, image in images.items():
        classes = number_of[list(image.classes)]
        boxes = torch.tensor(image.boxes).view(-1, 4)[classes != UNLABELLED]
        attributes = torch.full((len(boxes), len(domain.attributes)), UNLABELLED)
        attributes[:, 0] = classes[classes != UNLABELLED]
        centres = middles(boxes) * size
        scenes[name] = SceneLabels(
            attributes,
            centres,
            free_relations(domain, upwards(centres)),
            boxes=boxes,
            crowds=frozenset(number_of[list(image.crowds)].tolist()),
        )
    return scenes
