"""What is said about one question."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float, Int

from cbns.executors.domain import Domain

INVALID = "invalid"


class Step(NamedTuple):
    operation: str
    # A set is a tuple of slots, an object a slot, and anything else a string. A failure is `INVALID`.
    result: tuple[int, ...] | int | str
    agreement: float  # the share of the draws of this program that got this result


class SeenObject(NamedTuple):
    slot: int
    attributes: dict[str, str]
    centre: tuple[float, float] | None  # in the pixels of the image as it was given


class PaperScores(NamedTuple):
    """What `paper_score` is made of."""

    program: float  # Eq. 10
    perception: float  # the geometric mean of `steps`
    steps: tuple[float | None, ...]  # Eq. 13, for each of the prediction's steps
    objects: tuple[dict[str, float], ...]  # Eq. 12, for each of its objects and each attribute
    attributes: dict[str, float]  # the least among the objects
    image: float  # their product


class Prediction(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """`program`, `steps` and `objects` come from one typical draw that gave this answer.

    If the question seldom makes sense, they come from a typical draw in which it did not.
    """

    question_index: int | str
    question: str
    image: str
    answer: str | None  # None if the image or the scene could not be used
    confidence: float
    p_valid: float | None
    abstain: bool
    reason: str | None
    program: str
    probabilities: dict[str, float] = {}  # of the answers that were drawn, given that the program runs
    steps: tuple[Step, ...] = ()
    objects: tuple[SeenObject, ...] = ()
    draws: Int[np.ndarray, "draws"] | None = None  # into `Domain.answers`; one past them where invalid
    paper_score: float | None = None  # CBNS's Eq. 14, which is no probability
    paper_scores: PaperScores | None = None

    def to_dict(self) -> dict[str, Any]:
        """Everything but the draws, ready for JSON."""
        fields = {name: value for name, value in msgspec.structs.asdict(self).items() if name != "draws"}
        fields["paper_scores"] = self.paper_scores and self.paper_scores._asdict()
        return fields | {name: [row._asdict() for row in fields[name]] for name in ("steps", "objects")}

    def __repr__(self) -> str:
        doubt = f", abstains: {self.reason}" if self.abstain else ""
        return f"<Prediction {self.answer!r} with confidence {self.confidence:.3f}{doubt}>"


def answer_table(domain: Domain, predictions: Sequence[Prediction]) -> Float[np.ndarray, "questions answers"]:
    """The answers that a prediction does not list share what is left."""
    table = np.array([[row.probabilities.get(a, np.nan) for a in domain.answers] for row in predictions])
    left = (1 - np.nansum(table, -1)) / np.maximum(np.isnan(table).sum(-1), 1)
    return np.where(np.isnan(table), left[:, None], table)
