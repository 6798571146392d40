"""A data set from pandas DataFrames."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from itertools import count
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from cbns.domains.data.files import as_domain
from cbns.domains.data.images import ImageSource, Size, read_image
from cbns.domains.data.splits import TRAIN
from cbns.domains.tables.columns import Columns
from cbns.domains.tables.reader import TableDataset, names_splits
from cbns.domains.tables.rows import QUESTION_COLUMNS, QuestionRows
from cbns.domains.tables.scenes import object_columns
from cbns.domains.tables.sheets import cell_text
from cbns.domains.tables.table import Table
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located

_HELD_OUT = "val"

_log = logging.getLogger("cbns")


def from_frame(
    frame: pd.DataFrame,
    domain: Domain | str | os.PathLike[str],
    *,
    images: str | os.PathLike[str] | None = None,
    objects: pd.DataFrame | None = None,
    held_out: int | float | None = None,
    seed: int = 0,
) -> TableDataset:
    """Make a data set from pandas DataFrames. Every row is checked at once.

    Args:
        frame: A row for each question, with the columns `image` and `question`, and any of `answer`,
            `program` and `split`. An image is a path, or is in memory, as for `ask`.
        domain: A `Domain`, or the path of a domain file.
        images: The folder that the images' paths start from.
        objects: A row for each object: `image`, its centre `x` and `y` in that image's pixels, and a column
            for each attribute. A grid takes none.
        held_out: How many images make the split `val`: a number, or a share below 1. It is for a frame with
            no `split` column, whose questions are otherwise all in `train`.
        seed: Chooses the images that are held out.

    Returns:
        The splits by name. Its `save` writes them as a folder.

    Example:
        ```python
        row = {"image": "scene.png", "question": "Is there a cube?", "answer": "yes"}
        data = cbns.from_frame(pd.DataFrame([row]), cbns.CLEVR, images="docs")
        ```
    """
    domain, folder = as_domain(domain), _folder(images)
    in_memory = _ImagesInMemory(folder or Path())
    questions = QuestionRows.of_table(_table(frame, "the frame", QUESTION_COLUMNS, in_memory))
    labels = None if objects is None else _table(objects, "objects", object_columns(domain), in_memory)
    if held_out is not None:
        if names_splits(questions):
            raise InputError("the frame has a split column, so held_out cannot be used")
        whole = TableDataset(domain, questions, lambda: None, in_memory.by_name, folder, strict=True)[TRAIN]
        held = {question.image for question in whole.by_image(held_out, seed=seed)[1]}
        for row, question in zip(questions.rows, whole, strict=True):
            row.split = _HELD_OUT if question.image in held else TRAIN
    data = TableDataset(domain, questions, lambda: labels, in_memory.by_name, folder, strict=True)
    _check(data)
    return data


def _folder(images: str | os.PathLike[str] | None) -> Path | None:
    if images is None:
        return None
    if not isinstance(images, str | os.PathLike):
        raise InputError("images must be a folder; images in memory go in the frame's image column")
    if not (folder := Path(images).expanduser()).is_dir():
        raise InputError(f"{folder}: no such folder")
    return folder


def _check(data: TableDataset) -> None:
    """A frame is checked whole and at once, while the user still has it at hand."""
    for split in data.values():
        split.check_programs()
        split.read_scenes()
    present = {q.image: q.image in split.images for split in data.values() for q in split}
    if missing := [name for name, found in present.items() if not found]:
        _log.warning(f"{len(missing):,} of {len(present):,} images are missing. The first: {missing[0]}")


class _ImagesInMemory:
    """Numbers images as they come. Those with the same pixels are one image."""

    def __init__(self, folder: Path) -> None:
        # A frame may also name files, such as those that an earlier save numbered in the same way.
        numbered = (f"image_{number:06d}.png" for number in count())
        free = (name for name in numbered if not (folder / name).exists())
        self._by_pixels: dict[tuple[Size, bytes], str] = defaultdict(lambda: next(free))
        self.by_name: dict[str, ImageSource] = {}
        # Holding on to each image keeps its id from being used again.
        self._by_id: dict[int, tuple[ImageSource, str]] = {}

    def name(self, image: ImageSource) -> str:
        if id(image) not in self._by_id:
            pixels, size = read_image(image)
            digest = hashlib.sha256(pixels.numpy().tobytes()).digest()
            name = self._by_pixels[size, digest]
            self.by_name.setdefault(name, image)
            self._by_id[id(image)] = image, name
        return self._by_id[id(image)][1]


def _table(frame: pd.DataFrame, source: str, columns: Columns, in_memory: _ImagesInMemory) -> Table:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"{source} must be a pandas DataFrame, not {type(frame).__name__}")
    positions = columns.find(frame.columns, source)

    def cells(label: object, values: tuple) -> Mapping[str, str]:
        with located(f"{source}: row {label}"):
            return {
                column: _image_name(values[at], in_memory) if column == "image" else _text(values[at])
                for column, at in positions.items()
            }

    # After a concat the index repeats, and would not say which row is meant.
    labels = frame.index if frame.index.is_unique else range(len(frame))
    rows = zip(labels, frame.itertuples(index=False, name=None), strict=True)
    return Table.of(source, ((label, cells(label, values)) for label, values in rows))


def _image_name(image: object, in_memory: _ImagesInMemory) -> str:
    if isinstance(image, Image.Image | np.ndarray | Tensor):
        return in_memory.name(image)
    if isinstance(image, os.PathLike):
        return os.fspath(image)
    if not isinstance(image, str | Real) and _text(image):
        raise InputError(
            f"an image is a path, a Pillow image, an array or a tensor, not {type(image).__name__}"
        )
    return _text(image)


def _text(value: object) -> str:
    return "" if pd.isna(value) is True else cell_text(value)
