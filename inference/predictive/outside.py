"""Another system's answers as our predictions."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from cbns.domains.data.answers import TRUTHS, asks_whether, some_of, spellings
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.text import answer_label
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located
from cbns.inference.predictive.prediction import LEAST_STATED, Prediction

_log = logging.getLogger("cbns")

Answer = str | int | bool
_ROUNDING = 1e-3  # by which probabilities may add up to more than 1


def outside_predictions(
    split: Split, answers: Iterable[Any], confidence: Iterable[float] | None, abstain: Iterable[bool] | None
) -> list[Prediction]:
    if not isinstance(split, Split):
        raise InputError(f"expected a split, such as data['val'], not {type(split).__name__}")
    columns = {"answers": answers, "confidence": confidence, "abstain": abstain}
    rows = zip(split, *(_column(name, given, len(split)) for name, given in columns.items()), strict=True)
    predictions = []
    for number, row in enumerate(rows):
        with located(f"row {number}"):
            predictions.append(_prediction(split.domain, *row))
    if foreign := [
        one.answer for one in predictions if one.answer and one.answer not in split.domain.answers
    ]:
        _log.warning(
            f"{len(foreign):,} answers are not the domain's, and count as wrong: {some_of(foreign)}."
        )
    return predictions


def _column(name: str, given: Any, questions: int) -> list[Any]:
    if given is None and name != "answers":
        return [None] * questions
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InputError(
            f"{name} must be a list with one entry for each question, not {type(given).__name__}"
        )
    column = given.tolist() if hasattr(given, "tolist") else list(given)
    if len(column) != questions:
        raise InputError(f"{name} has {len(column):,} entries, but the split has {questions:,} questions")
    return column


def _meaning(domain: Domain, question: Question, given: Any) -> str:
    """As in a file of questions. The true answer shows the kind of question, and so what 1 and 0 mean."""
    if not (label := answer_label(given)):
        raise InputError("the answer is blank; give None if there was no image, or else the best guess")
    whether = question.answer in TRUTHS.values() if question.answer else asks_whether(question.text)
    if whether or "count" not in domain.operations:
        label = TRUTHS.get(label, label)
    return spellings(domain.answers).get(label, label)


def _stated(domain: Domain, given: Any, confidence: Any) -> Mapping[Any, Any]:
    if given is None or (isinstance(given, float) and math.isnan(given)):
        return {}
    if isinstance(given, list | tuple):
        if len(given) != len(domain.answers):
            raise InputError(
                f"expected a probability for each of {len(domain.answers)} answers, not {len(given)}"
            )
        return dict(zip(domain.answers, given, strict=True))
    return given if isinstance(given, Mapping) else {given: 1 if confidence is None else confidence}


def _prediction(domain: Domain, question: Question, given: Any, confidence: Any, abstain: Any) -> Prediction:
    chances: dict[str, float] = defaultdict(float)
    for answer, chance in _stated(domain, given, confidence).items():
        chances[_meaning(domain, question, answer)] += _probability(chance)
    if sum(chances.values()) > 1 + _ROUNDING:
        raise InputError(f"the probabilities must add up to at most 1, not {sum(chances.values()):g}")
    ranked = sorted(chances, key=lambda answer: -chances[answer])
    return Prediction(
        question_index=question.index,
        question=question.text,
        image=question.image,
        answer=ranked[0] if ranked else None,
        confidence=_probability(min(chances[ranked[0]], 1) if confidence is None else confidence)
        if ranked
        else 0.0,
        p_valid=1.0 if ranked else None,
        abstain=bool(abstain) or not ranked,
        reason="the system abstained" if abstain else None if ranked else "the system gave no answer",
        program="",
        probabilities={answer: max(chances[answer], LEAST_STATED) for answer in ranked},
    )


def _probability(given: Any) -> float:
    value = given.item() if hasattr(given, "item") else given
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"expected a probability from 0 to 1, not {given!r}")
    return float(value)
