"""COCO's layout: a JSON file for each split."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec

from cbns.domains.boxes.labels import (
    MISSING,
    NO_BOX,
    Box,
    BoxLabels,
    Classes,
    Folder,
    Marked,
    Skipped,
    around,
    bare_split,
    place,
    split_in,
    stem,
)
from cbns.domains.data.files import parse_json, read_json
from cbns.executors.errors import InputError

_PEEKED = 200_000  # bytes at each end of a file
_LIST = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_CLASS_KEY = re.compile(rb'"category_id"\s*:|"categories"\s*:\s*\[\s*\{')
_CATEGORIES = re.compile(rb'"categories"\s*:\s*(\[\s*\{.*?\}\s*\])', re.DOTALL)
_FILLERS = re.compile(r"(?i)(?<![a-z])(instances|annotations?|labels|coco|result|default)(?![a-z])")


class _Category(msgspec.Struct):
    id: int | str
    name: str | int
    supercategory: str | int | None = None


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: list[float] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # most of a file, and seldom needed
    iscrowd: bool | None = None


class _Categories(msgspec.Struct):
    categories: list[_Category]


class _File(_Categories):
    images: list[_Image]
    annotations: list[_Annotation]


def find(folder: Folder) -> BoxLabels | None:
    ends = {
        name: (head, folder.peek(name, _PEEKED, at_end=True))
        for name in folder.own(".json")
        if _LIST.search(head := folder.peek(name, _PEEKED))
    }
    files = [name for name, both in ends.items() if any(map(_CLASS_KEY.search, both))]
    if not files:
        return None
    # The official release has keypoints and stuff for the same images.
    files = [name for name in files if stem(name).startswith("instances")] or files
    # One that is named like these is a split even if it is cut short, so that it is refused and not missed.
    patterns = set(map(_pattern, files))
    files = [name for name in folder.own(".json") if _pattern(name) in patterns]
    listed = {name: _categories(folder, name, ends.get(name, ())) for name in files}
    categories = [one for name in files for one in listed[name] if not _is_heading(folder, one, listed)]
    categories.sort(key=lambda one: str(one.id).zfill(20))
    classes = Classes((str(one.name) for one in categories), folder.base / files[0])
    members = defaultdict(set)
    for one in categories:
        members[str(one.supercategory or "none")].add(classes.numbers[str(one.name)])
    groups = {
        group: tuple(classes.names[number] for number in sorted(numbers))
        for group, numbers in members.items()
        if group != "none" and 1 < len(numbers) < len(classes.names)
    }
    parts = [(_split(name), partial(_read, folder, name, files, classes)) for name in files]
    return folder.labels(classes, parts, groups)


def _pattern(name: str) -> str:
    return re.sub("[A-Za-z]+", lambda word: "*" if bare_split(word[0]) else word[0], name)


def _split(name: str) -> str:
    own, above = _FILLERS.sub("", stem(name)).strip("_-. "), "_".join(place(name)[:-1])
    return above if not own or (split_in(above) and not split_in(own)) else own


def _categories(folder: Folder, name: str, ends: tuple[bytes, ...]) -> list[_Category]:
    """Most files have them at one end, which saves reading hundreds of megabytes."""
    for found in filter(None, map(_CATEGORIES.search, ends)):
        with suppress(InputError):
            if found[1].isascii():
                return parse_json(found[1], list[_Category])
    return read_json(folder.base / name, _Categories).categories


def _is_heading(folder: Folder, category: _Category, listed: dict[str, list[_Category]]) -> bool:
    """Roboflow lists the parent of all classes as a class."""
    if category.supercategory != "none":
        return False
    files = [name for name, categories in listed.items() if category in categories]
    return any(one.supercategory == category.name for one in listed[files[0]]) and not any(
        str(annotation.category_id) == str(category.id)
        for name in files
        for annotation in read_json(folder.base / name, _File).annotations
    )


def _read(
    folder: Folder, name: str, files: list[str], classes: Classes, skipped: Skipped
) -> Iterator[Marked]:
    path, beside, split = folder.base / name, posixpath.dirname(name), _split(name)
    file = read_json(path, _File)
    numbers = {str(one.id): classes.numbers.get(str(one.name)) for one in file.categories}
    objects: dict[str, list[tuple[int, Box]]] = {str(image.id): [] for image in file.images}
    if len(objects) < len({(image.id, image.file_name) for image in file.images}):
        raise InputError(f"{path}: several images have the same id, so their boxes cannot be told apart")
    crowds = defaultdict(set)
    for at, annotation in enumerate(file.annotations):
        key, number = str(annotation.image_id), numbers.get(str(annotation.category_id))
        if number is None:
            raise InputError(f"{path}: no category has the id {annotation.category_id} of annotations[{at}]")
        if key not in objects:
            skipped["boxes of an image that is not listed"].append(f"image_id {key} in {name}")
        elif annotation.iscrowd:
            crowds[key].add(number)
        elif box := _box(annotation):
            objects[key].append((number, box))
        else:
            skipped[NO_BOX].append(f"annotations[{at}] in {name}")
    inner = (f"images/{split}", split, "images", "data", "")
    near = [posixpath.join(top, one).rstrip("/") for top in (beside, "") for one in inner]
    found = folder.match((image.file_name for image in file.images), near, split_in(split))
    # Splits may share a folder, but `train/1.jpg` does not stand in for a missing `val/1.jpg`.
    lenders = set(map(folder.split_of, found.values())) - {None, split_in(split)}
    for other in (other for other in files if split_in(_split(other)) in lenders):
        for image in read_json(folder.base / other, _File).images:
            found.pop(image.file_name, None)
    for image in file.images:
        if image.file_name in found:
            key, size = str(image.id), (image.width or 0, image.height or 0)
            yield Marked(found[image.file_name], objects[key], size, frozenset(crowds[key]), image.id)
        else:
            skipped[MISSING].append(f"{image.file_name} in {name}")


def _box(annotation: _Annotation) -> Box | None:
    if annotation.bbox and len(annotation.bbox) >= 4 and any(annotation.bbox):
        left, top, width, height = annotation.bbox[:4]
        return left, top, left + width, top + height
    with suppress(ValueError):  # a mask, or nothing
        polygons = parse_json(bytes(annotation.segmentation), list[list[float] | float])
        flat = [value for one in polygons for value in (one if isinstance(one, list) else [one])]
        return around(flat[::2], flat[1::2])
    return None
