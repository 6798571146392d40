"""Images with boxes, and what the readers of all layouts share."""

import logging
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from cbns.domains.data.files import as_json, read_bytes
from cbns.domains.data.names import name_finder, plain_name
from cbns.domains.data.splits import TRAIN
from cbns.domains.data.text import as_name
from cbns.executors.errors import InputError, PastLimit, located

MAX_CLASSES = 1_000
MAX_DEPTH = 8  # of folders
IMAGE_FORMATS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".ppm")
MISSING, NO_BOX = "images that are missing", "objects without a box"

Box = tuple[float, float, float, float]

_SPLITS = {"training": TRAIN, "valid": "val", "validation": "val", "testing": "test"}
_SPLITS |= {name: name for name in (TRAIN, "val", "test", "trainval")}
# Folders that say what their files are, and not which.
_KINDS = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|annots?|anns?|xmls?|data", re.IGNORECASE)
_VOC_FOLDERS = re.compile(r"imagesets|voc(devkit|\d+)", re.IGNORECASE)
_READ_FORMATS = (".json", ".xml", ".yaml", ".yml", ".txt", ".names", *IMAGE_FORMATS)
# Where a stored point is in the upright image, for the EXIF orientations that swap the sides.
_TURNS: dict[object, Callable[[float, float], tuple[float, float]]] = {
    5: lambda x, y: (y, x),
    6: lambda x, y: (1 - y, x),
    7: lambda x, y: (1 - y, 1 - x),
    8: lambda x, y: (y, 1 - x),
}

_log = logging.getLogger("cbns")


class BoxedImage(NamedTuple):
    name: str  # its path from the root, so unique in the data set
    path: Path
    classes: tuple[int, ...]  # of each box, into `BoxLabels.classes`
    boxes: tuple[Box, ...]  # left, top, right, bottom, as shares of the upright image
    crowds: frozenset[int] = frozenset()  # classes whose count a crowd region makes unknown
    image_id: int | str | None = None  # COCO's


class BoxLabels(NamedTuple):
    classes: tuple[str, ...]
    groups: dict[str, tuple[str, ...]]  # COCO's supercategories
    splits: dict[str, Callable[[], list[BoxedImage]]]
    unsplit: bool  # the data names no splits, so its one split is `train`


class Marked(NamedTuple):
    """An image as its labels state it. Without a `size`, the boxes are shares of the upright image."""

    name: str
    objects: Sequence[tuple[int, Box]]
    size: tuple[float, float] | None = None
    crowds: frozenset[int] = frozenset()
    image_id: int | str | None = None


Skipped = defaultdict[str, list[str]]  # the examples of each cause
Part = Callable[[Skipped], Iterable[Marked]]  # of a split
_SIGNS = re.compile(r"[+#*%<>=]|^-|-$")  # which are no separators, and yet no part of a word


class Classes:
    """Names that differ only in case or separators are one class, which is spelled as the first."""

    def __init__(self, written: Iterable[str], source: object) -> None:
        firsts: dict[str, tuple[int, str]] = {}
        self.numbers = {
            name: firsts.setdefault(as_name(name) or name, (len(firsts), name.strip()))[0] for name in written
        }
        for name in self.numbers:
            first = firsts[as_name(name) or name][1]
            if _SIGNS.findall(name.strip()) != _SIGNS.findall(first):
                raise InputError(
                    f"{source}: a question cannot tell the classes {first!r} and {name!r} apart; rename one"
                )
        self.names = tuple(name for _, name in firsts.values())
        if not self.names or not all(self.names):
            raise InputError(f"{source}: {'a class has no name' if self.names else 'no class is named'}")
        if len(self.names) > MAX_CLASSES:
            raise PastLimit(f"{source}: {len(self.names):,} classes; the limit is {MAX_CLASSES:,}")


def bare_split(name: str) -> str | None:
    """`Train`, `val2017` and `valid` are nothing but a split's name."""
    return _SPLITS.get(name.casefold().rstrip("0123456789_- "))


