"""Platt's recalibration: a straight line from the log odds that a model states to those that it earns."""

import numpy as np
from jaxtyping import Bool, Float

_NO_CHANGE = np.array([1.0, 0.0])
_LEAST_SLOPE = 0.05  # above 0, so that answers keep their order


def fit_platt(
    confidence: Float[np.ndarray, "rows"], correct: Bool[np.ndarray, "rows"]
) -> tuple[float, float]:
    """The likeliest slope and intercept under a unit Gaussian prior around no change.

    Without the prior, held-out data with no errors would make every answer certain.
    """
    from scipy.optimize import minimize  # slow to import
    from scipy.special import expit, log_expit, logit

    inputs = np.stack([logit(confidence), np.ones(len(confidence))], -1) * np.where(correct, 1, -1)[:, None]

    def loss(line: Float[np.ndarray, "2"]) -> tuple[float, Float[np.ndarray, "2"]]:
        margins, change = inputs @ line, line - _NO_CHANGE
        return change @ change / 2 - log_expit(margins).sum(), change - expit(-margins) @ inputs

    slope, intercept = minimize(loss, _NO_CHANGE, jac=True, bounds=[(_LEAST_SLOPE, None), (None, None)]).x
    return float(slope), float(intercept)


def apply_platt(confidence: float, slope: float, intercept: float) -> float:
    from scipy.special import expit, logit

    return float(expit(slope * logit(confidence) + intercept))
