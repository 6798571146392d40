"""Scores of answers and their confidences, each with a 95% interval.

Questions about one image are not independent, so every interval takes the questions' clusters.
"""

from collections.abc import Hashable, Iterable, Iterator
from statistics import NormalDist
from typing import Self

import msgspec
import numpy as np
from jaxtyping import Int

from cbns.domains.data.splits import Question
from cbns.executors.domain import Domain, Grid
from cbns.inference.scoring import weighted_scores
from cbns.inference.scoring.weighted_scores import Correct, Counts, Numbers, Score

FEWEST_ERRORS = 30  # behind a conclusive AUROC or calibration error
RESAMPLES = 500
_Z = NormalDist().inv_cdf(0.975)

Clusters = Int[np.ndarray, "rows"]


class Estimate(msgspec.Struct, frozen=True):
    """A score with its 95% interval.

    Attributes:
        value: The score.
        low: The lower end of the interval.
        high: The upper end of the interval.
        count: How many cases it was measured on.
    """

    value: float
    low: float
    high: float
    count: int


class Discrimination(msgspec.Struct, frozen=True):
    """How well a score tells what is right from what is wrong.

    Attributes:
        auroc: The area under the ROC curve, or None unless there are both right and wrong cases.
        errors: The number of wrong cases.
    """

    auroc: Estimate | None
    errors: int

    def line(self, name: str) -> str:
        """Its line in a printed table of scores."""
        doubt = ", inconclusive" if self.errors < FEWEST_ERRORS else ""
        return table_line(name, self.auroc, "7.4f", f"{self.errors:,} wrong{doubt}")


def table_line(name: str, estimate: Estimate | None, form: str, remark: str) -> str:
    if estimate is None:
        return f"{name:28}undefined without both right and wrong answers"
    interval = f"[{estimate.low:{form}}, {estimate.high:{form}}]"
    return f"{name:28}{estimate.value:{form}}  {interval}  {remark}".rstrip()


def clusters_of(domain: Domain, questions: Iterable[Question]) -> Clusters:
    """By image. On a grid, where one question is asked of many images, by question."""
    numbers: dict[Hashable, int] = {}
    shared = (q.words if isinstance(domain.layout, Grid) else q.image for q in questions)
    return np.array([numbers.setdefault(key, len(numbers)) for key in shared])


def proportion(correct: Correct, clusters: Clusters) -> Estimate:
    """Wilson's interval, with the count divided by the design effect of the clusters (Kish 1965).

    If all rows agree, the effect cannot be estimated, and each cluster is taken to stand or fall as one.
    """
    share, count = float(correct.mean()), len(correct)
    if 0 < share < 1:
        between_clusters = (np.bincount(clusters, correct - share) ** 2).sum()
        design_effect = max(between_clusters / (count * share * (1 - share)), 1)
    else:
        design_effect = (np.bincount(clusters) ** 2).sum() / count
    spread = _Z**2 * design_effect / count
    middle = (share + spread / 2) / (1 + spread)
    half = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(
        share, float(np.clip(middle - half, 0, share)), float(np.clip(middle + half, share, 1)), count
    )


def mean(values: Numbers, clusters: Clusters) -> Estimate:
    return _bootstrap(weighted_scores.mean(values), clusters)


def brier(correct: Correct, confidence: Numbers, clusters: Clusters) -> Estimate:
    return _bootstrap(weighted_scores.brier(correct, confidence), clusters)


def calibration_error(correct: Correct, confidence: Numbers, clusters: Clusters) -> Estimate:
    return _bootstrap(weighted_scores.calibration_error(correct, confidence), clusters)


def auroc(correct: Correct, confidence: Numbers, clusters: Clusters) -> Estimate | None:
    """`None` unless there are both right and wrong answers."""
    return (
        _bootstrap(weighted_scores.auroc(correct, confidence), clusters) if 0 < correct.mean() < 1 else None
    )


def discrimination(correct: Correct, score: Numbers, clusters: Clusters) -> Discrimination:
    return Discrimination(auroc(correct, score, clusters), int((~correct).sum()))


def resampled_clusters(clusters: Clusters) -> Iterator[Counts]:
    """How often each row occurs in each resample. Every call gives the same ones, which pairs the scores."""
    names, cluster = np.unique(clusters, return_inverse=True)
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES):
        yield np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))[cluster]


def percentile_interval(value: float, resampled: Iterable[float], count: int) -> Estimate:
    """Widened if need be to hold the estimate itself."""
    low, high = np.nanpercentile([value, *resampled], [2.5, 97.5])
    return Estimate(value, min(float(low), value), max(float(high), value), count)


def _bootstrap(score: Score, clusters: Clusters) -> Estimate:
    return percentile_interval(score.value, map(score.weighted, resampled_clusters(clusters)), len(clusters))


class Number(float):
    """A score that is a `float`, and also has an `Estimate`'s `value`, `low`, `high` and `count`."""

    def __new__(cls, estimate: Estimate) -> Self:
        return super().__new__(cls, estimate.value)

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate
        self.value, self.low, self.high, self.count = msgspec.structs.astuple(estimate)

    def __getnewargs__(self) -> tuple[Estimate]:  # type: ignore[override]
        return (self._estimate,)

    def __eq__(self, other: object) -> bool:
        return self._estimate == other if isinstance(other, Estimate) else super().__eq__(other)

    __hash__ = float.__hash__

    def __repr__(self) -> str:
        return repr(self._estimate)

    def __str__(self) -> str:
        return str(self.value)
