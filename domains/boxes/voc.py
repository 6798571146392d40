"""Pascal VOC's layout: an XML file for each image."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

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
    place,
    split_in,
    stem,
)
from cbns.executors.errors import InputError, located

_ROOT = re.compile(rb"<(\w+:)?annotation[\s>]")
_LIST = re.compile(r"(.*/|)imagesets/(?:main/)?[^/]*", re.IGNORECASE)
_UNLABELLED = "images without an XML file"


class _Sheet(NamedTuple):
    image: str
    size: tuple[float, float]
    objects: list[tuple[str, Box | None]]


def find(folder: Folder) -> BoxLabels | None:
    by_folder = defaultdict(list)
    for name in folder.own(".xml"):
        by_folder[posixpath.dirname(name)].append(name)
    ours = [names for names in by_folder.values() if any(_ROOT.search(folder.peek(n, 2000)) for n in names)]
    sheets = {name: sheet for names in ours for name in names if (sheet := _sheet(folder, name))}
    if not sheets:
        return None
    written = {kind for sheet in sheets.values() for kind, _ in sheet.objects}
    classes = Classes(sorted(written, key=lambda name: (name.casefold(), name)), folder.base)
    members = _listed(folder, sheets)
    listed = {name for _, names in members for name in names}
    # Lists of the splits are complete, so what they leave out is left out.
    unlisted = [name for name in sheets if name not in listed] if members else []
    if not members:
        by_split = defaultdict(list)
        for name in sheets:
            by_split[split_in(posixpath.dirname(name)) or ""].append(name)
        members = list(by_split.items())
    images = _images(folder, sheets)
    unlabelled = [] if listed else sorted(set(folder.images) - set(images.values()))

    def read(names: list[str], skipped: Skipped) -> Iterator[Marked]:
        homes = {posixpath.dirname(images[name]) for name in names if name in images}
        for image in unlabelled:
            if posixpath.dirname(image) in homes:
                skipped[_UNLABELLED].append(image)
        if unlisted:
            skipped["XML files that no split lists"] = unlisted
        for name in names:
            if name not in images:
                skipped[MISSING if name in sheets else _UNLABELLED].append(f"for {name}")
                continue
            _, size, objects = sheets[name]
            for _ in (kind for kind, box in objects if not box):
                skipped[NO_BOX].append(f"in {name}")
            yield Marked(images[name], [(classes.numbers[kind], box) for kind, box in objects if box], size)

    return folder.labels(classes, [(split, partial(read, names)) for split, names in members])


def _listed(folder: Folder, sheets: dict[str, _Sheet]) -> list[tuple[str, list[str]]]:
    """Each list's name and XML files. An entry that has none stays as it is written."""
    by_place, members = {place(name): name for name in sheets}, []
    for name in folder.own(".txt"):
        if not (found := _LIST.fullmatch(name)) or not (lines := folder.lines(name)):
            continue
        if "_" in stem(name) and all(re.search(r"\s-?[01]$", line) for line in lines):
            continue  # which images show one class
        # An entry may have an extension or folders, and may have dots without either.
        spellings = [(f"{line}.xml", line, re.split(r"[/\\]", line)[-1]) for line in lines]
        files = [[by_place.get(place(found[1] + one)) for one in each] for each in spellings]
        names = [next(filter(None, each), line) for each, line in zip(files, lines, strict=True)]
        members.append((stem(name), names))
    return members


def _images(folder: Folder, sheets: dict[str, _Sheet]) -> dict[str, str]:
    """By the XML file's own name first, because people rename files and leave `filename` as it was."""
    by_place = {place(image): image for image in folder.images}
    images = {name: by_place[place(name)] for name in sheets if place(name) in by_place}
    taken = set(images.values())
    for spell in (stem, lambda name: sheets[name].image):
        left: dict[str | None, dict[str, str]] = defaultdict(dict)
        for name in sorted(sheets.keys() - images.keys()):
            left[split_in(posixpath.dirname(name))].setdefault(spell(name), name)
        for split, names in left.items():
            found = folder.match(names, ["JPEGImages", "images"], split)
            images |= {names[written]: image for written, image in found.items() if image not in taken}
            taken.update(found.values())
    return images


def _sheet(folder: Folder, name: str) -> _Sheet | None:
    text = folder.text(name)
    with located(folder.base / name):
        try:
            root = ElementTree.fromstring(text.strip())
        except ParseError as error:
            raise InputError(f"malformed XML ({error})") from None
        except DefusedXmlException:
            raise InputError("it declares XML entities, which are not read") from None
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            return None
        width, height = (_number(root.findtext(f"size/{side}") or "0", side) for side in ("width", "height"))
        objects = [_object(element) for element in root.findall("object")]
        return _Sheet(root.findtext("filename", ""), (width, height), objects)


def _object(element: Element) -> tuple[str, Box | None]:
    """Only its own children are searched, since a `part` has a name and a box too."""
    if not (kind := element.findtext("name", "").strip()):
        raise InputError("an object has no name")
    for outline in (*element.findall("bndbox"), *element.findall("polygon")):
        xs, ys = ([_number(one.text, one.tag) for one in outline.iter() if one.tag[0] == a] for a in "xy")
        if xs and ys:
            return kind, around(xs, ys)
    return kind, None


def _number(text: str | None, tag: str) -> float:
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        raise InputError(f"{tag} is {text or ''!r}, which is not a number") from None
