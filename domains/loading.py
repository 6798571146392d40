"""Opens a data folder in whichever published layout it has."""

import os
from functools import partial
from pathlib import Path

from cbns.domains import clevr, shapes
from cbns.domains.dataset import Dataset
from cbns.domains.files import read_json
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError

DOMAIN_FILE = "domain.json"


def load(
    path: str | os.PathLike[str],
    *,
    questions: str | os.PathLike[str] | None = None,
    domain: Domain | None = None,
) -> Dataset:
    """Open a folder in CLEVR's or SHAPES' layout. Files are read when a split is first used.

    `questions` is a file, such as CLEVR-Humans or CLOSURE, that replaces a split's questions and keeps its
    images and scenes. The domain is `domain`, else the folder's `domain.json`, else the layout's own.
    """
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}")
    if not isinstance(domain, Domain | None):
        raise InputError(f"domain must be a cbns.Domain, such as cbns.CLEVR, not {domain!r}")
    if domain is None and (root / DOMAIN_FILE).exists():
        domain = read_json(root / DOMAIN_FILE, Domain)
    if stems := shapes.split_stems(root):
        if questions is not None:
            raise InputError(f"{root}: a question file of its own needs data in CLEVR's layout")
        domain = domain or shapes.SHAPES
        readers = {name: partial(shapes.read_split, domain, root, stem) for name, stem in stems.items()}
    elif names := clevr.split_names(root, given_questions=questions is not None):
        domain = domain or clevr.CLEVR
        given = None if questions is None else Path(questions).expanduser()
        readers = {name: partial(clevr.read_split, domain, root, name, given) for name in names}
    else:
        raise InputError(
            f"{root}: neither CLEVR's layout (questions/CLEVR_*_questions.json) "
            f"nor SHAPES' (*{shapes.QUESTIONS})"
        )
    return Dataset(domain, str(root), readers)
