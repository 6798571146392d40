"""The model of correctness: from what the draws show to the probability that the answer is right."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Bool, Float

MOST_UNEXPRESSED = 0.25  # of the draws, for an answer that is no abstention
_SMALL_SHARE = 0.01  # keeps a logarithm finite
_CLEAR_SCENE = 0.1  # the spread with one object of a usual scene in doubt
_USUAL_SURPRISE = 3.0  # nats: most questions have a word that is as unexpected
_PRIOR_SCALE = 1.0  # of each weight's logarithm
_FIRST_GUESS = {"vote_trust": 4.0, "vote_seldom_valid": 1.0, "blamed_spread": 0.5, "blame_steepness": 2.0}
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
    unexplained: float = 0.0  # the nats by which the answer's programs make the question's words less likely
    surprise: float = 0.0  # in nats, at the word that those programs least expect
    unlike_words: float = 0.0  # how far the words that have stand-ins are from them
    ambiguous: float = (
        0.0  # the share of the answer's draws in which "the" had several objects to choose from
    )
    unknown_objects: float = 0.0  # the chance of one, times the share of the draws that lack the answer
    misframed: float = 0.0  # the chance that the image was seen at the wrong scale
    chance: float = 0.0  # that a blind guess of the answer's type is right

    def doubts(self) -> list[float]:
        """Each is 0 when nothing is amiss. In the order of their weights in `Correctness`."""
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
            math.log1p(self.unexplained**2),
            math.log1p(max(self.surprise - _USUAL_SURPRISE, 0)),
            self.unlike_words,
            self.ambiguous,
            math.log1p(self.unknown_objects / _CLEAR_SCENE),
            self.misframed,
        ]


Rule = Callable[[float, Signals], float]


class Correctness(msgspec.Struct, frozen=True):
    """p(right) = sigmoid(trust - Σ weight · doubt) · (v · p(answer) + (1 - v) · s · guessed).

    The first factor is the chance that the draws can be believed. v is the chance that the valid ones are
    to be followed, and grows with their share. If they are not, s is the chance that the scene is to blame
    and not the question, and grows with its spread. The failed draws' guesses then count. Where the draws are
    not believed, or the question is unexpressed, the guess is still right with `luck` times the chance
    of a blind one.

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
    # Of the doubts that only some parts can raise.
    unexplained: float = 0.0
    surprise: float = 0.0
    unlike_words: float = 0.0
    ambiguous: float = 0.0
    unknown_objects: float = 0.0
    misframed: float = 0.0
    luck: float = 0.0

    def __call__(self, probability: float, signals: Signals) -> float:
        return float(_stated(np.array(msgspec.structs.astuple(self)), _columns([probability], [signals]))[0])

    @classmethod
    def fit(
        cls,
        probability: Float[np.ndarray, "answers"],
        signals: Sequence[Signals],
        correct: Bool[np.ndarray, "answers"],
        counts: Float[np.ndarray, "answers"] | float = 1.0,
    ) -> "Correctness":
        """The likeliest weights under a log-normal prior, by which every doubt counts for something.

        `counts` says how much each answer counts.
        """
        from scipy.optimize import minimize  # slow to import

        columns, names = _columns(probability, signals), cls.__struct_fields__
        start = [_FIRST_GUESS.get(name, 4.0 if name == "trust" else 0.5) for name in names]

        def loss(weights: Float[np.ndarray, "weights"]) -> float:
            stated = _stated(weights, columns)
            likelihood = np.where(correct, stated, 1 - stated).clip(min=_LEAST_LIKELIHOOD)
            return (
                np.square(np.log(weights)).sum() / 2 / _PRIOR_SCALE**2 - (counts * np.log(likelihood)).sum()
            )

        bounds = [(_SMALL_SHARE, 1 if name == "luck" else None) for name in names]
        return cls(*minimize(loss, start, bounds=bounds).x.round(2).tolist())


_GROUPS = [
    Correctness.__struct_fields__.index(name)
    for name in ("seldom_valid", "vote_trust", "unexplained", "luck")
]


def _columns(
    probability: Iterable[float], signals: Sequence[Signals]
) -> Float[np.ndarray, "columns answers"]:
    rows = zip(probability, signals, strict=True)
    return np.array([[p, s.guessed, s.scene_spread, s.unexpressed, s.chance, *s.doubts()] for p, s in rows]).T


def _stated(
    weights: Float[np.ndarray, "weights"], columns: Float[np.ndarray, "columns answers"]
) -> Float[np.ndarray, "answers"]:
    groups = (weights[start:end] for start, end in pairwise((0, *_GROUPS, None)))
    [trust], first, (vote_trust, vote_seldom_valid, half, steepness), more, [luck] = groups
    (probability, guessed, spread, unexpressed, chance), doubts = columns[:5], columns[5:]
    believed, followed = (
        np.exp(-np.logaddexp(0, -odds))
        for odds in (
            trust - np.concatenate([first, more]) @ doubts,
            vote_trust - vote_seldom_valid * doubts[0],
        )
    )
    blamed = spread**steepness / (spread**steepness + half**steepness + _LEAST_LIKELIHOOD)
    reasoned = believed * (followed * probability + (1 - followed) * blamed * guessed)
    return reasoned + (1 - reasoned) * np.maximum(1 - believed, unexpressed) * luck * chance


# From `benchmarks/posterior.py correctness`, and the second line from `benchmarks/shipped_correctness.py`.
CORRECTNESS = Correctness(
    *(5.07, 0.0, 0.0, 1.4, 1.4, 6.16, 0.9, 2.71, 1.07, 5.6, 1.27, 0.42, 8.48),
    *(0.39, 0.81, 0.63, 1.62, 0.56, 0.93),
)
