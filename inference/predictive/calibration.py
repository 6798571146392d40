"""What a model's answers about held-out images show, and the decisions that follow from it."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from msgspec.structs import replace
from torch import Tensor

from cbns.domains.data.splits import Split
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.inference.predictive.guarantees import conformal_threshold, selective_threshold
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.prediction import Prediction, probability_of
from cbns.inference.stages.fitted_data import FittedData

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


def undo_platt(confidence: float, slope: float, intercept: float) -> float:
    return apply_platt(confidence, 1 / slope, -intercept / slope)


ABSTAINED = -1.0  # below every threshold
_ROUNDING = 1e-9  # of undoing Platt's line
NOT_SHOWN = "is not shown for answers of this confidence"

_log = logging.getLogger("cbns")


class CalibrationRecord(msgspec.Struct, frozen=True):
    """What `calibrate` was given and what it found, as `model.calibration` shows it.

    Attributes:
        images: The number of held-out images.
        questions: The number of questions about them.
        errors: How many of those were answered wrongly.
        draws: The draws for each question. Only predictions with as many are recalibrated.
        seed: The seed of those draws.
        gold_scenes: Whether the data's own scenes stood in for the images.
        slope: That of Platt's line, which maps a confidence's log odds to the recalibrated ones.
        intercept: That of the same line.

    Example:
        ```python
        record = model.calibrate(data["test"]).calibration
        print(record.errors / record.questions)
        ```
    """

    images: int
    questions: int
    errors: int
    draws: int
    seed: int
    gold_scenes: bool
    slope: float  # of Platt's line
    intercept: float

    def __repr__(self) -> str:
        return (
            f"Calibrated on {self.questions:,} questions about {self.images:,} held-out images, "
            f"of which {self.errors:,} were answered wrongly."
        )

    def misfit(self, draws: int, gold_scenes: bool) -> str | None:
        """Why it says nothing of predictions that are made in this way."""
        if (draws, gold_scenes) == (self.draws, self.gold_scenes):
            return None
        ours, theirs = (
            f"{count:,} draws on {'gold scenes' if gold else 'images'}"
            for count, gold in ((self.draws, self.gold_scenes), (draws, gold_scenes))
        )
        return f"the model was calibrated for {ours}, not for {theirs}"


class HeldOut(NamedTuple):
    image: Int[Tensor, "questions"]
    surprise: Float[Tensor, "questions"]  # at the true answer
    confidence: Float[Tensor, "questions"]  # before recalibration, or ABSTAINED
    correct: Bool[Tensor, "questions"]


@dataclass(frozen=True, eq=False)
class Calibration:
    record: CalibrationRecord
    held_out: HeldOut

    @classmethod
    def fit(
        cls, predictive: PosteriorPredictive, split: Split, gold_scenes: bool, fitted: FittedData | None
    ) -> "Calibration":
        split = _held_out(split[[question.answer is not None for question in split]], fitted)
        return cls.of(
            split, predictive.predict(split, gold_scenes), predictive.draws, predictive.seed, gold_scenes
        )

    @classmethod
    def of(
        cls, split: Split, predictions: Iterable[Prediction], draws: int, seed: int, gold_scenes: bool
    ) -> "Calibration":
        """From predictions that have not been recalibrated, of questions that all have an answer."""
        numbers: dict[str, int] = {}
        rows = [
            (
                numbers.setdefault(question.image, len(numbers)),
                _surprise(split.domain, prediction, question.answer or "", cls._believed(prediction)),
                cls._learns_from(prediction),
                prediction.answer == question.answer,
                prediction.abstain,
            )
            for question, prediction in zip(split, predictions, strict=True)
            if prediction.answer is not None
        ]
        if not rows:
            needs = "a scene" if gold_scenes else "an image"
            raise InputError(f"{split.source}: calibration needs questions with {needs} and an answer")
        image, surprise, confidence, correct, abstained = map(np.array, zip(*rows, strict=True))
        used = confidence != ABSTAINED
        record = CalibrationRecord(
            *(len(numbers), len(rows), int((~correct).sum()), draws, seed, bool(gold_scenes)),
            *fit_platt(confidence[used], correct[used]),
        )
        columns = image, surprise, np.where(abstained, ABSTAINED, confidence), correct
        return cls(record, HeldOut(*map(torch.from_numpy, columns)))

    def recalibrated(self, prediction: Prediction) -> Prediction:
        confidence = apply_platt(prediction.confidence, self.record.slope, self.record.intercept)
        return replace(prediction, confidence=confidence)

    def answer_sets(self, domain: Domain, coverage: float) -> Callable[[Prediction], tuple[str, ...]]:
        """Gives a prediction's set, with the likeliest answer first."""
        most = conformal_threshold(self.held_out.surprise.numpy(), self.held_out.image.numpy(), coverage)
        if math.isinf(most):
            raise InputError(
                f"a coverage of {100 * coverage:g}% is out of reach: "
                "too many held-out answers are not among the domain's"
            )

        def answer_set(prediction: Prediction) -> tuple[str, ...]:
            if prediction.answer is None:
                return tuple(domain.answers)
            stated = self._believed(self._as_it_was(prediction))
            surprise = {answer: _surprise(domain, prediction, answer, stated) for answer in domain.answers}
            return tuple(
                sorted((a for a in surprise if surprise[a] <= most + _ROUNDING), key=surprise.__getitem__)
            )

        return answer_set

    def selective(self, max_error: float) -> Callable[[Prediction], Prediction]:
        """Gives a prediction back, as an abstention if the bound on errors does not cover it."""
        image, _, confidence, correct = (column.numpy() for column in self.held_out)
        least = selective_threshold(confidence, correct, image, max_error)
        reason = f"an error rate under {100 * max_error:g}% {NOT_SHOWN}"
        if math.isinf(least):
            _log.warning(
                f"The {self.record.images:,} calibration images show an error rate under "
                f"{100 * max_error:g}% at no confidence, so every answer is an abstention."
            )

        def selected(prediction: Prediction) -> Prediction:
            stands = prediction.abstain or self._learns_from(self._as_it_was(prediction)) >= least
            return prediction if stands else replace(prediction, abstain=True, reason=reason)

        return selected

    @staticmethod
    def _learns_from(prediction: Prediction) -> float:
        return prediction.confidence

    @staticmethod
    def _believed(prediction: Prediction) -> float | None:
        """The confidence, if it says how far the draws are to be believed."""
        return prediction.confidence

    def _as_it_was(self, prediction: Prediction) -> Prediction:
        """Before Platt's line, which the held-out data chose and so cannot vouch for."""
        line = self.record.slope, self.record.intercept
        return replace(prediction, confidence=undo_platt(prediction.confidence, *line))


