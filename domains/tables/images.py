"""Finds the images that a table names, and copies them into a data folder."""

import os
import shutil
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath

from PIL import Image

from cbns.domains.data.images import ImageSource, as_pillow, file_names, read_image
from cbns.domains.data.names import match_names, name_finder, plain_name
from cbns.executors.errors import located, naming_the_file


def find_files(names: Iterable[str], folder: Path | None) -> dict[str, tuple[str, Path]]:
    """For each name that leads to a file: the one name that all its spellings share, and the file.

    Without a folder, a name must be an exact path: the working directory may be far too large to search.
    """
    base = (folder or Path()).absolute()
    exact = {name: _exact_path(name, base) for name in dict.fromkeys(names)}
    paths = {name: path for name, path in exact.items() if path}
    if folder and len(paths) < len(exact):
        shared = {name: _shared_name(path, base) for name, path in paths.items()}
        find = name_finder([*file_names(base), *shared.values()])
        found = match_names((shared.get(name, name) for name in exact), find, folder)
        paths = {name: base / found[name] for name in exact if name in found} | paths
    return {name: (_shared_name(path, base), path) for name, path in paths.items()}


def _exact_path(name: str, base: Path) -> Path | None:
    """A path may also start with the folder's own name, as `images/a.png` does."""
    plain = plain_name(name)
    for spelling in (name, plain, unicodedata.normalize("NFD", plain), plain.removeprefix(f"{base.name}/")):
        path = base / os.path.expanduser(spelling)  # noqa: PTH111 (pathlib raises on a name such as "~1.png")
        if os.path.isfile(path):  # noqa: PTH113 (and on one that is too long)
            return path
    return None


def _shared_name(path: Path, base: Path) -> str:
    plain, root = (Path(os.path.normpath(place)) for place in (path, base))
    return (plain.relative_to(root) if plain.is_relative_to(root) else plain).as_posix()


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
            with located(name), naming_the_file(target):
                as_pillow(read_image(source).pixels).save(target)
        elif not (target.exists() and target.samefile(file)):
            shutil.copyfile(file, target)
    return stored