def split_in(name: str) -> str | None:
    """`pets_train` and `obj_valid_data` hold one."""
    return next((_SPLITS[word] for word in re.findall("[a-z]+", name.lower())[::-1] if word in _SPLITS), None)


def stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def place(name: str) -> tuple[str, ...]:
    """What a label file has in common with its image: `labels/val/a.txt` with `images/valid/a.jpg`."""
    *folders, file = plain_name(name).casefold().split("/")
    return (*(bare_split(part) or part for part in folders if not _KINDS.fullmatch(part)), stem(file))


def around(xs: Sequence[float], ys: Sequence[float]) -> Box:
    return min(xs), min(ys), max(xs), max(ys)


class Folder:
    """The files below `base`, which is the root or a folder that it wraps. Names are paths from `base`."""

    def __init__(self, root: Path, base: Path, files: list[str]) -> None:
        self.root, self.base, self.files = root, base, files

    @classmethod
    def unwrapping(cls, root: Path) -> Iterator["Folder"]:
        """The root, and then each folder that is the only one in the last. A mere wrapper is passed over."""
        base, files = root, sorted(_files_below(root))
        while len(folders := {name.partition("/")[0] for name in files if "/" in name}) == 1:
            inner, beside = folders.pop(), [name.lower() for name in files if "/" not in name]
            if bare_split(inner) or any(name.endswith(_READ_FORMATS) for name in beside):
                yield cls(root, base, files)
            base, files = base / inner, [name.partition("/")[2] for name in files if "/" in name]
        yield cls(root, base, files)

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self.files if name.lower().endswith(suffixes)]

    def own(self, *suffixes: str) -> list[str]:
        """Without the files of other data sets that lie further down."""
        is_part = cache(lambda top: _KINDS.fullmatch(top) or split_in(top) or _VOC_FOLDERS.fullmatch(top))
        return [name for name in self.ending(*suffixes) if name.count("/") < 2 or is_part(name.split("/")[0])]

    def peek(self, name: str, size: int, at_end: bool = False) -> bytes:
        """Enough to tell what a file is, in which UTF-16 reads as ASCII."""
        try:
            with (self.base / name).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - size) if at_end else 0)
                return file.read(size).replace(b"\0", b"")
        except OSError as error:
            raise InputError(f"{self.base / name}: {error.strerror}") from None

    def text(self, name: str) -> str:
        content = read_bytes(self.base / name)
        with located(self.base / name):
            text = as_json(content)  # which spares thousands of ASCII files a guess at their encoding
        return text if isinstance(text, str) else text.decode()

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in self.text(name).splitlines() if line.strip()]

    @cached_property
    def images(self) -> list[str]:
        return self.ending(*IMAGE_FORMATS)

    @cached_property
    def image_folders(self) -> dict[str, str | None]:
        """With the split that each is named for."""
        return {folder: split_in(folder) for folder in map(posixpath.dirname, self.images)}

    def split_of(self, image: str) -> str | None:
        return self.image_folders[posixpath.dirname(image)]

    @cached_property
    def _find(self) -> Callable[[str], str | None]:
        return name_finder(self.images)

    def match(self, names: Iterable[str], near: Iterable[str], split: str | None) -> dict[str, str]:
        """The image for each name, which may start with folders of another machine. None serves two names.

        The `near` folders are tried first. A split with a folder of its own takes no namesake from another's.
        """
        homes = [folder for folder, its in self.image_folders.items() if split and its == split]
        starts = [*dict.fromkeys(one for one in [*near, *homes] if one in self.image_folders), ""]
        left = {name: plain_name(name).split("/") for name in names}
        found, taken = {}, set()
        for dropped, start in product(range(max(map(len, left.values()), default=0)), starts):
            for name, parts in list(left.items()):
                image = self._find(posixpath.join(start, *parts[dropped:])) if dropped < len(parts) else None
                if image is None or image in taken:
                    continue
                stated = split_in("/".join(parts[:-1]))
                if not (homes or stated) or self.split_of(image) in (None, split, stated):
                    found[name] = image
                    taken.add(image)
                    del left[name]
        return found

    def labels(
        self, classes: Classes, parts: Sequence[tuple[str, Part]], groups: Mapping[str, tuple[str, ...]] = {}
    ) -> BoxLabels:
        """Each part comes with its split's name as it is written, or else an empty one."""
        written = dict.fromkeys(name for name, _ in parts)
        unsplit = len(written) == 1 and not split_in(*written)
        usual = [split_in(name) for name in written]
        by_split = defaultdict(list)
        for name, part in parts:
            # `pets_train` is `train` unless another could be.
            alone = split_in(name) if usual.count(split_in(name)) == 1 else None
            own = name or ("other" if TRAIN in usual else TRAIN)
            by_split[TRAIN if unsplit else bare_split(name) or alone or own].append(part)
        order = sorted(by_split, key=lambda name: (name != TRAIN, name != "val", name != "test", name))
        splits: dict[str, Callable[[], list[BoxedImage]]]
        splits = {name: cache(partial(self._read, name, by_split[name])) for name in order}
        if "trainval" in splits and TRAIN not in splits:
            splits = {TRAIN: partial(_without, splits["trainval"], splits.get("val", list)), **splits}
        return BoxLabels(classes.names, dict(groups), splits, unsplit)

    def _read(self, split: str, parts: list[Part]) -> list[BoxedImage]:
        skipped: Skipped = defaultdict(list)
        images: dict[str, BoxedImage] = {}
        for marked in (marked for part in parts for marked in part(skipped)):
            if marked.name in images:
                skipped["repeats of an image"].append(marked.name)
            elif image := self._boxed(marked, skipped):
                images[marked.name] = image
        causes = "; ".join(f"{cause}: {len(all_):,} (first {all_[0]})" for cause, all_ in skipped.items())
        if not images:
            raise InputError(f"{self.base}: the split {split} has no images{causes and f'; {causes}'}")
        if skipped:
            _log.warning(f"{self.base}: the split {split} skips {causes}")
        return list(images.values())

    def _boxed(self, marked: Marked, skipped: Skipped) -> BoxedImage | None:
        path = self.base / marked.name
        try:
            with Image.open(path) as image:
                # A PNG's own method would decode all its pixels.
                turn = _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
                upright = image.size[::-1] if turn and image.format != "TIFF" else image.size
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            skipped["images that cannot be read"].append(marked.name)
            return None
        width, height = (1, 1) if marked.size is None else marked.size if min(marked.size) > 0 else upright
        # By shape rather than size, since the image may have been resized.
        as_stored = (width - height) * (upright[0] - upright[1]) < 0
        classes, boxes = [], []
        for number, (left, top, right, bottom) in marked.objects:
            corners = [(left / width, top / height), (right / width, bottom / height)]
            corners = [turn(*corner) for corner in corners] if turn and as_stored else corners
            box = around(
                *([min(max(share, 0.0), 1.0) for share in axis] for axis in zip(*corners, strict=True))
            )
            if box[0] < box[2] and box[1] < box[3]:
                classes.append(number)
                boxes.append(box)
            else:
                skipped["boxes with no area inside the image"].append(f"in {marked.name}")
        name = path.relative_to(self.root).as_posix()
        return BoxedImage(name, path.absolute(), tuple(classes), tuple(boxes), marked.crowds, marked.image_id)


def _without(whole: Callable[[], list[BoxedImage]], held: Callable[[], list[BoxedImage]]) -> list[BoxedImage]:
    names = {image.name for image in held()}
    return [image for image in whole() if image.name not in names]


def _files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Through links too, which spare people a copy of their images. What is hidden is left out."""
    if len(above) > MAX_DEPTH or (real := folder.resolve()) in above:
        return
    _, folders, files = next(os.walk(folder), ("", [], []))
    yield from (name for name in files if not name.startswith("."))
    for inner in folders:
        if not inner.startswith((".", "__")):
            yield from (f"{inner}/{name}" for name in _files_below(folder / inner, (*above, real)))
