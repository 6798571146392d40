"""The model of correctness: from what the draws show to the probability that the answer is right."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Bool, Float

MOST_UNEXPRESSED = 0.25  # of the draws, for an answer that is no abstention
_SMALL_SHARE = 0.01  # keeps a logarithm finite
_CLEAR_SCENE = 0.1  # the spread with one object of a usual scene in doubt
_PRIOR_SCALE = 5.0  # of each weight
_FIRST_GUESS = (4.0, 1.0, 0.5, 2.0)  # of the last four weights
_LEAST_LIKELIHOOD = 1e-12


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
    """p(right) = sigmoid(trust - Σ weight · doubt) · (v · p(answer) + (1 - v) · s · guessed).

    The first factor is the chance that the draws can be believed. v is the chance that the valid ones are
    to be followed, and grows with their share. If they are not, s is the chance that the scene is to blame
    and not the question, and grows with its spread. The failed draws' guesses then count.

    A run stores its weights.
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
    # By default v is 1.
    vote_trust: float = 50.0
    vote_seldom_valid: float = 0.0
    blamed_spread: float = 1.0  # at which s is a half
    blame_steepness: float = 1.0

    def __call__(self, probability: float, signals: Signals) -> float:
        return float(_stated(np.array(msgspec.structs.astuple(self)), _columns([probability], [signals]))[0])

    @classmethod
    def fit(
        cls,
        probability: Float[np.ndarray, "answers"],
        signals: Sequence[Signals],
        correct: Bool[np.ndarray, "answers"],
        counts: Float[np.ndarray, "answers"] | float = 1.0,
        guesses: bool = True,
    ) -> "Correctness":
        """The likeliest weights under a wide Gaussian prior. None is negative.

        `counts` says how much each answer counts. Without `guesses` v stays 1, and an answer that has no
        valid draw is left out.
        """
        from scipy.optimize import minimize  # slow to import

        counts, columns = (
            counts * np.array([guesses or one.p_valid > 0 for one in signals]),
            _columns(probability, signals),
        )
        start = [*np.ones(1 + len(Signals().doubts())), *_FIRST_GUESS * guesses]

        def loss(weights: Float[np.ndarray, "weights"]) -> float:
            stated = _stated(np.array(msgspec.structs.astuple(cls(*weights))), columns)
            likelihood = np.where(correct, stated, 1 - stated).clip(min=_LEAST_LIKELIHOOD)
            return weights @ weights / 2 / _PRIOR_SCALE**2 - (counts * np.log(likelihood)).sum()

        return cls(*minimize(loss, start, bounds=[(0, None)] * len(start)).x.tolist())


def _columns(
    probability: Iterable[float], signals: Sequence[Signals]
) -> Float[np.ndarray, "columns answers"]:
    rows = zip(probability, signals, strict=True)
    return np.array([[chance, one.guessed, one.scene_spread, *one.doubts()] for chance, one in rows]).T


def _stated(
    weights: Float[np.ndarray, "weights"], columns: Float[np.ndarray, "columns answers"]
) -> Float[np.ndarray, "answers"]:
    trust, *of_doubts, vote_trust, vote_seldom_valid, half, steepness = weights
    (probability, guessed, spread), doubts = columns[:3], columns[3:]
    believed, followed = (
        np.exp(-np.logaddexp(0, -odds))
        for odds in (trust - np.array(of_doubts) @ doubts, vote_trust - vote_seldom_valid * doubts[0])
    )
    blamed = spread**steepness / (spread**steepness + half**steepness + _LEAST_LIKELIHOOD)
    return believed * (followed * probability + (1 - followed) * blamed * guessed)


# From `python benchmarks/posterior.py correctness`.
CORRECTNESS = Correctness(5.07, 0.0, 0.0, 1.4, 1.4, 6.16, 0.9, 2.71, 1.07, 5.6, 1.27, 0.42, 8.48)
