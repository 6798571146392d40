"""Finds the images that a table names, and copies them into a data folder."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath

from PIL import Image

from cbns.domains.data.images import ImageFolder, ImageSource, as_pillow, read_image
from cbns.executors.errors import located


def find_files(names: Iterable[str], folder: Path | None) -> dict[str, tuple[str, Path]]:
    """For each name that leads to a file: the one name that all its spellings share, and the file.

    Without a folder, a name must be an exact path: the working directory may be far too large to search.
    """
    base = (folder or Path()).absolute()
    searched, found = ImageFolder(base), {}
    for name in dict.fromkeys(names):
        path = base / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on a name such as "~1.png")
        if not os.path.isfile(path):  # noqa: PTH113 (and on one that is too long)
            if not folder or (alike := searched.find(name)) is None:
                continue
            path = base / alike
        plain, root = (Path(os.path.normpath(place)) for place in (path, base))
        found[name] = (plain.relative_to(root) if plain.is_relative_to(root) else plain).as_posix(), path
    return found


def write_images(sources: Mapping[str, ImageSource], folder: Path) -> dict[str, str]:
    """Copies files and writes other images as PNG, all inside `folder`. Gives each image's name there."""
    formats, stored, taken = Image.registered_extensions(), {}, set()
    for name, source in sources.items():
        file = source if isinstance(source, Path) and source.suffix.lower() in formats else None
        given, suffix = PureWindowsPath(name), file.suffix if file else ".png"
        place = "/".join([given.name] if given.anchor or ".." in given.parts else given.parts)
        place += "" if place.lower().endswith(suffix.lower()) else suffix
        while place.casefold() in taken:
            place = f"more/{place}"
        taken.add(place.casefold())
        stored[name], target = place, folder / place
        target.parent.mkdir(parents=True, exist_ok=True)
        if not file:
            with located(name):
                as_pillow(read_image(source).pixels).save(target)
        elif not (target.exists() and target.samefile(file)):
            shutil.copyfile(file, target)
    return stored
