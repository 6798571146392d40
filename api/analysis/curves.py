"""How well confidences tell right answers from wrong ones, as three curves."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from cbns.analysis.plots import Figure
from cbns.executors.errors import InputError
from cbns.inference.scoring.weighted_scores import Correct, Numbers, reliability
from cbns.results import Result

_GUIDE_LINE = {"color": "0.7", "linewidth": 1, "linestyle": ":", "zorder": 0}
_FEWEST_ON_THE_LINE = 10  # a smaller bin is mostly noise, and gets only its dot
_DASHES = ("-", "--", "-.")  # for when the ten colours are used up


class Curves(NamedTuple):
    """Three tables that show how well confidences tell right answers from wrong ones.

    An abstention counts by its best guess.

    Attributes:
        reliability: The mean `confidence`, the `accuracy` and the number of `questions` in each bin.
        roc: The shares of wrong and of right answers from each `threshold` up, as `false_positive_rate` and
            `true_positive_rate`. It is empty unless there are both.
        risk_coverage: The share of answers from each `threshold` up, as `coverage`, and the error rate among
            them, as `risk`.

    Example:
        ```python
        reliability, roc, risk_coverage = result.curves()
        ```
    """

    reliability: pd.DataFrame  # confidence, accuracy and questions, for each bin
    roc: pd.DataFrame  # the shares of wrong and of right answers from each threshold up; empty without both
    risk_coverage: pd.DataFrame  # the share answered from each threshold up, and the errors among them


def curves_of(results: Sequence[Result]) -> Curves:
    """Of all their answers together."""
    scored = [
        (prediction.answer == truth, prediction.confidence)
        for result in results
        for prediction, truth in zip(result, result._observed, strict=True)
        if prediction.answer and truth
    ]
    if not scored:
        raise InputError("the curves need questions that have both a prediction and a true answer")
    correct, confidence = map(np.array, zip(*scored, strict=True))
    roc = roc_curve(correct, confidence, pos_label=True) if 0 < correct.mean() < 1 else [np.empty(0)] * 3
    return Curves(
        _frame(("confidence", "accuracy", "questions"), reliability(correct, confidence)),
        _frame(("false_positive_rate", "true_positive_rate", "threshold"), roc),
        _risk_coverage(correct, confidence),
    )


def plot_curves(named: Mapping[str, Curves]) -> Figure:
    figure = Figure(11, 3.6 + 0.25 * (len(named) > 1) * -(-len(named) // 4))
    left, middle, right = figure.subplots(1, 3)
    for number, (bins, roc, risk) in enumerate(named.values()):
        style = {"color": f"C{number}", "linestyle": _DASHES[number // 10 % len(_DASHES)]}
        joined = bins[bins.questions >= _FEWEST_ON_THE_LINE]
        left.plot(joined.confidence, joined.accuracy, linewidth=1, **style)
        areas = 8 + 150 * np.sqrt(bins.questions / bins.questions.sum())
        left.scatter(bins.confidence, bins.accuracy, areas, color=style["color"], alpha=0.7, clip_on=False)
        middle.plot(roc.false_positive_rate, roc.true_positive_rate, **style)
        right.plot([0, *risk.coverage], [risk.risk[0], *risk.risk], clip_on=False, **style)
    for axes in (left, middle):
        axes.plot([0, 1], [0, 1], **_GUIDE_LINE)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if all(curves.roc.empty for curves in named.values()):
        middle.text(0.5, 0.5, "needs both right\nand wrong answers", ha="center", backgroundcolor="white")
    left.set(title="Reliability", xlabel="confidence (larger dots hold more)", ylabel="accuracy")
    middle.set(title="ROC", xlabel="wrong answers kept", ylabel="right answers kept")
    right.set(title="Risk and coverage", xlabel="share answered, surest first", ylabel="errors among them")
    right.set(xlim=(0, 1), ylim=(0, max(right.get_ylim()[1], 0.01)))
    if any(named):
        figure.legend(right.lines, named, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _risk_coverage(correct: Correct, confidence: Numbers) -> pd.DataFrame:
    """Answers of equal confidence come and go together."""
    negated, level = np.unique(-confidence, return_inverse=True)
    answered, wrong = np.bincount(level).cumsum(), np.bincount(level, ~correct).cumsum()
    return _frame(("coverage", "risk", "threshold"), (answered / len(correct), wrong / answered, -negated))


def _frame(names: Sequence[str], columns: Sequence[np.ndarray]) -> pd.DataFrame:
    return pd.DataFrame(dict(zip(names, columns, strict=True)))
