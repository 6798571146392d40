"""CBNS's own scores (Eq. 9, 10 and 12 to 14). They say how steady the draws are, and are no probabilities.

All work in float64 from log probabilities, with the draws on the first axis, and all are finite.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cbns.executors.domain import Domain
from cbns.executors.programs import Program
from cbns.inference.predictive.prediction import Step

EVEN_SHARE = 0.5
_READERS = ("filter", "query", "alike", "odd", "all_same", "commonest", "kinds")  # of their input's objects
_CONCEPT_EXPONENT = 2.0
_TINY = torch.finfo(torch.float64).tiny
_NEVER = -1e6  # stands for the logarithm of 0

LogProbs = Float[Tensor, "draws *rows"]


def log_moments(log_probs: LogProbs) -> tuple[Float[Tensor, "*rows"], Float[Tensor, "*rows"]]:
    """Of the probabilities' mean, and of their variance with the divisor M, which may be minus infinity."""
    log_probs = log_probs.double().clamp(min=_NEVER)
    top = log_probs.amax(0)
    variance, mean = torch.var_mean((log_probs - top).exp(), 0, correction=0)
    return top + mean.log(), 2 * top + variance.log()


def log_calibrated_probability(log_probs: LogProbs, variance_floor: float) -> Float[Tensor, "*rows"]:
    """Eq. 9, mean / (variance + floor). Where no draws differ, it ranks as the mean does."""
    log_mean, log_variance = log_moments(log_probs)
    return log_mean - log_variance.logaddexp(log_variance.new_tensor(math.log(max(variance_floor, _TINY))))


def steadiness(log_probs: LogProbs, exponent: float) -> Float[Tensor, "*rows"]:
    """Eq. 10 and Eq. 12: (1 - variance / mean) ** exponent."""
    log_mean, log_variance = log_moments(log_probs)
    return (1 - (log_variance - log_mean).exp()).clamp(0, 1) ** exponent


def concept_scores(log_probs: Float[Tensor, "draws *objects values"]) -> Float[Tensor, "*objects values"]:
    """Eq. 12. Their mean over an attribute's values is that attribute's score for the object."""
    return steadiness(log_probs, _CONCEPT_EXPONENT)


def image_scores(domain: Domain, objects: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
    """Each attribute's least score among the objects, or 1 if there are none."""
    return {
        name: min((scores[name] for scores in objects.values()), default=1.0) for name in domain.attributes
    }


def step_scores(
    domain: Domain, program: Program, steps: Sequence[Step], objects: Mapping[int, Mapping[str, float]]
) -> list[float | None]:
    """Eq. 13, over the objects that a step looks at. None if it reads no attribute, or has no object."""
    scores: list[float | None] = []
    for step, token in enumerate(program[: len(steps)]):
        attribute = domain.attribute_of.get(token.argument or "", token.argument or "")
        given = steps[step - 1].result if token.operation in _READERS and step else ()
        if token.operation in ("find", "same"):
            given = tuple(objects)
        slots = (given,) if isinstance(given, int) else () if isinstance(given, str) else given
        scores.append(min((objects[slot][attribute] for slot in slots if slot in objects), default=None))
    return scores


def perception_score(steps: Sequence[float | None]) -> float:
    """The geometric mean in Eq. 14. It is 1 if no step has a score, as nothing was misread."""
    scores = [score for score in steps if score is not None]
    return math.prod(score ** (1 / len(scores)) for score in scores) if scores else 1.0


def answer_score(perception: float, program: float, perception_share: float) -> float:
    """Eq. 14, whose alpha is `perception_share`."""
    return perception**perception_share * program ** (1 - perception_share)


def tuned_share(
    perception: Float[np.ndarray, "questions"],
    program: Float[np.ndarray, "questions"],
    correct: Bool[np.ndarray, "questions"],
) -> float:
    """The share with the largest AUROC. Among equals, and without errors to go by, the nearest to even."""
    from sklearn.metrics import roc_auc_score  # slow to import

    if correct.all() or not correct.any():
        return EVEN_SHARE
    # Neither score is dropped: a model may make no error of one kind on the data that it was fitted on.
    shares = sorted((tenths / 10 for tenths in range(1, 10)), key=lambda share: abs(share - EVEN_SHARE))
    return max(shares, key=lambda a: round(roc_auc_score(correct, perception**a * program ** (1 - a)), 12))
