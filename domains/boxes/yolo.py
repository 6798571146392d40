"""YOLO's layout: a text file for each image, with a line for each object."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import msgspec
import yaml

from cbns.domains.boxes.labels import (
    MISSING,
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
from cbns.domains.data.names import plain_name
from cbns.executors.errors import InputError, located

_NAMES = re.compile(r"(.*/)?(classes\.txt|labels\.txt|.*\.names|_darknet\.labels)", re.IGNORECASE)
_NAMES_KEY = re.compile(rb"""\bnames["']?\s*:""")
_LINE = re.compile(rb"^\W*\d+(\.0*)?([ \t]+-?[\d.,]+(e[-+]?\d+)?){4}", re.MULTILINE)
_PEEKED_FILES = 2_000


class _Settings(msgspec.Struct):
    names: list[str | int | float | bool] | dict[int, str | int | float | bool]
    path: str | None = None
    kpt_shape: list[int] | None = None


def find(folder: Folder) -> BoxLabels | None:
    texts = [name for name in folder.ending(".txt") if not _NAMES.fullmatch(name)]
    configs = [name for name in folder.own(".yaml", ".yml") if _NAMES_KEY.search(folder.peek(name, 100_000))]
    sources = configs or [name for name in folder.own("") if _NAMES.fullmatch(name)]
    pictured = {place(image) for image in folder.images} if texts else set()
    paired = [name for name in (texts if sources else folder.own(".txt")) if place(name) in pictured]
    # One level down, a file is another data set's, unless it is among the labels.
    homes = {(), *(place(name)[:-1] for name in paired if name.count("/") == 1)}
    if sources and not (sources := [name for name in sources if place(name)[:-1] in homes or split_in(name)]):
        return None
    in_labels = any("labels" in name.lower().split("/") for name in texts)
    first = next((name for name in paired[:_PEEKED_FILES] if _LINE.search(folder.peek(name, 300))), "")
    if not (first or (sources and in_labels)):
        return None
    if not sources:
        raise InputError(f"{folder.base}: no data.yaml or classes.txt names the classes of {first}")
    source = min(sources, key=lambda name: (name.count("/"), stem(name) != "data", name))
    settings, entries = _settings(folder, source) if configs else (_Settings([*folder.lines(source)]), {})
    names = dict(enumerate(settings.names)) if isinstance(settings.names, list) else settings.names
    classes = Classes((str(names[index]) for index in sorted(names)), folder.base / source)
    numbers: dict[float, int] = {index: classes.numbers[str(name)] for index, name in names.items()}
    labels = {place(name): name for name in texts}

    def read(split: str, given: str | list[str], skipped: Skipped) -> Iterator[Marked]:
        images = _listed(folder, given, split, skipped) if isinstance(given, str) else given
        folders = set() if isinstance(given, str) else {place(image)[:-1] for image in images}
        for key, name in labels.items():
            if key[:-1] in folders and key not in pictured and _LINE.search(folder.peek(name, 300)):
                skipped[MISSING].append(f"for {name}")
        files = [labels.get(key) or labels.get(_unsplit(key)) for key in map(place, images)]
        if images and not any(files):
            skipped["all labels, as no image has a label file"] += images
        for image, file in zip(images, files, strict=True):
            yield Marked(image, _objects(folder, file, numbers, bool(settings.kpt_shape)) if file else [])

    members = _members(
        folder, entries, posixpath.join(posixpath.dirname(source), settings.path or ""), labels
    )
    if not members:
        raise InputError(f"{folder.base / source}: the folder has no images for these labels")
    return folder.labels(classes, [(split, partial(read, split, given)) for split, given in members])


def _settings(folder: Folder, name: str) -> tuple[_Settings, dict[str, list[str]]]:
    """With the folders and lists of each split."""
    text = folder.text(name)
    with located(folder.base / name):
        try:
            stated = yaml.safe_load(text)
            settings = msgspec.convert(stated, _Settings, strict=False)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"malformed YAML ({' '.join(str(error).split())})") from None
        names = settings.names if isinstance(settings.names, list) else settings.names.values()
        if any(isinstance(one, bool) for one in names):
            raise InputError("YAML reads a class named yes, no, on or off as a truth value; put it in quotes")
    splits = {key: value for key, value in stated.items() if bare_split(str(key))}
    listed = {key: value if isinstance(value, list) else [value] for key, value in splits.items()}
    return settings, {key: [one for one in values if isinstance(one, str)] for key, values in listed.items()}


