"""Which prior and guide predict unseen questions best."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from msgspec.structs import asdict

from cbns.analysis.comparison_scores import FEWEST_CLUSTERS, elbo_table
from cbns.domains.data.splits import Question, Split
from cbns.executors.errors import InputError, located
from cbns.inference.layer_choices import GuideChoice, PriorChoice, label, per_layer, several
from cbns.inference.predictive.prediction import probability_of
from cbns.inference.scoring import metrics
from cbns.refitting import refit_data

if TYPE_CHECKING:
    from cbns.estimator import Estimator

_log = logging.getLogger("cbns")


@dataclass(frozen=True, repr=False, eq=False)
class Ranking:
    """What `rank` gives. It prints as a table, with the best candidate first.

    Attributes:
        models: Each candidate's refit, by its name. With `folds`, it is that of the last fold.

    Example:
        ```python
        ranking = model.rank(data["train"], priors=["normal", "laplace"], held_out=data["val"])
        chosen = ranking.models[ranking.best]
        ```
    """

    models: Mapping[str, Any]
    _table: pd.DataFrame
    _headline: str

    @property
    def best(self) -> str:
        """The name of the candidate with the highest log score."""
        return str(self._table.index[0])

    def to_frame(self) -> pd.DataFrame:
        """A table with one row for each candidate.

        `difference` is from the best log score, with a paired 95% interval from `low` to `high`. The
        `verdict` is `"worse"` only if that interval lies below 0. `elbo` is NaN where it cannot be compared.

        Example:
            ```python
            print(model.rank(data["train"], priors=["normal", "laplace"], held_out=data["val"]).to_frame())
            ```
        """
        return self._table.copy()

    def _repr_html_(self) -> str:
        return f"<p>{self._headline}</p>{self._table.to_html(float_format='{:.3f}'.format, na_rep='')}"

    def __repr__(self) -> str:
        table = self._table.rename_axis(None).to_string(float_format="{:.3f}".format, na_rep="")
        return f"{fill(self._headline, 100)}\n\n{table}"


def named_candidates(
    candidates: Mapping[str, Mapping[str, Any]] | None,
    priors: Iterable[PriorChoice],
    guides: Iterable[GuideChoice],
    options: Mapping[str, Any],
) -> dict[str, dict[str, Any]]:
    if not isinstance(candidates, Mapping | None) or not all(
        isinstance(one, Mapping) for one in (candidates or {}).values()
    ):
        raise InputError("candidates is a dictionary such as {'wide': {'prior': 'normal:scale=1'}}")
    named = [(str(name), dict(one)) for name, one in (candidates or {}).items()]
    kinds = {kind: some for kind, given in (("prior", priors), ("guide", guides)) if (some := several(given))}
    for pair in product(*kinds.values()) if kinds else ():
        named.append((", ".join(map(label, pair)), dict(zip(kinds, pair, strict=True))))
    if len(dict(named)) < max(len(named), 2):
        raise InputError("rank needs at least two candidates, each with its own name")
    return {name: {**options, **one} for name, one in named}


def rank(
    model: "Estimator",
    split: Split,
    candidates: Mapping[str, Mapping[str, Any]],
    held_out: Split | None,
    folds: int | None,
    asking: Mapping[str, Any],
) -> Ranking:
    if (held_out is None) == (folds is None):
        raise InputError("rank needs either held_out=, a split that the model has not seen, or folds=")
    for some in (split, split if held_out is None else held_out):
        model._check(some)
    if model._state.training is None:
        raise InputError("only a model that was trained by fit can be refitted")
    for name, one in candidates.items():  # so that no work is done before a mistake is found
        with located(name):
            for kind in ("prior", "guide"):
                per_layer(model._layers(), kind, one.get(kind))
    if held_out is not None and not any(question.answer for question in held_out):
        raise InputError(f"{held_out.source}: the split has no answers to score against")
    if held_out and model._state.fitted and 2 * model._state.fitted.has_image(held_out).sum() > len(held_out):
        _log.warning("The model has learned from most of the held-out images, so their scores are too good.")

    rounds = [(model, split, held_out)] if held_out else _folds(model, split, folds, asking["seed"])
    scored, refits = list[Question](), dict[str, Any]()
    scores: dict[str, list[tuple[float, bool]]] = {name: [] for name in candidates}
    for start, learned, unseen in rounds:
        unseen = unseen[[question.answer is not None for question in unseen]]
        for name, options in candidates.items():
            with located(name):
                refits[name] = start.refit(learned, **options)
            pairs = [
                (q, one)
                for q, one in zip(unseen, refits[name].stream(unseen, **asking), strict=True)
                if one.answer
            ]
            answers = len(model.domain.answers)
            scores[name] += [
                (np.log(probability_of(q.answer or "", one, answers)), one.answer == q.answer)
                for q, one in pairs
            ]
        scored += [question for question, _ in pairs]
    if not scored:
        raise InputError("none of the held-out questions has both an answer and an image")
    table = _table(scores, metrics.clusters_of(split.domain, scored))
    table["elbo"] = pd.Series(_elbos(refits) if held_out else {}, dtype=float)
    how = "held-out questions" if held_out else f"questions in {folds} folds"
    return Ranking(
        refits,
        table,
        f"Log scores of {len(scored):,} {how}. Differences are from the best, with paired 95% intervals.",
    )


def _folds(
    model: "Estimator", split: Split, folds: Any, seed: int
) -> Iterator[tuple["Estimator", Split, Split]]:
    """Feature networks that have seen a fold would flatter every candidate, so those are fitted again too."""
    images = list(dict.fromkeys(question.image for question in split))
    if not isinstance(folds, Integral) or not 2 <= int(folds) <= len(images):
        raise InputError(f"folds must be a whole number from 2 to the {len(images):,} images, not {folds!r}")
    training, fitted = model._state.training, model._state.fitted
    assert training is not None
    source = refit_data(model, split)[2]
    seen = source != "new" or bool(fitted and 2 * fitted.has_image(split).sum() > len(split))
    if seen and model._state.refit and source != "fit":
        raise InputError("a refit has learned from these images; rank with the model from before that refit")
    fold_of = dict(
        zip(images, np.random.default_rng(seed).permutation(len(images)) % int(folds), strict=True)
    )
    for fold in range(int(folds)):
        inside, start = np.array([fold_of[question.image] == fold for question in split]), model
        if seen:
            options = asdict(training.options) | {"calibration_images": None}
            start = copy.copy(model).fit(
                split[~inside], **{n: v for n, v in options.items() if v is not None}
            )
        yield start, split[~inside], split[inside]


def _table(scores: Mapping[str, list[tuple[float, bool]]], clusters: metrics.Clusters) -> pd.DataFrame:
    columns = {name: np.array(rows, float).T for name, rows in scores.items()}
    order, rows = sorted(columns, key=lambda name: -columns[name][0].mean()), {}
    for name in order:
        log_scores, right = columns[name]
        gap = metrics.mean(log_scores - columns[order[0]][0], clusters)
        worse = gap.high < 0 and clusters.max() + 1 >= FEWEST_CLUSTERS
        verdict = "best" if name == order[0] else "worse" if worse else "inconclusive"
        rows[name] = (log_scores.mean(), gap.value, gap.low, gap.high, verdict, right.mean())
    names = ["log_score", "difference", "low", "high", "verdict", "accuracy"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=names).rename_axis("candidate")


def _elbos(refits: Mapping[str, Any]) -> dict[str, float]:
    """Of the largest group of candidates whose ELBOs can be compared with one another."""
    runs = {name: [refit._record()] for name, refit in refits.items()}

    def comparable(first: str, other: str) -> bool:
        try:
            elbo_table({first: runs[first], other: runs[other]})
        except InputError:
            return False
        return True

    group = max(([other for other in runs if comparable(first, other)] for first in runs), key=len)
    return {name: runs[name][0].refit.elbo for name in group} if len(group) > 1 else {}
