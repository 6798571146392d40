"""The figures of a comparison: each method's scores over its seeds, and how they differ from the first's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from cbns.domains.data.splits import Split
from cbns.executors.errors import InputError
from cbns.inference.predictive.prediction import probability_of
from cbns.inference.scoring import metrics, weighted_scores
from cbns.inference.scoring.metrics import FEWEST_ERRORS, Clusters, Estimate
from cbns.inference.scoring.paired_bootstrap import Resampled
from cbns.inference.scoring.weighted_scores import Correct, Score
from cbns.results import Result
from cbns.runs.record import Run

BASELINES = ("majority", "question-only")
FEWEST_CLUSTERS = 10  # resampling fewer gives intervals that are far too narrow, and one gives a point


class Kind(NamedTuple):
    title: str
    form: str
    higher_is_better: bool
    needs_errors: bool = False


KINDS = {
    "accuracy": Kind("accuracy", ".2%", True),
    "log_score": Kind("log score", ".4f", True),
    "brier": Kind("Brier score", ".4f", False),
    "calibration_error": Kind("calibration error", ".4f", False, needs_errors=True),
    "auroc": Kind("AUROC", ".3f", True, needs_errors=True),
}


class Scored(NamedTuple):
    estimate: Estimate
    sd: float  # between seeds; NaN with one
    difference: Estimate | None  # from the first method


@dataclass(frozen=True)
class Row:
    """A method or a baseline. Counts are means over its runs."""

    seeds: int
    clusters: int
    errors: float
    abstained: float
    brier_of_constant: float
    scores: dict[str, Scored]  # those that are defined

    @property
    def inconclusive(self) -> bool:
        return self.errors < FEWEST_ERRORS or self.clusters < FEWEST_CLUSTERS


class _Run(NamedTuple):
    seed: int
    correct: Correct
    abstained: int
    scores: dict[str, Score]


def score_rows(methods: Mapping[str, Sequence[Result]], split: Split) -> dict[str, Row]:
    """Every result must have a prediction, and `split` an answer, for each question."""
    runs = {name: [_run(result) for result in results] for name, results in methods.items()}
    runs |= _baselines(methods, split)
    clusters = metrics.clusters_of(split.domain, split)
    resampled = {
        name: {
            kind: Resampled.of(
                [run.scores[kind] for run in of_method], [run.seed for run in of_method], clusters
            )
            for kind in of_method[0].scores
        }
        for name, of_method in runs.items()
    }
    first = next(iter(resampled.values()))
    return {name: _row(of_method, resampled[name], first, clusters) for name, of_method in runs.items()}


def _run(result: Result) -> _Run:
    answers, confidence = len(result.domain.answers), result.confidence
    truths = [truth or "" for truth in result._observed]
    correct = np.array(result.answer) == np.array(truths)
    probabilities = [
        probability_of(truth, prediction, answers) for truth, prediction in zip(truths, result, strict=True)
    ]
    scores = {
        "accuracy": weighted_scores.mean(correct.astype(float)),
        "log_score": weighted_scores.mean(np.log(probabilities)),
        "brier": weighted_scores.brier(correct, confidence),
        "calibration_error": weighted_scores.calibration_error(correct, confidence),
        "auroc": weighted_scores.auroc(correct, confidence),
    }
    return _Run(result._origin.training_seed, correct, int(result.abstain.sum()), scores)


def _baselines(methods: Mapping[str, Sequence[Result]], split: Split) -> dict[str, list[_Run]]:
    """Those of the first run that holds any."""
    fitted = next(
        (b for results in methods.values() for r in results if (b := r._origin.state.baselines)), None
    )
    if fitted is None:
        return {}
    truths = np.array([question.answer for question in split])
    right = [truths == guesses for guesses in fitted.answers(split.domain, split).values()]
    return {
        name: [_Run(0, correct, 0, {"accuracy": weighted_scores.mean(correct.astype(float))})]
        for name, correct in zip(BASELINES, right, strict=True)
    }


def _row(
    runs: Sequence[_Run], by_kind: Mapping[str, Resampled], first: Mapping[str, Resampled], clusters: Clusters
) -> Row:
    correct = np.array([run.correct for run in runs])
    scores = {}
    for kind, resampled in by_kind.items():
        if (estimate := resampled.estimate()) is None:
            continue
        if kind == "accuracy":  # near 100%, a bootstrap alone would claim certainty
            wilson = metrics.proportion(correct.ravel(), np.tile(clusters, len(runs)))
            estimate = replace(
                estimate, low=min(estimate.low, wilson.low), high=max(estimate.high, wilson.high)
            )
        values = [value for run in runs if not np.isnan(value := run.scores[kind].value)]
        sd = float(np.std(values, ddof=1)) if len(values) > 1 else np.nan
        scores[kind] = Scored(
            estimate, sd, None if by_kind is first else (resampled - first[kind]).estimate()
        )
    return Row(
        seeds=len(runs),
        clusters=int(clusters.max()) + 1,
        errors=float((~correct).sum(1).mean()),
        abstained=float(np.mean([run.abstained for run in runs])),
        brier_of_constant=float(correct.var(1).mean()),
        scores=scores,
    )


def elbo_table(methods: Mapping[str, Sequence[Run]]) -> pd.DataFrame:
    every = [(name, run) for name, runs in methods.items() for run in runs]
    first_name, first = every[0]
    for name, run in every:
        same = run.options.prior == first.options.prior and run.same_own_priors(first.own_priors)
        if not same and (
            improper := [one for one, its in ((first_name, first), (name, run)) if its.improper]
        ):
            raise _refusal(
                f"{first_name!r} and {name!r} have different priors, and that of {improper[0]!r} is "
                "improper, so its ELBO is defined only up to a constant"
            )
        if run.options.kl_weight != first.options.kl_weight:
            raise _refusal(f"{first_name!r} and {name!r} have different KL weights")
    for name, run in every:
        if not run.refit or run.refit.elbo is None or any(map(run.is_point, run.refit.chosen or run.layers)):
            raise _refusal(f"{name!r} has none, which needs a refit under a variational guide with noise")
    for name, runs in methods.items():
        if sorted(map(_target, runs)) != sorted(map(_target, methods[first_name])):
            raise _refusal(f"{first_name!r} and {name!r} are not refits of one model, with one seed and data")
    values = pd.Series([run.refit and run.refit.elbo for _, run in every], [name for name, _ in every])
    table = values.groupby(level=0, sort=False).agg(["mean", "std", "count"])
    return table.set_axis(["elbo", "sd", "seeds"], axis=1).rename_axis("method")


def _target(run: Run) -> str:
    assert run.refit and run.training
    examples = [layer.examples for layer in run.training.random_layers.values()]
    fit = (run.method, run.settings, run.training.options, run.training.supervision.fingerprint)
    data = run.refit.new_data and run.refit.new_data.fingerprint
    layers = sorted(run.refit.chosen or run.layers), list(run.refit.layers)
    return repr((fit, run.refit.fitted_with, run.refit.seed, examples, data, layers))


def _refusal(why: str) -> InputError:
    return InputError(f"the ELBOs cannot be compared: {why}. Compare held-out log scores instead")
