"""A table's rows as scene labels: one row for each object, with its centre and its attributes."""

import logging
import math
from collections import defaultdict

import torch

from cbns.domains.data.splits import SceneLabels, value_index
from cbns.domains.tables.columns import Columns
from cbns.domains.tables.table import Row, Table, decimal_marks, read_number
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError, located
from cbns.executors.scenes import free_relations

_PLACE = ("image", "x", "y")

_Thing = tuple[tuple[float, float], tuple[int, ...]]  # its centre, and each attribute's value

_log = logging.getLogger("cbns")


def object_columns(domain: Domain) -> Columns:
    if isinstance(domain.layout, Grid):
        raise InputError("on a grid, perception learns from answers alone; leave out the objects")
    for name in domain.attributes:
        if name in _PLACE:
            raise InputError(f"the attribute {name!r} needs another name, as that column places an object")
    return Columns((*_PLACE, *domain.attributes))


def read_scenes(domain: Domain, table: Table) -> dict[str, SceneLabels]:
    """A row with nothing but an image says that the image is empty. A repeated row counts once."""
    things: dict[str, dict[_Thing, None]] = defaultdict(dict)
    marks = decimal_marks(row.cells.get(axis, "") for row in table.rows for axis in "xy")
    for row in table.rows:
        of_image = things[row.require("image")]
        if len(row.cells) > 1:
            of_image[_thing(domain, row, marks)] = None
        if len(of_image) > domain.layout.slots:
            raise InputError(
                f"{row.place}: {row.cells['image']} has more objects than the domain's "
                f"{domain.layout.slots} slots"
            )
    reaches = [max(centre) for of_image in things.values() for centre, _ in of_image]
    if reaches and max(reaches) <= 1:
        raise InputError(f"{table.source}: no x or y is above 1; give pixels, not shares of the image")
    scenes = {image: _scene(domain, list(of_image)) for image, of_image in things.items()}
    if partial := [image for image, scene in scenes.items() if not scene.has_attributes]:
        _log.warning(
            f"{table.source}: the labels of {len(partial):,} images are not used, as an object has a blank "
            f"attribute. The first: {partial[0]}"
        )
    return scenes


def _thing(domain: Domain, row: Row, marks: set[str]) -> _Thing:
    centre = _pixels(row, "x", marks), _pixels(row, "y", marks)
    with located(row.place):
        return centre, tuple(
            value_index(name, values, row.cells.get(name)) for name, values in domain.attributes.items()
        )


def _pixels(row: Row, axis: str, marks: set[str]) -> float:
    text = row.require(axis)
    with located(row.place):
        number = read_number(text, marks)
    if not 0 <= number < math.inf:
        raise InputError(
            f"{row.place}: {axis} must be pixels from the top left, written like 12 or 12.5, not {text!r}"
        )
    return number


def _scene(domain: Domain, things: list[_Thing]) -> SceneLabels:
    centres = torch.tensor([centre for centre, _ in things]).view(-1, 2)
    attributes = torch.tensor([values for _, values in things], dtype=torch.long)
    relations = free_relations(domain, centres * torch.tensor([1, -1]))
    return SceneLabels(attributes.view(-1, len(domain.attributes)), centres, relations, in_own_pixels=True)
