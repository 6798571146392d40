"""Opens a data folder in whichever layout it has."""

import logging
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from cbns.domains.boxes.layouts import find_boxes
from cbns.domains.boxes.reader import read_photographs
from cbns.domains.boxes.vqa import is_vqa, vqa_files
from cbns.domains.clevr import layout
from cbns.domains.clevr import reader as clevr
from cbns.domains.data.files import DOMAIN_FILE, Folder, as_domain
from cbns.domains.data.splits import TRAIN, Dataset
from cbns.domains.shapes import reader as shapes
from cbns.domains.tables.reader import OBJECTS, QUESTIONS, read_folder, table_file
from cbns.domains.tables.rows import JSON_FORMATS, QUESTION_FORMATS, QuestionRows
from cbns.executors.domain import Boxes, Domain
from cbns.executors.errors import InputError

# By their names, files of objects or scenes. A spreadsheet's lock starts with ~ or a dot.
_LABELS = re.compile(
    r"(?![.~]).*(object|scene)s?\b.*\.(csv|tsv|txt|xls.?|ods|numbers|(nd)?jsonl?|xml|h5|parquet|pkl|gz|zip)",
    re.IGNORECASE,
)

_log = logging.getLogger("cbns")


def load(
    path: str | os.PathLike[str],
    *,
    questions: str | os.PathLike[str] | None = None,
    domain: Domain | str | os.PathLike[str] | None = None,
) -> Dataset:
    """Open a folder of data in CLEVR's or SHAPES' layout, one with a table of questions, or photographs.

    Photographs come with boxes in COCO's, Pascal VOC's or YOLO's layout, or with questions in VQA's format.
    If they have only boxes, questions are written from those.

    Args:
        path: The folder.
        questions: A file, such as CLEVR-Humans or CLOSURE, that replaces a split's questions and keeps its
            images and scenes. SHAPES' layout takes none.
        domain: A `Domain`, or the path of a domain file. By default it is the folder's `domain.json`, or else
            the layout's own. For a folder with only questions and images, give `model.domain`.

    Returns:
        The splits by name. Each is read when it is first used.

    Example:
        ```python
        cbns.generate("shapes", images=64, out="my-data")
        data = cbns.load("my-data")
        print(list(data), len(data["train"]))
        ```
    """
    return load_for(None, path, questions, domain)


def load_for(
    usual: Domain | None, path: Folder, questions: Folder | None, domain: Domain | Folder | None
) -> Dataset:
    """As `load`. A model's domain is the `usual` one, for data that says nothing of its own."""
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}")
    if domain is None and (root / DOMAIN_FILE).exists():
        domain = root / DOMAIN_FILE
    domain = None if domain is None else as_domain(domain)
    given = None if questions is None else Path(questions).expanduser()
    table = table_file(root, QUESTIONS)
    among_boxes = known if (known := domain or usual) and isinstance(known.layout, Boxes) else None
    # Boxes beside CLEVR's or SHAPES' own files were made for some other program.
    if among_boxes or not (domain or layout.has_clevrs_names(root) or shapes.split_stems(root)):
        boxes, files = find_boxes(root), {"": table} if table else vqa_files(root)
        unlabelled = not table and (files or (given and (among_boxes or is_vqa(given))))
        if boxes or (unlabelled and not layout.is_published(root) and not layout.loose_scenes(root)):
            return read_photographs(root, boxes, files, among_boxes, given)
    # A `questions.json` that has neither a domain nor objects beside it is CLEVR's generator's.
    if not table and (table_file(root, OBJECTS) or (domain and not layout.loose_scenes(root))):
        table = table_file(root, QUESTIONS, JSON_FORMATS)
    if stems := shapes.split_stems(root):
        if questions is not None:
            raise InputError(f"{root}: a question file of its own needs data in CLEVR's layout, or in tables")
        domain = domain or shapes.SHAPES
        readers = {name: partial(shapes.read_split, domain, root, stem) for name, stem in stems.items()}
        _warn_of_unread(_label_files(root), [])
        return Dataset(domain, str(root), readers)
    if table and not layout.is_published(root):
        if (domain := domain or usual) is None:
            raise InputError(
                f"{root}: {table.name} needs a domain; add {DOMAIN_FILE}, or use --domain FILE "
                "(in Python, a model's will do, as domain=model.domain)"
            )
        twins = (table_file(root, QUESTIONS, [suffix]) for suffix in QUESTION_FORMATS)
        _warn_of_unread(
            [*_label_files(root), *filter(None, twins)], [table, table_file(root, OBJECTS), given]
        )
        return read_folder(domain, root, table, given)
    splits = layout.named_splits(root, given is not None and not table)
    if unsplit := not splits:
        splits = {TRAIN: _only_split(root, given)}
    domain = domain or clevr.CLEVR
    read = [path for files in splits.values() for path in (files.questions, files.scenes)]
    _warn_of_unread(_label_files(root), [*read, given])
    readers = {name: partial(clevr.read_split, domain, files, given) for name, files in splits.items()}
    return Dataset(domain, str(root), readers, unsplit)


def _only_split(root: Path, given: Path | None) -> layout.SplitFiles:
    files = layout.unnamed_split(root)
    if files.questions or (given and (files.scenes or files.images != root)):
        return files
    patterns = (f"[!.]*{QUESTIONS}.*", f"{QUESTIONS}.*", f"{QUESTIONS}/[!.]*.*")
    if found := sorted(path for pattern in patterns for path in root.glob(pattern)):
        QuestionRows.read(found[0])  # names a format that is not read
    raise InputError(
        f"{root}: no {QUESTIONS}.csv, and neither CLEVR's layout (questions/CLEVR_*_questions.json) "
        f"nor SHAPES' (*{shapes.QUESTIONS}), nor boxes in COCO's, Pascal VOC's or YOLO's"
    )


def _label_files(root: Path) -> list[Path]:
    beside = {path for path in root.iterdir() if _LABELS.fullmatch(path.name.replace("_", " "))}
    return sorted(beside.union(filter(None, [layout.loose_scenes(root)])))


def _warn_of_unread(present: Iterable[Path], read: Iterable[Path | None]) -> None:
    used = [path for path in read if path]
    places = {path.resolve() for path in used}
    if unread := [path for path in present if path.resolve() not in places]:
        instead = f"; it is read from {', '.join(path.name for path in used)}" if used else ""
        names = ", ".join(path.name for path in unread)
        _log.warning(f"{unread[0].parent}: the data leaves out {names}{instead}")
