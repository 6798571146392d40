"""The columns by which benchmarks judge answers and their confidences."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from signals import limit_of_chance

from cbns.inference.scoring import metrics

SURE = 0.9
COLUMNS = (
    "questions",
    "right, %",
    "Brier score",
    "of a constant",
    "calibration error",
    "its limit",
    "sure",
    "of those right, %",
)


class Judged(NamedTuple):
    correct: np.ndarray
    confidence: np.ndarray
    images: np.ndarray

    @classmethod
    def of(cls, questions: Sequence, answers: Iterable[str | None], confidence: Iterable[float]) -> "Judged":
        correct = [question.answer == answer for question, answer in zip(questions, answers, strict=True)]
        images = np.unique([question.image for question in questions], return_inverse=True)[1]
        return cls(np.array(correct), np.array(list(confidence), float), images)

    def cells(self) -> list[str]:
        correct, confidence, images = self
        sure, few = confidence >= SURE, "†" * int((~correct).sum() < metrics.FEWEST_ERRORS)
        return [
            f"{len(correct):,}",
            cell(metrics.proportion(correct, images), ".1f", 100),
            cell(metrics.brier(*self), ".3f"),
            f"{correct.var():.3f}",
            cell(metrics.calibration_error(*self), ".3f") + few,
            f"{limit_of_chance(confidence):.3f}",
            f"{sure.sum():,}",
            f"{100 * correct[sure].mean():.1f}" if sure.any() else "",
        ]

    def answered_at(self, risk: float) -> float:
        """The largest share, from the surest down, of which at most `risk` are wrong. It is no guarantee."""
        errors = np.cumsum(~self.correct[np.argsort(-self.confidence, kind="stable")])
        answered = np.arange(1, len(errors) + 1)
        return answered[errors <= risk * answered].max(initial=0) / len(errors)


def cell(estimate: metrics.Estimate | None, form: str, times: float = 1) -> str:
    if estimate is None:
        return "undefined"
    return f"{times * estimate.value:{form}} [{times * estimate.low:{form}}, {times * estimate.high:{form}}]"
