"""From counts of drawn answers to probabilities, a confidence, and the choice to abstain."""

import numpy as np
from jaxtyping import Float, Int

LOW_P_VALID = 0.2  # below this, the question is taken to make no sense for the image
UNRESOLVED_DISCOUNT = 0.25  # the parser is guessing, and the posterior knows nothing of that


def answer_counts(draws: Int[np.ndarray, "draws"], answers: int) -> Int[np.ndarray, "answers"]:
    """Of the draws in which the program ran."""
    return np.bincount(draws, minlength=answers + 1)[:answers]


def answer_probabilities(counts: Int[np.ndarray, "answers"]) -> Float[np.ndarray, "answers"]:
    """The posterior predictive given that the program runs.

    One imaginary draw is spread evenly over the answers, so n valid draws never give more than about
    n / (n + 1), and no answer has probability 0.
    """
    return (counts + 1 / len(counts)) / (counts.sum() + 1)


def confidence(probability: float, p_valid: float, unresolved: bool) -> float:
    """The answer's probability, discounted whenever the model abstains."""
    return (
        probability * (p_valid if p_valid < LOW_P_VALID else 1) * (UNRESOLVED_DISCOUNT if unresolved else 1)
    )
