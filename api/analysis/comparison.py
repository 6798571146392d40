"""Several methods on the same questions: their scores, their differences, and what each was given."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbns.analysis import comparison_views as views
from cbns.analysis import pages, report
from cbns.analysis.comparison_scores import BASELINES, KINDS, Row, elbo_table, score_rows
from cbns.analysis.conditions import conditions_table
from cbns.analysis.plots import Figure
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.writing import sole_writer
from cbns.executors.errors import InputError
from cbns.results import Result


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` gives. It prints as tables.

    Scores are means over seeds, with 95% intervals. Differences are from the first method.
    """

    _results: dict[str, list[Result]]
    _summary: views.Summary

    def to_frame(self) -> pd.DataFrame:
        """A table of the scores, with one row for each method and baseline.

        Beside a score such as `accuracy` stand its interval (`accuracy_low`, `accuracy_high`), its spread
        over seeds (`accuracy_sd`) and its difference from the first method (`accuracy_difference`).

        Example:
            ```python
            frame = cbns.compare({"CBNS": result}).to_frame()
            print(frame[["accuracy", "accuracy_low", "accuracy_high"]])
            ```
        """
        rows = {name: _columns(name, row) for name, row in self._summary.rows.items()}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def conditions(self) -> pd.DataFrame:
        """A table of what each method was given, with a column for each. It shows whether they met fairly.

        Example:
            ```python
            print(cbns.compare({"CBNS": result}).conditions())
            ```
        """
        return pd.DataFrame(self._summary.conditions, index=list(self._results)).T

    def elbo(self) -> pd.DataFrame:
        """A table of the ELBOs, in nats, of refits of one model with other guides or proper priors.

        Each is a lower bound on the log evidence. Under one prior, the higher a guide's ELBO, the nearer it
        is to the posterior. Across priors the bounds' slack differs too, so trust held-out scores more.

        Example:
            ```python
            guides = ["mean-field", "low-rank"]
            refits = {guide: model.refit(data["train"], prior="normal", guide=guide) for guide in guides}
            print(cbns.compare({guide: refit.predict(data["val"]) for guide, refit in refits.items()}).elbo())
            ```
        """
        return elbo_table(
            {name: [result._origin.run for result in runs] for name, runs in self._results.items()}
        )

    def plot(self) -> Figure:
        """Draw the reliability, ROC and risk-coverage curves, with each method's seeds together.

        Example:
            ```python
            cbns.compare({"CBNS": result}).plot().savefig("curves.png")
            ```
        """
        return views.plot_all_curves(self._summary)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `report.html`, `table.csv` and a netCDF file of each run's draws.

        Args:
            folder: Where they go. It is made if need be.

        Returns:
            The path of `report.html`.

        Example:
            ```python
            page = cbns.compare({"CBNS": result}).save("report")
            ```
        """
        with sole_writer(path := Path(folder).expanduser()):
            return self._write(path)

    def _write(self, folder: Path) -> Path:
        return report.write(folder, self._summary, self._results, self.to_frame())

    def _repr_html_(self) -> str:
        return pages.render("comparison_cell", **views.tables(self._summary))

    def __repr__(self) -> str:
        return views.as_text(self._summary)


def compare(methods: Mapping[str, Result | Sequence[Result]]) -> Comparison:
    """Score several methods on the same questions, and show how they differ and what each was given.

    Only questions that have a true answer, and that every run could use, are scored.

    Args:
        methods: Under each method's name, one result, or a list with one for each seed. All must be of the
            same questions, in the same order. Differences are from the first method.

    Example:
        ```python
        baseline = cbns.MLE(data.domain).fit(data["train"], programs=42)
        print(cbns.compare({"CBNS": model.predict(data["val"]), "MLE": baseline.predict(data["val"])}))
        ```
    """
    if not isinstance(methods, Mapping) or not methods:
        raise InputError('compare takes results by name, as in compare({"CBNS": result, "Prob-NMN": other})')
    results = {str(name): _as_list(str(name), given) for name, given in methods.items()}
    (first_name, (first, *_)), *_ = results.items()
    split = first._origin.split
    for name, runs in results.items():
        for result in runs:
            _require_same_questions(first_name, split, name, result._origin.split)

    labelled = np.array([question.answer is not None for question in split], bool)
    if not labelled.any():
        raise InputError(f"{split.source}: the split has no answers to score against")
    every = [result for runs in results.values() for result in runs]
    usable = np.array([[answer is not None for answer in result.answer] for result in every]).all(0)
    if not (rows := np.flatnonzero(labelled & usable)).size:
        row = int(labelled.argmax())
        fault = next(result[row].reason for result in every if result[row].answer is None)
        raise InputError(
            f"none of the {labelled.sum():,} questions could be used by every run. The first: {fault}"
        )
    scored = {name: [result[rows] for result in runs] for name, runs in results.items()}
    unusable_answers = [question.unusable_answer for question in split if question.unusable_answer]
    summary = views.Summary(
        split=split[rows],
        without_answer=int((~labelled).sum()) - len(unusable_answers),
        unusable_answers=unusable_answers,
        unusable=int((labelled & ~usable).sum()),
        results=scored,
        rows=score_rows(scored, split[rows]),
        conditions=conditions_table({name: [r._origin for r in runs] for name, runs in results.items()}),
    )
    return Comparison(results, summary)


def _as_list(name: str, given: Result | Sequence[Result]) -> list[Result]:
    if name in BASELINES:
        raise InputError(f"{name!r} is the name of a baseline; give the method another")
    results: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not results or not all(isinstance(result, Result) for result in results):
        raise InputError(
            f"{name!r} must be what predict returns, or a list of those, not {type(given).__name__}"
        )
    return results


def _require_same_questions(first_name: str, first: Split, name: str, other: Split) -> None:
    who = f"the runs of {name!r}" if name == first_name else f"{first_name!r} and {name!r}"
    start = f"{who} answered different questions, so they cannot be compared"
    if not first.domain.matches(other.domain):
        raise InputError(f"{start}: the domains {first.domain.name!r} and {other.domain.name!r} differ")
    if len(first) != len(other):
        raise InputError(
            f"{start}: {len(first):,} from {first.source}, and {len(other):,} from {other.source}"
        )
    for row, (a, b) in enumerate(zip(first, other, strict=True)):
        if a is not b and (a.words, a.image, a.answer) != (b.words, b.image, b.answer):
            raise InputError(
                f"{start}: row {row} is {_described(a)} in one, and {_described(b)} in the other"
            )


def _described(question: Question) -> str:
    return f"{question.text!r} of image {question.image} (answer: {question.answer})"


def _columns(name: str, row: Row) -> dict[str, object]:
    """The scores come first, so that they are what a narrow display shows."""
    values: dict[str, object] = {}
    details: dict[str, float] = {}
    for kind in KINDS:
        estimate, sd, difference = row.scores.get(kind, (None, np.nan, None))
        values[kind] = estimate.value if estimate else np.nan
        details |= {f"{kind}_{end}": getattr(estimate, end, np.nan) for end in ("low", "high")}
        details |= {f"{kind}_sd": sd, f"{kind}_difference": getattr(difference, "value", np.nan)}
        details |= {f"{kind}_difference_{end}": getattr(difference, end, np.nan) for end in ("low", "high")}
    return values | {
        "errors": row.errors,
        "inconclusive": row.inconclusive and name not in BASELINES,
        "abstained": row.abstained,
        "seeds": row.seeds,
        "brier_of_constant": row.brier_of_constant,
        **details,
    }
