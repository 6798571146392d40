"""Thresholds with finite-sample guarantees, from held-out questions that come several to an image."""

import math
from numbers import Real

import numpy as np
from jaxtyping import Bool, Float, Int

from cbns.executors.errors import InputError

FAILURE_CHANCE = 0.05  # that the held-out images mislead, and the error rate is above its bound
# Fixed before any data is seen. Each more would cost images, as they share the chance of failure.
THRESHOLDS = (0.0, 0.7, 0.9, 0.97, 0.99)
_CHANCE_EACH = FAILURE_CHANCE / len(THRESHOLDS)
_ROUNDING = 1e-9


def conformal_threshold(
    scores: Float[np.ndarray, "questions"], images: Int[np.ndarray, "questions"], coverage: float
) -> float:
    """A random question about a new image scores no more than this, with a chance of at least `coverage`.

    Hierarchical conformal prediction: each of K images has the weight 1/(K + 1), which its questions share,
    and the new image's weight stands at infinity.
    """
    _require_share("coverage", coverage)
    _, image, sizes = np.unique(images, return_inverse=True, return_counts=True)
    needed = math.ceil(coverage / (1 - coverage) - _ROUNDING)
    _require_images(f"a coverage of {100 * coverage:g}%", needed, len(sizes))
    order = np.argsort(scores)
    enough = np.cumsum(1 / sizes[image[order]]) >= coverage * (len(sizes) + 1) - _ROUNDING
    return float(scores[order[enough.argmax() if enough.any() else -1]])


def selective_threshold(
    confidence: Float[np.ndarray, "questions"],
    correct: Bool[np.ndarray, "questions"],
    images: Int[np.ndarray, "questions"],
    max_error: float,
) -> float:
    """The least of `THRESHOLDS` from which answers are shown to be wrong at most so often, or infinity.

    One question is drawn for each image, so that errors are binomial. Each threshold gets a Clopper-Pearson
    bound, with Bonferroni's share of `FAILURE_CHANCE`.
    """
    from scipy.stats import beta  # slow to import

    _require_share("max_error", max_error)
    shuffled = np.random.default_rng(0).permutation(len(images))
    rows = shuffled[np.unique(images[shuffled], return_index=True)[1]]
    needed = math.ceil(math.log(_CHANCE_EACH) / math.log1p(-max_error))  # if none is wrong
    _require_images(f"an error rate under {100 * max_error:g}%", needed, len(rows))
    for threshold in THRESHOLDS:
        answered = correct[rows][confidence[rows] >= threshold]
        right, wrong = answered.sum(), (~answered).sum()
        if right and beta.ppf(1 - _CHANCE_EACH, wrong + 1, right) <= max_error:
            return threshold
    return math.inf


def _require_share(name: str, value: float) -> None:
    if not isinstance(value, Real) or not 0 < value < 1:
        raise InputError(f"{name} must be above 0 and below 1, not {value!r}")


def _require_images(promise: str, needed: int, present: int) -> None:
    if present < needed:
        raise InputError(
            f"{promise} needs at least {needed:,} calibration images, but the model has {present:,}"
        )
