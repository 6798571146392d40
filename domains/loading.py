"""Opens a data folder in whichever layout it has."""

import os
from functools import partial
from pathlib import Path

from cbns.domains.clevr import reader as clevr
from cbns.domains.data.files import DOMAIN_FILE, as_domain
from cbns.domains.data.splits import Dataset
from cbns.domains.shapes import reader as shapes
from cbns.domains.tables.reader import QUESTIONS, read_folder, table_file
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError


def load(
    path: str | os.PathLike[str],
    *,
    questions: str | os.PathLike[str] | None = None,
    domain: Domain | str | os.PathLike[str] | None = None,
) -> Dataset:
    """Open a folder in CLEVR's or SHAPES' layout, or with a `questions.csv`. A split is read when first used.

    `questions` is a file, such as CLEVR-Humans or CLOSURE, that replaces a split's questions and keeps its
    images and scenes. The domain is `domain` or the file that it names, else the folder's `domain.json`,
    else the layout's own.
    """
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}")
    if domain is None and (root / DOMAIN_FILE).exists():
        domain = root / DOMAIN_FILE
    domain = None if domain is None else as_domain(domain)
    given = None if questions is None else Path(questions).expanduser()
    table = table_file(root, QUESTIONS)
    if stems := shapes.split_stems(root):
        if questions is not None:
            raise InputError(f"{root}: a question file of its own needs data in CLEVR's layout, or in tables")
        domain = domain or shapes.SHAPES
        readers = {name: partial(shapes.read_split, domain, root, stem) for name, stem in stems.items()}
    elif names := clevr.split_names(root, given_questions=questions is not None and not table):
        domain = domain or clevr.CLEVR
        readers = {name: partial(clevr.read_split, domain, root, name, given) for name in names}
    elif table:
        if domain is None:
            raise InputError(f"{root}: {table.name} needs a domain; add {DOMAIN_FILE}, or use --domain FILE")
        return read_folder(domain, root, table, given)
    else:
        raise InputError(
            f"{root}: no {QUESTIONS}.csv, and neither CLEVR's layout (questions/CLEVR_*_questions.json) "
            f"nor SHAPES' (*{shapes.QUESTIONS})"
        )
    return Dataset(domain, str(root), readers)
