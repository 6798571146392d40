"""A user's own data: a table of questions, a table of objects, and images. Also the folder that holds it."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from cbns.domains.data.files import DOMAIN_FILE, require_empty, write_domain
from cbns.domains.data.images import GivenImages, ImageSource, name_finder
from cbns.domains.data.splits import Dataset, SceneLabels, Split
from cbns.domains.data.text import as_name
from cbns.domains.tables.images import find_files, write_images
from cbns.domains.tables.questions import QUESTION_COLUMNS, read_question
from cbns.domains.tables.scenes import object_columns, read_scenes
from cbns.domains.tables.table import Row, Table, read_table, write_table
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located

QUESTIONS, OBJECTS, IMAGES = "questions", "objects", "images"
TRAIN = "train"

_log = logging.getLogger("cbns")


class TableDataset(Dataset):
    def __init__(
        self,
        domain: Domain,
        questions: Table,
        read_objects: Callable[[], Table | None],
        given: Mapping[str, ImageSource],
        folder: Path | None,
    ) -> None:
        """An image's name is a key of `given`, or else a file in `folder`."""
        if not questions.rows:
            raise InputError(f"{questions.source}: there are no questions")
        self._given, self._folder = given, folder
        self._rows, self._images = self._with_images(questions)
        self._objects = cache(lambda: self._asked_about(read_objects()))
        self._scenes = cache(self._read_scenes)
        numbers = _by_split(self._rows)
        readers = {name: partial(self._read_split, members) for name, members in numbers.items()}
        super().__init__(domain, questions.source, readers)
        self._warn_of_shared_images(numbers)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write a folder that `cbns.load` and every command read. `force` allows one that is not empty."""
        root, objects = Path(path).expanduser(), self._objects()
        require_empty(root, force)
        root.mkdir(parents=True, exist_ok=True)
        stored = write_images(self._images, root / IMAGES)
        write_domain(self.domain, root / DOMAIN_FILE)
        if objects is not None:
            write_table(root / f"{OBJECTS}.csv", _renamed(objects.rows, stored), object_columns(self.domain))
        while objects is None and (stale := table_file(root, OBJECTS)):
            stale.unlink()
        # Last, because this file makes the folder a data set.
        write_table(root / f"{QUESTIONS}.csv", _renamed(self._rows, stored), QUESTION_COLUMNS)

    def _read_split(self, numbers: list[int]) -> Split:
        questions = [read_question(self.domain, self._rows[number], number) for number in numbers]
        return Split(self.domain, self.source, questions, GivenImages(self._images), self._scenes)

    def _read_scenes(self) -> Mapping[str, SceneLabels]:
        objects = self._objects()
        return {} if objects is None else read_scenes(self.domain, objects)

    def _with_images(self, table: Table) -> tuple[list[Row], dict[str, ImageSource]]:
        """The rows with one name for each image, however they spell it, and the images that are there."""
        names = [row.require("image") for row in table.rows]
        files = find_files((name for name in names if name not in self._given), self._folder)
        images = {name: self._given[name] for name in names if name in self._given} | dict(files.values())
        return _renamed(table.rows, {name: shared for name, (shared, _) in files.items()}), images

    def _asked_about(self, objects: Table | None) -> Table | None:
        """The objects, under the names that the questions have for their images."""
        if objects is None:
            return None
        rows, present = self._with_images(objects)
        asked = {row.cells["image"] for row in self._rows}
        find = name_finder(asked)
        labelled = dict.fromkeys(row.cells["image"] for row in rows)
        names = {name: name if name in present else find(name) or name for name in labelled}
        if unasked := [name for name in labelled if names[name] not in asked]:
            _log.warning(
                f"{objects.source}: the labels of {len(unasked):,} images are not used, as no question is "
                f"about them. The first: {unasked[0]}"
            )
        return Table(objects.source, _renamed(rows, names))

    def _warn_of_shared_images(self, numbers: Mapping[str, list[int]]) -> None:
        images = {
            name: dict.fromkeys(self._rows[n].cells["image"] for n in members)
            for name, members in numbers.items()
        }
        uses = Counter(image for shown in images.values() for image in shown)
        if shared := [image for image, count in uses.items() if count > 1]:
            splits = " and ".join(name for name, shown in images.items() if shared[0] in shown)
            _log.warning(
                f"{self.source}: {len(shared):,} of {len(uses):,} images are in more than one split, so "
                f"scores will be too good for new images. The first: {shared[0]}, in {splits}"
            )


def table_file(root: Path, stem: str) -> Path | None:
    names = (f"{stem}.csv", f"{stem}.tsv")
    return next((path for name in names for path in root.iterdir() if path.name.casefold() == name), None)


def read_folder(domain: Domain, root: Path, table_path: Path, replacement: Path | None) -> Dataset:
    """`own` is the folder's table of questions. A `replacement` that names no splits stands for each."""

    def read_objects() -> Table | None:
        if (path := table_file(root, OBJECTS)) is None:
            return None
        with located(path):
            columns = object_columns(domain)
        return read_table(path, columns)

    questions = read_table(replacement or table_path, QUESTION_COLUMNS)
    folder = root / IMAGES if (root / IMAGES).is_dir() else root
    data = TableDataset(domain, questions, read_objects, {}, folder)
    if replacement is None or names_splits(questions.rows):
        return data
    names = _by_split(read_table(table_path, QUESTION_COLUMNS).rows)
    return Dataset(domain, data.source, dict.fromkeys(names, lambda: data[TRAIN]))


def names_splits(rows: Sequence[Row]) -> bool:
    return any("split" in row.cells for row in rows)


def _by_split(rows: Sequence[Row]) -> dict[str, list[int]]:
    named = names_splits(rows)
    numbers = defaultdict(list)
    for number, row in enumerate(rows):
        name = row.require("split") if named else TRAIN
        numbers[as_name(name) or name].append(number)
    return dict(sorted(numbers.items()))


def _renamed(rows: Sequence[Row], names: Mapping[str, str]) -> list[Row]:
    return [row.with_cell("image", names.get(row.cells["image"], row.cells["image"])) for row in rows]
