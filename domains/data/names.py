"""Matches the names that a file gives to images with the names that exist."""

import logging
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from PIL import Image

_UNREAD_FORMATS = (".heic", ".heif", ".jxl", ".svg", ".exr", ".dng")  # which people convert from
_NAMED = 3

_log = logging.getLogger("cbns")


def plain_name(name: str) -> str:
    """One spelling for all separators and Unicode forms."""
    return posixpath.normpath(unicodedata.normalize("NFC", name.strip().replace("\\", "/")))


class _Place(NamedTuple):
    folders: tuple[str, ...]
    stem: str
    extension: str

    @classmethod
    def of(cls, name: str) -> "_Place":
        """Only an image format is an extension: `scene.1` has none."""
        *folders, file = plain_name(name).casefold().split("/")
        stem, extension = posixpath.splitext(file)
        return cls(tuple(folders), *((stem, extension) if extension in _extensions() else (file, "")))

    def nests_with(self, other: "_Place") -> bool:
        """Whether the folders of one are the last folders of the other."""
        return all(a == b for a, b in zip(reversed(self.folders), reversed(other.folders), strict=False))

    def contradicts(self, other: "_Place") -> bool:
        return not self.nests_with(other) or len({self.extension, other.extension} - {""}) > 1


@cache
def _extensions() -> frozenset[str]:
    return frozenset([*Image.registered_extensions(), *_UNREAD_FORMATS])


def is_image(name: str) -> bool:
    return posixpath.splitext(name)[1].casefold() in _extensions()


def name_finder(known: Iterable[str]) -> Callable[[str], str | None]:
    """Finds the one name that is closest: the same, in another case, or with another extension or folders."""
    exact = set(known)

    @cache
    def index() -> dict[tuple, list[tuple[str, _Place]]]:
        """By the stem and each ending of the folders, so that a thousand `view.png` need no search."""
        entries = defaultdict(list)
        for name in exact:
            place = _Place.of(name)
            entries[place.stem, place.folders, "whole"].append((name, place))
            for start in range(1, len(place.folders) + 1):
                entries[place.stem, place.folders[start:], "ending"].append((name, place))
        return dict(entries)

    def find(name: str) -> str | None:
        if name in exact:
            return name
        (folders, stem, extension), plain = _Place.of(name), plain_name(name)
        keys = [(stem, folders[start:], "whole") for start in range(len(folders) + 1)]
        by_distance = defaultdict(list)
        for key in [*keys, (stem, folders, "ending")]:
            for other, place in index().get(key, ()):
                differences = (place.folders != folders) + (place.extension != extension)
                by_distance[differences + (plain_name(other) != plain)].append(other)
        closest = by_distance[min(by_distance)] if by_distance else []
        return closest[0] if len(closest) == 1 else None

    return find


def match_names(names: Iterable[str], find: Callable[[str], str | None], source: object) -> dict[str, str]:
    """What each name finds. A match that differs in more than case is reported.

    It is dropped if it would make one image of two, such as `day1/a.png` and `day2/a.png`.
    """
    found = {name: match for name in dict.fromkeys(names) if (match := find(name))}
    loose = [name for name, match in found.items() if name != match and _Place.of(name) != _Place.of(match)]
    claims = defaultdict(list)
    for name in found if loose else ():
        claims[found[name]].append(_Place.of(name))
    for name in loose:
        if any(map(_Place.of(name).contradicts, claims[found[name]])):
            del found[name]
    if used := [f"{found[name]} for {name}" for name in loose if name in found]:
        _log.warning(
            f"{source}: {len(used):,} image names have no exact match, so the only similar one is used: "
            f"{', '.join(used[:_NAMED])}{', and so on' * (len(used) > _NAMED)}"
        )
    return found