def _members(
    folder: Folder, entries: dict[str, list[str]], start: str, labels: dict[tuple[str, ...], str]
) -> list[tuple[str, str | list[str]]]:
    """Each split's images, or its list of them: as stated, or else by the names of lists or folders."""
    below: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for home in folder.image_folders:
        for depth in range(len(_key(home)) + 1):
            below[_key(home)[:depth]].append(home)
    lists = {_key(name): name for name in labels.values() if name.count("/") < 3}

    def images_in(homes: list[str]) -> list[str]:
        wanted = set(homes)
        return [image for image in folder.images if posixpath.dirname(image) in wanted]

    members: list[tuple[str, str | list[str]]] = []
    for split, entry in ((split, entry) for split, several in entries.items() for entry in several):
        whole, own = _key(f"{start}/{entry}"), _key(entry)
        # Another machine's folders are dropped from the front, but `test/images` is never just `images`.
        least = next((count for count, part in enumerate(own[::-1], 1) if bare_split(part)), min(len(own), 1))
        endings = [whole[at:] for at in range(len(whole) - least + 1)]
        if found := [ending for ending in endings if ending in lists or ending in below]:
            members.append((split, lists.get(found[0]) or images_in(below[found[0]])))
    if not members:
        named = [name for name in lists.values() if bare_split(stem(name)) and len(place(name)) == 1]
        members = [(stem(name), name) for name in named if _is_list(folder.peek(name, 300))]
    if any(isinstance(given, str) for _, given in members):
        return members
    stated = {bare_split(split) for split, _ in members}
    used = {posixpath.dirname(image) for _, images in members for image in images}
    labelled, by_split = {key[:-1] for key in labels}, defaultdict(list)
    for home, its in folder.image_folders.items():
        has_labels = place(f"./{home}/_")[:-1] in labelled
        if members:  # a split that the settings forget
            counts = has_labels and its not in (None, *stated) and home not in used
        else:  # a picture beside the folders of images is a preview
            counts = (has_labels or bool(its) or "images" in _key(home)) if home else len(below) == 1
        if counts:
            by_split[its or ""].append(home)
    return [*members, *((split, images_in(homes)) for split, homes in by_split.items())]


def _is_list(start: bytes) -> bool:
    """Rather than the labels of an image named `test`."""
    return bool(start.strip()) and not _LINE.search(start)


def _key(path: str) -> tuple[str, ...]:
    parts = plain_name(path).casefold().split("/")
    # A number stays, so that `train1` is not `train2`.
    return tuple((part.isalpha() and bare_split(part)) or part for part in parts if part.strip("."))


def _unsplit(key: tuple[str, ...]) -> tuple[str, ...]:
    return (*(part for part in key[:-1] if not bare_split(part)), key[-1])


def _listed(folder: Folder, name: str, split: str, skipped: Skipped) -> list[str]:
    lines = folder.lines(name)
    found = folder.match(lines, [], split_in(split))
    for line in (line for line in lines if line not in found):
        skipped[MISSING].append(f"{line} in {name}")
    return [found[line] for line in lines if line in found]


def _objects(folder: Folder, name: str, numbers: dict[float, int], posed: bool) -> list[tuple[int, Box]]:
    objects = []
    for at, line in enumerate(folder.text(name).splitlines(), 1):
        if fields := line.partition("#")[0].replace(",", ".").split():
            with located(f"{folder.base / name}, line {at}"):
                try:
                    index, x, y, width, height, *more = map(float, fields)
                except ValueError:
                    raise InputError(f"{line[:60]!r} is not a class's number and four more numbers") from None
                if index not in numbers:
                    raise InputError(f"no class has the number {index:g}; the last has {max(numbers)}")
                if min(x, y, width, height) > 2:
                    raise InputError("the box is in pixels, but must be in shares of the image, from 0 to 1")
            if len(more) < 2 or posed or _are_keypoints(more):
                box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            else:  # a polygon, after which one number is a confidence
                box = around([x, width, *more[:-1:2]], [y, height, *more[1::2]])
            objects.append((numbers[index], box))
    return objects


def _are_keypoints(values: list[float]) -> bool:
    """Each third value is a visibility. A polygon's corners may be 0 or 1 too, but they come in pairs."""
    flags = set(values[2::3])
    return len(values) % 3 == 0 and flags <= {0, 1, 2} and (2 in flags or len(values) % 2 == 1)
