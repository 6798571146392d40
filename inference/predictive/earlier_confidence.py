"""How runs of formats 1 to 5 state and recalibrate a confidence. They keep doing so, and no new run does."""

from dataclasses import dataclass

from cbns.inference.predictive.calibration import ABSTAINED, NOT_SHOWN, Calibration
from cbns.inference.predictive.correctness import MOST_UNEXPRESSED, Signals
from cbns.inference.predictive.prediction import Prediction

_GUESS = 0.25


@dataclass(frozen=True)
class EarlierRule:
    """The answer's probability, at least halved whenever the model abstains."""

    least_p_valid: float

    def __call__(self, probability: float, signals: Signals) -> float:
        if signals.p_valid < (least := self.least_p_valid):
            fits, does_not = (1 - least) * signals.p_valid, least * (1 - signals.p_valid)
            probability *= fits / (fits + does_not)
        guessing = signals.unknown_words or signals.unfamiliar or signals.unexpressed > MOST_UNEXPRESSED
        return probability * (_GUESS if guessing else 1) * (1 - signals.unexpressed)


class EarlierCalibration(Calibration):
    """Its line and its thresholds are fitted on the answer's probability, and leave abstentions out."""

    @staticmethod
    def _learns_from(prediction: Prediction) -> float:
        return ABSTAINED if prediction.abstain else prediction.probabilities[prediction.answer or ""]

    def recalibrated(self, prediction: Prediction) -> Prediction:
        return prediction if prediction.abstain else super().recalibrated(prediction)

    @staticmethod
    def _believed(prediction: Prediction) -> float | None:
        guess = prediction.abstain and not (prediction.reason or "").endswith(NOT_SHOWN)
        return prediction.confidence if guess else None

    def _as_it_was(self, prediction: Prediction) -> Prediction:
        return prediction
