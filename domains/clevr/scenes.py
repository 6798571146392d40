"""CLEVR's scene files."""

from pathlib import Path
from typing import Any

import msgspec
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cbns.domains.data.files import as_json, parse_records, read_bytes
from cbns.domains.data.splits import SceneLabels, value_index
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located
from cbns.executors.scenes import free_relations

_PIXELS_PER_UNIT = 40  # brings pixel coordinates to about the scale of CLEVR's ground coordinates


class SceneRecord(msgspec.Struct):
    objects: list[dict[str, Any]]
    image_filename: str | None = None
    image_index: int | None = None
    relationships: dict[str, list[list[int]]] | None = None
    directions: dict[str, tuple[float, float, float]] | None = None


def read_scene_records(path: Path) -> list[SceneRecord]:
    content = read_bytes(path)
    with located(path):
        return parse_records(as_json(content), SceneRecord, "scenes")


def scene_labels(domain: Domain, record: SceneRecord) -> SceneLabels:
    if len(record.objects) > domain.layout.slots:
        raise InputError(f"{len(record.objects)} objects; the limit is {domain.layout.slots}")
    values = [
        [value_index(name, values, thing.get(name)) for name, values in domain.attributes.items()]
        for thing in record.objects
    ]
    centres, ground = _coordinates(record, "pixel_coords", 2), _coordinates(record, "3d_coords", 3)
    positions = None
    if ground is not None and record.directions and {"right", "behind"} <= record.directions.keys():
        positions = ground @ torch.tensor([record.directions["right"], record.directions["behind"]]).T
    elif centres is not None:
        middle = torch.tensor(domain.layout.image_size) / 2
        positions = (centres - middle) * torch.tensor([1, -1]) / _PIXELS_PER_UNIT
    relations = _relations(domain, record)
    if (
        relations is None
        and positions is None
        and (aligned := _coordinates(record, "position", 2)) is not None
    ):
        positions = aligned * torch.tensor([1, -1])  # NS-VQA's axes point right, and toward the camera
    if relations is None and positions is not None:
        relations = free_relations(domain, positions)
    attributes = torch.tensor(values, dtype=torch.long).view(-1, len(domain.attributes))
    return SceneLabels(attributes, centres, relations)


def _coordinates(record: SceneRecord, key: str, axes: int) -> Float[Tensor, "objects axes"] | None:
    if any(thing.get(key) is None for thing in record.objects):
        return None
    try:
        rows = msgspec.convert(
            [_point(thing[key]) for thing in record.objects], list[list[float]], strict=False
        )
        return torch.tensor([row[:axes] for row in rows]).view(len(rows), axes)
    except (ValueError, RuntimeError, msgspec.ValidationError):
        raise InputError(f"{key} must be a list of at least {axes} numbers") from None


def _point(given: Any) -> Any:
    """Super-CLEVR has the point first, in a list of lists."""
    return given[0] if isinstance(given, list) and given and isinstance(given[0], list) else given


def _relations(domain: Domain, record: SceneRecord) -> Bool[Tensor, "relations objects objects"] | None:
    if not record.relationships or not domain.relations.keys() <= record.relationships.keys():
        return None
    objects = range(len(record.objects))
    table = []
    for name in domain.relations:
        related = record.relationships[name]
        if len(related) != len(objects) or any(j not in objects for others in related for j in others):
            raise InputError(f"the relationship {name!r} does not fit the scene's {len(objects)} objects")
        table.append([[j in others for j in objects] for others in related])
    return torch.tensor(table, dtype=torch.bool).view(len(table), len(objects), len(objects))
