"""A folder of photographs as a data set, with its own questions or with some written from its boxes."""

import logging
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from inflection import pluralize, singularize

from cbns.domains.boxes.labels import BoxedImage, BoxLabels
from cbns.domains.boxes.photos import PHOTOS, class_named, domain_of
from cbns.domains.boxes.vqa import is_vqa, read_vqa
from cbns.domains.data.answers import some_of
from cbns.domains.data.images import GivenImages, file_names
from cbns.domains.data.names import is_image, name_finder
from cbns.domains.data.naming import mentions, names_of
from cbns.domains.data.splits import TRAIN, UNLABELLED, Dataset, Question, SceneLabels, Split
from cbns.domains.data.text import split_words
from cbns.domains.tables.questions import read_questions, rows_by_split
from cbns.domains.tables.rows import QuestionRows
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.scenes import free_relations

_MOST_CLASSES = 16  # that are asked about in one image, unless it shows more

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
        self._mentions, self._sayings = mentions(domain), dict[tuple[str, bool], str]()
        self.files = cache(lambda: sorted(filter(is_image, file_names(root))))
        self.value_of = [
            class_named(domain, self._mentions, name) for name in (labels.classes if labels else ())
        ]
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
            written = [one for image in unasked for one in self._written(image)]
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

        file = read_vqa(path) if is_vqa(path) else QuestionRows.read(path)
        rows = rows_by_split(file)
        numbers = rows.get(split, range(len(file.rows)))
        questions = read_questions(self.domain, file, numbers, lambda id: by_number().get(str(id), str(id)))
        finders = name_finder(boxed), cache(lambda: name_finder(self.files()))
        found = {
            name: finders[0](name) or finders[1]()(name) for name in dict.fromkeys(q.image for q in questions)
        }
        if boxed and not (replaced or split in rows or is_vqa(path)):  # one table for all the splits
            questions = [question for question in questions if found[question.image] in boxed]
        return questions, {q.image: name for q in questions if (name := found[q.image])}

    def _written(self, image: BoxedImage) -> Iterator[Question]:
        """The same ones each time. The count of a crowd is unknown, so that is not asked."""
        rng, crowds = random.Random(Path(image.name).stem), {self.value_of[one] for one in image.crowds}
        objects = [(self.value_of[one], box) for one, box in zip(image.classes, image.boxes, strict=True)]
        counts = Counter(value for value, _ in objects if value)
        known = [value for value in self.domain.classes if value in self.value_of]
        absent = [value for value in known if value not in counts and value not in crowds]
        left_out = set(rng.sample(absent, min(max(len(known) - _MOST_CLASSES, 0), len(absent) * 4 // 5)))
        asked = [value for value in known if value not in left_out]
        countable = [value for value in asked if value not in crowds]
        pairs: list[tuple[str, int | bool]] = [
            (f"How many {self._said(v, True)} are there?", counts[v]) for v in countable
        ]
        pairs += [(f"Is there {self._said(v, False)}?", v in counts or v in crowds) for v in asked]
        if not crowds and set(known) == set(self.domain.classes):
            pairs.append(("How many objects are there?", counts.total()))
        if len(countable) > 1:
            one, other = rng.sample(countable, 2)
            more = f"Are there more {self._said(one, True)} than {self._said(other, True)}?"
            pairs.append((more, counts[one] > counts[other]))
        alone = [(value, box) for value, box in objects if value in countable and counts[value] == 1]
        if alone and (others := sorted(set(counts) & set(countable) - {(anchor := rng.choice(alone))[0]})):
            value, side = rng.choice(others), rng.choice(["left", "right"])
            offsets = [box[0] + box[2] - anchor[1][0] - anchor[1][2] for one, box in objects if one == value]
            the = self._said(str(anchor[0]), False).partition(" ")[2]
            count = sum(offset < 0 if side == "left" else offset > 0 for offset in offsets)
            pairs.append((f"How many {self._said(value, True)} are {side} of the {the}?", count))
        for text, answer in pairs:
            yield Question(
                0, text, image.name, ("no", "yes")[answer] if isinstance(answer, bool) else str(answer)
            )

    def _said(self, value: str, plural: bool) -> str:
        if (value, plural) not in self._sayings:
            name = names_of(self.domain, value)[0]
            said = (pluralize if plural else singularize)(name)
            if self._mentions.get(split_words(said)) != self._mentions.get(split_words(name)):
                said = name
            self._sayings[value, plural] = said if plural else f"{'an' if said[0] in 'aeiou' else 'a'} {said}"
        return self._sayings[value, plural]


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
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 * size
        scenes[name] = SceneLabels(
            attributes,
            centres,
            free_relations(domain, centres * torch.tensor([1, -1])),
            boxes=boxes,
            crowds=frozenset(number_of[list(image.crowds)].tolist()),
        )
    return scenes
