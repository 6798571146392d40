"""Finds a split's files, as CLEVR is published or as its generator leaves them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cbns.domains.tables.rows import JSON_FORMATS
from cbns.domains.tables.table import TABLE_FORMATS

_FORMATS = {"questions": (*JSON_FORMATS, *TABLE_FORMATS), "scenes": JSON_FORMATS}
_UNNAMED = ""
_GENERATED = "new"  # the generator's name for a split, which is part of each image's name


class SplitFiles(NamedTuple):
    name: str
    questions: Path | None
    scenes: Path | None
    images: Path


def is_published(root: Path) -> bool:
    """Whether it has a file such as `questions/CLEVR_val_questions.json`."""
    files = _files("questions", [root / "questions"])
    return any(split and path.suffix.lower() == ".json" for split, path in files.items())


def has_clevrs_names(root: Path) -> bool:
    """Whether a file of questions is named as only CLEVR's are, published or from its generator."""
    return any(any(folder.glob("CLEVR_*questions.json")) for folder in (root, root / "questions"))


def named_splits(root: Path, given_questions: bool) -> dict[str, SplitFiles]:
    """The splits with a question file, and with `given_questions` also those with only images or scenes."""
    questions = _files("questions", [root / "questions"]) or _files("questions", [root])
    if _UNNAMED in questions and questions[_UNNAMED].parent == root:  # any others are spare
        questions = {}
    scenes = _files("scenes", [root / "scenes", root])
    folders = {path.name: path for path in root.glob("images/*/") if path.is_dir()}
    names = {*questions, *((*scenes, *folders) if given_questions else ())} - {_UNNAMED}
    # Among folders for other splits, a search of them all could find another split's image.
    images = {name: root / "images" / (name if folders else "") for name in names}
    return {
        name: SplitFiles(name, questions.get(name), scenes.get(name), images[name]) for name in sorted(names)
    }


def unnamed_split(root: Path) -> SplitFiles:
    """`CLEVR_questions.json`, `CLEVR_scenes.json` and `images/`, side by side."""
    questions = _files("questions", [root, root / "questions"]).get(_UNNAMED)
    images = root / "images" if (root / "images").is_dir() else root
    return SplitFiles(_GENERATED, questions, loose_scenes(root), images)


def loose_scenes(root: Path) -> Path | None:
    return _files("scenes", [root, root / "scenes"]).get(_UNNAMED)


def _files(kind: str, folders: Sequence[Path]) -> dict[str, Path]:
    """By split, from names such as `CLEVR_val_questions.json`. Earlier folders and formats win."""
    pattern = re.compile(rf"(?:(?:super)?CLEVR_)?(?:([^.~].*)_)?{kind}", re.IGNORECASE)
    found: dict[str, Path] = {}
    for folder in folders:
        paths = sorted(folder.glob("*"))
        for suffix in _FORMATS[kind]:
            for path in paths:
                if path.suffix.lower() == suffix and (match := pattern.fullmatch(path.stem)):
                    found.setdefault(match[1] or _UNNAMED, path)
    return found
