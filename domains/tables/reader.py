"""A user's own data: a table of questions, a table of objects, and images. Also the folder that holds it."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from cbns.domains.data.files import DOMAIN_FILE, write_domain
from cbns.domains.data.images import GivenImages, ImageSource
from cbns.domains.data.names import match_names, name_finder
from cbns.domains.data.splits import TRAIN, Dataset, SceneLabels, Split
from cbns.domains.data.writing import claimed
from cbns.domains.tables.images import find_files, write_images
from cbns.domains.tables.questions import read_questions, rows_by_split
from cbns.domains.tables.rows import QUESTION_COLUMNS, QuestionRows
from cbns.domains.tables.scenes import object_columns, read_scenes
from cbns.domains.tables.table import TABLE_FORMATS, Row, Table, read_table, write_table
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located

QUESTIONS, OBJECTS, IMAGES = "questions", "objects", "images"

_log = logging.getLogger("cbns")


class TableDataset(Dataset):
    """A `Dataset` that came from tables, and so can be saved as tables."""

    def __init__(
        self,
        domain: Domain,
        questions: QuestionRows,
        read_objects: Callable[[], Table | None],
        given: Mapping[str, ImageSource],
        folder: Path | None,
        strict: bool = False,
    ) -> None:
        """An image's name is a key of `given`, or else a file in `folder`.

        `strict` refuses an unusable answer and the name of a split that is not there.
        """
        self._questions, self._given, self._folder, self._strict = questions, given, folder, strict
        self._asked = _image_names(questions)
        shared, self._images = self._find_images(self._asked)
        self._asked = [shared.get(name, name) for name in self._asked]
        for row, name in zip(questions.rows, self._asked, strict=True):
            row.image_filename = name
        self._objects = cache(lambda: self._asked_about(read_objects()))
        self._scenes = cache(self._read_scenes)
        numbers = _by_split(questions)
        readers = {name: partial(self._read_split, members) for name, members in numbers.items()}
        super().__init__(domain, questions.places.source, readers, not (strict or names_splits(questions)))
        self._warn_of_shared_images(numbers)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the tables, the images and the domain as a folder that `cbns.load` and every command read.

        Args:
            path: The folder, which is made if need be.
            force: Write there even if it is not empty.

        Example:
            ```python
            row = {"image": "docs/scene.png", "question": "Is there a cube?", "answer": "yes"}
            cbns.from_frame(pd.DataFrame([row]), cbns.CLEVR).save("my-data")
            ```
        """
        with claimed(root := Path(path).expanduser(), force):
            self._write(root)

    def _write(self, root: Path) -> None:
        objects = self._objects()
        stored = write_images(self._images, root / IMAGES)
        write_domain(self.domain, root / DOMAIN_FILE)
        if objects is not None:
            write_table(root / f"{OBJECTS}.csv", _renamed(objects.rows, stored), object_columns(self.domain))
        while objects is None and (stale := table_file(root, OBJECTS)):
            stale.unlink()
        # Last, because this file makes the folder a data set.
        rows = _renamed(self._questions.as_table().rows, stored)
        write_table(root / f"{QUESTIONS}.csv", rows, QUESTION_COLUMNS)

    def _read_split(self, numbers: list[int]) -> Split:
        questions = read_questions(self.domain, self._questions, numbers, strict=self._strict)
        return Split(self.domain, self.source, questions, GivenImages(self._images), self._scenes)

    def _read_scenes(self) -> Mapping[str, SceneLabels]:
        if (objects := self._objects()) is None:
            return {}
        if not objects.rows:
            _log.warning(f"{objects.source}: there are no objects below the header")
        asked = set(self._asked)  # a row of totals is no object
        rows = [row for row in objects.rows if row.cells["image"] in asked]
        return read_scenes(self.domain, objects._replace(rows=rows))

    def _find_images(self, names: Sequence[str]) -> tuple[dict[str, str], dict[str, ImageSource]]:
        """One name for each image, however it is spelled, and the images that are there."""
        files = find_files((name for name in names if name not in self._given), self._folder)
        images = {name: self._given[name] for name in names if name in self._given} | dict(files.values())
        return {name: shared for name, (shared, _) in files.items()}, images

    def _asked_about(self, objects: Table | None) -> Table | None:
        """The objects, under the names that the questions have for their images."""
        if objects is None:
            return None
        shared, present = self._find_images([row.require("image") for row in objects.rows])
        rows, asked = _renamed(objects.rows, shared), set(self._asked)
        labelled, find = dict.fromkeys(row.cells["image"] for row in rows), name_finder(asked)
        names = match_names(labelled, lambda name: name if name in present else find(name), objects.source)
        if unasked := [name for name in labelled if names.get(name) not in asked]:
            _log.warning(
                f"{objects.source}: the labels of {len(unasked):,} images are not used, as no question is "
                f"about them. The first: {unasked[0]}"
            )
        return Table(objects.source, _renamed(rows, names))

    def _warn_of_shared_images(self, numbers: Mapping[str, list[int]]) -> None:
        images = {name: dict.fromkeys(self._asked[n] for n in members) for name, members in numbers.items()}
        uses = Counter(image for shown in images.values() for image in shown)
        if shared := [image for image, count in uses.items() if count > 1]:
            splits = " and ".join(name for name, shown in images.items() if shared[0] in shown)
            _log.warning(
                f"{self.source}: {len(shared):,} of {len(uses):,} images are in more than one split, so "
                f"scores will be too good for new images. The first: {shared[0]}, in {splits}"
            )


def table_file(root: Path, stem: str, formats: Sequence[str] = TABLE_FORMATS) -> Path | None:
    """The one in the earliest of the `formats`."""
    paths = {path.name.casefold(): path for path in root.iterdir()}
    return next((paths[stem + suffix] for suffix in formats if stem + suffix in paths), None)


def read_folder(domain: Domain, root: Path, table_path: Path, replacement: Path | None) -> Dataset:
    """A `replacement` for the folder's questions that names no splits stands for each of the folder's."""

    def read_objects() -> Table | None:
        if (path := table_file(root, OBJECTS)) is None:
            return None
        with located(path):
            columns = object_columns(domain)
        return read_table(path, columns)

    questions = QuestionRows.read(replacement or table_path)
    folder = root / IMAGES if (root / IMAGES).is_dir() else root
    data = TableDataset(domain, questions, read_objects, {}, folder)
    if replacement is None or names_splits(questions):
        return data
    replaced = QuestionRows.read(table_path)
    readers = dict.fromkeys(_by_split(replaced), lambda: data[TRAIN])
    return Dataset(domain, data.source, readers, not names_splits(replaced))


def names_splits(questions: QuestionRows) -> bool:
    return any(row.split for row in questions.rows)


def _by_split(questions: QuestionRows) -> dict[str, list[int]]:
    numbers = rows_by_split(questions)
    if "" in numbers and len(numbers) > 1:
        raise InputError(f"{questions.places.of(numbers[''][0])}: the split is blank")
    return {name or TRAIN: members for name, members in numbers.items()}


def _image_names(questions: QuestionRows) -> list[str]:
    names: list[str] = []
    try:
        for row in questions.rows:
            names.append(str(row.named_image))
    except InputError as error:
        raise InputError(f"{questions.places.of(len(names))}: {error}") from None
    return names


def _renamed(rows: Sequence[Row], names: Mapping[str, str]) -> list[Row]:
    return [row.with_cell("image", names.get(row.cells["image"], row.cells["image"])) for row in rows]
