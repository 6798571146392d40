"""Questions in VQA's published format (Antol et al. 2015): a file of questions, and one of answers."""

import logging
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from cbns.domains.data.files import as_json, parse_records, read_bytes
from cbns.domains.tables.rows import Places, QuestionRow, QuestionRows
from cbns.executors.errors import located

_START = 65_536  # bytes, in which the first question lies

_log = logging.getLogger("cbns")


class _Question(msgspec.Struct):
    question_id: int | str
    image_id: int | str
    question: str | None


class _Annotation(msgspec.Struct):
    question_id: int | str
    multiple_choice_answer: Any = None
    answers: list[dict[str, Any]] = []

    @property
    def commonest(self) -> Any:
        given = Counter(str(one["answer"]) for one in self.answers if "answer" in one).most_common(1)
        return given[0][0] if given and self.multiple_choice_answer is None else self.multiple_choice_answer


def is_vqa(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_START).replace(b"\0", b"").lower()
    return all(b'"%s"' % key in start for key in (b"question", b"question_id", b"image_id"))


def vqa_files(root: Path) -> dict[str, Path]:
    """By the split that each is named after, or else by the empty name. An open-ended file prevails."""
    near = sorted([*root.glob("*.[jJ][sS][oO][nN]"), *root.glob("*/*[qQ]uestions*.[jJ][sS][oO][nN]")])
    return {_split_of(path): path for path in near if "questions" in path.name.casefold() and is_vqa(path)}


def read_vqa(path: Path) -> QuestionRows:
    """The answers are in the annotations file that is named after the same split, if there is one."""
    questions = _records(path, _Question, "questions")
    beside = (
        one
        for pattern in ("*", "../*", "../*/*")
        for one in sorted(path.parent.glob(f"{pattern}nnotations*.json"))
    )
    own = set(_words(path)) - {"questions"}
    named = (
        one
        for one in beside
        if _split_of(one) == _split_of(path) and set(_words(one)) - {"annotations"} <= own
    )
    answers = {}
    if found := max(named, key=lambda one: len(_words(one)), default=None):
        answers = {str(one.question_id): one.commonest for one in _records(found, _Annotation, "annotations")}
        if lacking := [one.question_id for one in questions if str(one.question_id) not in answers]:
            _log.warning(f"{found}: {len(lacking):,} questions have no answer here. The first: {lacking[0]}")
    rows = [
        QuestionRow(
            one.question,
            image_id=int(one.image_id) if str(one.image_id).isdecimal() else one.image_id,
            question_index=one.question_id,
            answer=answers.get(str(one.question_id)),
        )
        for one in questions
    ]
    return QuestionRows(rows, Places(str(path), "question", [one.question_id for one in questions]))


def _records(path: Path, schema: type, key: str) -> list[Any]:
    content = read_bytes(path)
    with located(path):
        return parse_records(as_json(content), schema, key)


def _words(path: Path) -> list[str]:
    return re.split("[_. ]", path.stem.casefold())


def _split_of(path: Path) -> str:
    """`val` for `v2_OpenEnded_mscoco_val2014_questions.json`."""
    words = [word for word in _words(path) if word not in ("questions", "annotations", "vqa")]
    return re.sub(r"\d+$", "", words[-1]) if words else ""