def required(calibration: Calibration | None, draws: int, gold_scenes: bool) -> Calibration:
    """For a guarantee, which holds only for predictions that are made as the held-out ones were."""
    if calibration is None:
        raise InputError(
            "the model is not calibrated; reserve images when it is fitted, with --calibration-images N "
            "or fit(calibration_images=N)"
        )
    if misfit := calibration.record.misfit(draws, gold_scenes):
        raise InputError(misfit)
    return calibration


def _held_out(split: Split, fitted: FittedData | None) -> Split:
    """A few copies of fitted images under other names are ordinary. Many mean the wrong split."""
    if fitted is None:
        _log.warning("This run does not record its images: make sure that it was not fitted on these.")
        return split
    known = fitted.has_image(split)
    if not (seen := len({question.image for question in split[known]})):
        return split
    if 2 * seen >= len({question.image for question in split}):
        raise InputError(
            f"{split.source}: the model was fitted on {seen:,} of these images; "
            "reserve some before fitting, with fit(calibration_images=N) or split.by_image(N)"
        )
    _log.warning(f"The calibration leaves out {seen:,} of its images, which the model was fitted on.")
    return split[~known]


def _surprise(domain: Domain, prediction: Prediction, answer: str, confidence: float | None) -> float:
    """The conformal score. It is least for the answer that was given, which is thus in every set."""
    if answer not in domain.answers:
        return math.inf
    if answer == prediction.answer:
        return 0.0
    # Draws can agree on a guess. So what a `confidence` takes from the answer is shared by all answers.
    answers = len(domain.answers)
    trust = (
        1.0
        if confidence is None
        else confidence / probability_of(prediction.answer or "", prediction, answers)
    )
    return 1 - trust * probability_of(answer, prediction, answers) - (1 - trust) / answers
