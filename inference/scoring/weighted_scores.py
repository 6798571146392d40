"""Each score as scikit-learn gives it, and as a function of how often each row is counted.

A bootstrap needs thousands of the second kind, where scikit-learn's checks would take most of the time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

BINS = 10

Correct = Bool[np.ndarray, "rows"]
Numbers = Float[np.ndarray, "rows"]
Counts = Int[np.ndarray, "rows"]


class Score(NamedTuple):
    value: float  # NaN where it is undefined
    weighted: Callable[[Counts], float]


def mean(values: Numbers) -> Score:
    return Score(float(values.mean()), lambda counts: counts @ values / counts.sum())


def brier(correct: Correct, confidence: Numbers) -> Score:
    value = brier_score_loss(correct, confidence, pos_label=True)
    return Score(float(value), mean((confidence - correct) ** 2).weighted)


def reliability(
    correct: Correct, confidence: Numbers
) -> tuple[Float[np.ndarray, "bins"], Float[np.ndarray, "bins"], Int[np.ndarray, "bins"]]:
    """The mean confidence, the accuracy and the size of each bin that is not empty."""
    accuracy, stated = calibration_curve(correct, confidence, pos_label=True, n_bins=BINS, strategy="uniform")
    sizes = np.bincount(_bins(confidence))
    return stated, accuracy, sizes[sizes > 0]


def calibration_error(correct: Correct, confidence: Numbers) -> Score:
    """The mean gap between accuracy and confidence, over bins of equal width weighted by their size."""
    stated, accuracy, sizes = reliability(correct, confidence)
    bins, gaps = _bins(confidence), correct - confidence
    return Score(
        float(np.average(np.abs(accuracy - stated), weights=sizes)),
        lambda counts: np.abs(np.bincount(bins, counts * gaps)).sum() / counts.sum(),
    )


def auroc(correct: Correct, confidence: Numbers) -> Score:
    """How often a right answer is more confident than a wrong one. Undefined unless there are both."""
    rank = np.unique(confidence, return_inverse=True)[1]

    def area(counts: Counts) -> float:
        right, wrong = np.bincount(rank, counts * correct), np.bincount(rank, counts * ~correct)
        pairs = right.sum() * wrong.sum()
        return right @ (wrong.cumsum() - wrong / 2) / pairs if pairs else np.nan

    return Score(float(roc_auc_score(correct, confidence)) if 0 < correct.mean() < 1 else np.nan, area)


def _bins(confidence: Numbers) -> Int[np.ndarray, "rows"]:
    return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence)
