"""Scores of answers and their confidences, each with a 95% interval.

Questions about one image are not independent, so every interval takes the questions' clusters.
"""

from collections.abc import Callable, Hashable, Iterable

import msgspec
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.stats import norm
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

from cbns.domains.dataset import Question
from cbns.executors.domain import Domain, Grid

BINS = 10
FEWEST_ERRORS = 30  # behind a conclusive AUROC or calibration error
_RESAMPLES = 500
_Z = norm.ppf(0.975)

Correct = Bool[np.ndarray, "rows"]
Numbers = Float[np.ndarray, "rows"]
Clusters = Int[np.ndarray, "rows"]


class Estimate(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float
    count: int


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
    return _bootstrap(lambda rows: values[rows].mean(), clusters)


def brier(correct: Correct, confidence: Numbers, clusters: Clusters) -> Estimate:
    return _bootstrap(
        lambda rows: brier_score_loss(correct[rows], confidence[rows], pos_label=True), clusters
    )


def calibration_error(correct: Correct, confidence: Numbers, clusters: Clusters) -> Estimate:
    """The mean gap between accuracy and confidence, over bins of equal width weighted by their size."""
    edges = np.linspace(0, 1, BINS + 1)[1:-1]

    def error(rows: np.ndarray) -> float:
        accuracy, stated = calibration_curve(
            correct[rows], confidence[rows], pos_label=True, n_bins=BINS, strategy="uniform"
        )
        sizes = np.bincount(np.searchsorted(edges, confidence[rows]))
        return np.average(np.abs(accuracy - stated), weights=sizes[sizes > 0])

    return _bootstrap(error, clusters)


def auroc(correct: Correct, confidence: Numbers, clusters: Clusters) -> Estimate | None:
    """How often a right answer is more confident than a wrong one. `None` unless there are both."""

    def area(rows: np.ndarray) -> float:
        return roc_auc_score(correct[rows], confidence[rows]) if 0 < correct[rows].mean() < 1 else np.nan

    return _bootstrap(area, clusters) if 0 < correct.mean() < 1 else None


def _bootstrap(statistic: Callable[[np.ndarray], float], clusters: Clusters) -> Estimate:
    """Percentiles over resampled clusters, widened if need be to hold the estimate itself."""
    rows = np.arange(len(clusters))
    names, cluster = np.unique(clusters, return_inverse=True)
    rng = np.random.default_rng(0)
    value = float(statistic(rows))
    resampled = [
        statistic(
            rows.repeat(np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))[cluster])
        )
        for _ in range(_RESAMPLES)
    ]
    low, high = np.nanpercentile([value, *resampled], [2.5, 97.5])
    return Estimate(value, min(float(low), value), max(float(high), value), len(rows))
