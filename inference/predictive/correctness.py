"""The model of correctness: from what the draws show to the probability that the answer is right."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Bool, Float

MOST_UNEXPRESSED = 0.25  # of the draws, for an answer that is no abstention
_SMALL_SHARE = 0.01  # keeps a logarithm finite
_CLEAR_SCENE = 0.1  # the spread with one object of a usual scene in doubt
_PRIOR_SCALE = 5.0  # of each weight


class Signals(NamedTuple):
    """What is known of an answer beside its share of the valid draws."""

    p_valid: float = 1.0
    unknown_words: float = 0.0  # their share of the question
    unexpressed: float = 0.0  # the share of the draws whose program says that no operation fits
    unfamiliar: bool = False  # the image, or anything else of which the posterior knows nothing
    program_spread: float = 0.0  # the share of the draws that lack the commonest program
    scene_spread: float = 0.0  # how much the drawn scenes differ in their numbers of each kind of object
    single_fit: bool = False  # so that no other component could disagree
    guessed: float = 0.0  # the share of all draws that give the answer, where a failed one gives its guess

    def doubts(self) -> list[float]:
        """Each is 0 when nothing is amiss. In the order of `Correctness`."""
        seldom_valid = -math.log((self.p_valid + _SMALL_SHARE) / (1 + _SMALL_SHARE))
        return [
            seldom_valid,
            # If the scene is in doubt, it may be what fails. If it is clear, the question's premise is false.
            seldom_valid / (1 + self.scene_spread / _CLEAR_SCENE),
            math.log1p(self.unknown_words / _SMALL_SHARE),
            math.log1p(self.unexpressed / _SMALL_SHARE),
            self.unfamiliar,
            self.program_spread,
            self.scene_spread,
            self.single_fit,
        ]


Rule = Callable[[float, Signals], float]


class Correctness(msgspec.Struct, frozen=True):
    """p(right) = p(answer) · sigmoid(trust - Σ weight · doubt).

    The second factor is the chance that the draws can be believed. A run stores its weights.
    """

    trust: float
    seldom_valid: float
    false_premise: float
    unknown_words: float
    unexpressed: float
    unfamiliar: float
    program_spread: float
    scene_spread: float
    single_fit: float

    def __call__(self, probability: float, signals: Signals) -> float:
        trust, *weights = msgspec.structs.astuple(self)
        doubt = sum(weight * one for weight, one in zip(weights, signals.doubts(), strict=True))
        return probability / (1 + math.exp(doubt - trust))

    @classmethod
    def fit(
        cls,
        probability: Float[np.ndarray, "answers"],
        signals: Sequence[Signals],
        correct: Bool[np.ndarray, "answers"],
        counts: Float[np.ndarray, "answers"] | float = 1.0,
    ) -> "Correctness":
        """The likeliest weights under a wide Gaussian prior. No doubt may raise a confidence.

        `counts` says how much each answer counts. One without a valid draw has no vote, and is left out.
        """
        from scipy.optimize import minimize  # slow to import
        from scipy.special import expit, log_expit

        counts = counts * np.array([one.p_valid > 0 for one in signals])
        inputs = np.array([[1, *(-doubt for doubt in one.doubts())] for one in signals])

        def loss(weights: Float[np.ndarray, "weights"]) -> tuple[float, Float[np.ndarray, "weights"]]:
            odds = inputs @ weights
            stated = probability * expit(odds)
            value = (counts * np.where(correct, log_expit(odds), np.log1p(-stated))).sum()
            slope = counts * expit(-odds) * np.where(correct, 1, -stated / (1 - stated))
            return weights @ weights / 2 / _PRIOR_SCALE**2 - value, weights / _PRIOR_SCALE**2 - slope @ inputs

        bounds = [(0, None)] * inputs.shape[1]
        return cls(*minimize(loss, np.ones(inputs.shape[1]), jac=True, bounds=bounds).x.tolist())


# From `python benchmarks/posterior.py correctness`.
CORRECTNESS = Correctness(4.15, 0.95, 0.08, 1.22, 0.31, 4.34, 0.52, 0.0, 0.47)
