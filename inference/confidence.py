"""From counts of drawn answers to probabilities, a confidence, and the choice to abstain."""

import numpy as np
from jaxtyping import Float, Int

from cbns.inference.prediction import Prediction
from cbns.models.parts import IMAGINARY_DRAWS, LOW_P_VALID

_UNRESOLVED_DISCOUNT = 0.25  # the parser is guessing, and the posterior knows nothing of that


def answer_counts(draws: Int[np.ndarray, "draws"], answers: int) -> Int[np.ndarray, "answers"]:
    """Of the draws in which the program ran."""
    return np.bincount(draws, minlength=answers + 1)[:answers]


def answer_probabilities(
    counts: Int[np.ndarray, "answers"], imaginary: float = IMAGINARY_DRAWS
) -> Float[np.ndarray, "answers"]:
    """The posterior predictive given that the program runs.

    The `imaginary` draws are spread evenly over the answers, so that few valid draws never give certainty,
    and no answer has probability 0.
    """
    imaginary = max(imaginary, 1e-6)
    return (counts + imaginary / len(counts)) / (counts.sum() + imaginary)


def probability_of(answer: str, prediction: Prediction, answers: int) -> float:
    """An answer that was never drawn, or is outside the domain, has that of the least likely one."""
    if answer in prediction.probabilities:
        return prediction.probabilities[answer]
    assert prediction.draws is not None
    left = (1 - sum(prediction.probabilities.values())) / max(answers - len(prediction.probabilities), 1)
    usual = float(answer_probabilities(answer_counts(prediction.draws, answers)).min())
    return left if 0 < left < 0.999 * usual and len(prediction.probabilities) < answers else usual


def confidence(probability: float, p_valid: float, unresolved: bool, least: float = LOW_P_VALID) -> float:
    """The answer's probability, at least halved whenever the model abstains."""
    if p_valid < least:
        fits, does_not = (1 - least) * p_valid, least * (1 - p_valid)
        probability *= fits / (fits + does_not)
    return probability * (_UNRESOLVED_DISCOUNT if unresolved else 1)
