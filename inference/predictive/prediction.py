"""What is said about one question, and how counts of drawn answers become probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float, Int, Integer, Real

from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.models.parts import IMAGINARY_DRAWS

INVALID = "invalid"
LEAST_STATED = 1e-6  # of another system's probabilities, so that its log score is finite


class Step(NamedTuple):
    """One step of a program, as it ran.

    Attributes:
        operation: The step as a program prints it, such as `find[red]`.
        result: A tuple of slots for a set, one slot for an object, and otherwise a string. It is `"invalid"`
            if the step failed.
        agreement: The share of the draws of this program that got this result.
    """

    operation: str
    # A set is a tuple of slots, an object a slot, and anything else a string. A failure is `INVALID`.
    result: tuple[int, ...] | int | str
    agreement: float  # the share of the draws of this program that got this result


class SeenObject(NamedTuple):
    """One object that perception saw.

    Attributes:
        slot: The number by which a step's result names it.
        attributes: Its value for each attribute.
        centre: Its (x, y) in the pixels of the image as it was given, if that is known.
    """

    slot: int
    attributes: dict[str, str]
    centre: tuple[float, float] | None  # in the pixels of the image as it was given


class PaperScores(NamedTuple):
    """What `paper_score` is made of. The equations are those of the CBNS paper.

    Attributes:
        program: The program's score, by Eq. 10.
        perception: The geometric mean of `steps`.
        steps: Eq. 13, for each of the prediction's steps.
        objects: Eq. 12, for each of its objects and each attribute.
        attributes: For each attribute, the least score among the objects.
        image: The product of `attributes`.
    """

    program: float  # Eq. 10
    perception: float  # the geometric mean of `steps`
    steps: tuple[float | None, ...]  # Eq. 13, for each of the prediction's steps
    objects: tuple[dict[str, float], ...]  # Eq. 12, for each of its objects and each attribute
    attributes: dict[str, float]  # the least among the objects
    image: float  # their product


class Prediction(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """The answer to one question, with how far to trust it and how it was reached.

    `program`, `steps` and `objects` come from one typical draw that gave this answer. If the question seldom
    makes sense, they come from a typical draw in which it did not.

    Attributes:
        question_index: The question's `index` in its data.
        question: Its text.
        image: The name of its image.
        answer: The likeliest answer. It is None if the image or the scene could not be used.
        confidence: The probability that the answer is right.
        p_valid: The probability that the question makes sense for this image.
        abstain: Whether the answer is only a guess.
        reason: Why the model abstains, or None if it does not.
        program: The program in its printed form. It is empty for a method without programs.
        probabilities: Those of the answers that were drawn, given that the program runs.
        steps: Each `Step` of the program.
        objects: Each `SeenObject` of the scene.
        draws: Each draw's answer, as a position in `domain.answers`. One past the last means that the program
            did not run.
        paper_score: The CBNS paper's Eq. 14, which is no probability.
        paper_scores: What `paper_score` is made of.
        interval: For a count among `Boxes`, the least and the most of a 90% interval.
        boxes: Among `Boxes`, the (left, top, right, bottom) of each of `objects`, in the image's pixels. It
            is None for an object that the detector is thought to have missed.

    Example:
        ```python
        prediction = result[0]
        print(prediction.answer, prediction.confidence)
        for step in prediction.steps:
            print(step.operation, step.result)
        ```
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
    draws: Integer[np.ndarray, "draws"] | None = None  # into `Domain.answers`; one past them where invalid
    paper_score: float | None = None  # CBNS's Eq. 14, which is no probability
    paper_scores: PaperScores | None = None
    interval: tuple[int, int] | None = None
    boxes: tuple[tuple[float, float, float, float] | None, ...] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Everything but the draws, ready for JSON. `interval` and `boxes` are left out where there are none.

        Example:
            ```python
            print(json.dumps(result[0].to_dict()))
            ```
        """
        left_out = {"draws", *(name for name in ("interval", "boxes") if getattr(self, name) is None)}
        fields = {name: value for name, value in msgspec.structs.asdict(self).items() if name not in left_out}
        fields["paper_scores"] = self.paper_scores and self.paper_scores._asdict()
        return fields | {name: [row._asdict() for row in fields[name]] for name in ("steps", "objects")}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], draws: Integer[np.ndarray, "draws"] | None) -> "Prediction":
        """The reverse of `to_dict`."""

        def rows(named: Any, kind: Any) -> Any:
            return [named[name] for name in kind._fields]

        try:
            tuples = {
                name: [rows(row, kind) for row in fields[name]]
                for name, kind in (("steps", Step), ("objects", SeenObject))
            }
            scores = fields["paper_scores"] and rows(fields["paper_scores"], PaperScores)
            prediction = msgspec.convert({**fields, **tuples, "paper_scores": scores, "draws": None}, cls)
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise InputError(f"a prediction is malformed ({error})") from None
        return msgspec.structs.replace(prediction, draws=draws)

    def __repr__(self) -> str:
        doubt = f", abstains: {self.reason}" if self.abstain else ""
        return f"<Prediction {self.answer!r} with confidence {self.confidence:.3f}{doubt}>"


def answer_table(domain: Domain, predictions: Sequence[Prediction]) -> Float[np.ndarray, "questions answers"]:
    """The answers that a prediction does not list share what is left."""
    table = np.array([[row.probabilities.get(a, np.nan) for a in domain.answers] for row in predictions])
    left = (1 - np.nansum(table, -1)) / np.maximum(np.isnan(table).sum(-1), 1)
    return np.where(np.isnan(table), left[:, None], table)


def answer_counts(draws: Integer[np.ndarray, "draws"], answers: int) -> Int[np.ndarray, "answers"]:
    """Of the draws in which the program ran."""
    return np.bincount(draws, minlength=answers + 1)[:answers]


def answer_probabilities(
    counts: Real[np.ndarray, "answers"], imaginary: float = IMAGINARY_DRAWS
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
    left = (1 - sum(prediction.probabilities.values())) / max(answers - len(prediction.probabilities), 1)
    if prediction.draws is None:
        return max(left, LEAST_STATED)
    usual = float(answer_probabilities(answer_counts(prediction.draws, answers)).min())
    return left if 0 < left < 0.999 * usual and len(prediction.probabilities) < answers else usual
