"""Prior and posterior predictive checks: does data that the model makes look like the real data?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cbns.analysis import pages
from cbns.analysis.check_statistics import LEVEL, Check, Frequencies, Skipped, statistics
from cbns.analysis.plots import Figure
from cbns.domains.data.splits import Split
from cbns.executors.errors import InputError
from cbns.inference.predictive.batches import usable_rows
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.replicates import prior_weights, replicate

FEWEST_DRAWS = round(2 / LEVEL)  # with fewer, no two-sided check could fail
_COLUMNS, _MOST_ANSWERS, _BINS = 3, 12, 30
_MODEL, _DATA, _FAILED = "#4c78a8", "black", "#d1432f"


@dataclass(frozen=True, repr=False, eq=False)
class Checks(Mapping[str, Check]):
    """What `posterior_check` and `prior_check` give: a `Check` under each name, as in a dictionary.

    Attributes:
        skipped: For each check that could not be made, the reason.

    Example:
        ```python
        for name, check in model.posterior_check(data["val"]).items():
            print(name, check.observed, check.tail_probability)
        ```
    """

    _checks: dict[str, Check]
    _title: str
    skipped: dict[str, str]  # why each could not be made

    @property
    def failed(self) -> list[str]:
        """The names of the checks that fail."""
        return [name for name, check in self.items() if check.fails]

    def to_frame(self) -> pd.DataFrame:
        """A table with one row for each check.

        `replicated` is the mean of the replicates, and 95% of them lie from `low` to `high`.

        Example:
            ```python
            print(model.posterior_check(data["val"]).to_frame())
            ```
        """
        rows = {
            name: (
                check.observed,
                check.replicated.mean(),
                *_interval(check.replicated),
                check.tail_probability,
                check.fails,
            )
            for name, check in self.items()
        }
        columns = ["observed", "replicated", "low", "high", "tail_probability", "fails"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("check")

    def plot(self) -> Figure:
        """Draw a panel for each check, with the real data in black and the replicates in blue.

        Example:
            ```python
            model.posterior_check(data["val"]).plot().savefig("checks.png")
            ```
        """
        columns = min(_COLUMNS, len(self))
        rows = -(-len(self) // columns)
        figure = Figure(3.7 * columns, 2.5 * rows + 0.3)
        for number, check in enumerate(self.values(), 1):
            axes = figure.add_subplot(rows, columns, number)
            _plot_frequencies(axes, check.frequencies) if check.frequencies else _plot_statistic(axes, check)
            verdict = f"tail probability {check.tail_probability:.3g}{': fails' if check.fails else ''}"
            axes.set_title(f"{check.name}\n{verdict}", fontsize=10, color=_FAILED if check.fails else _DATA)
            axes.spines[["top", "right"]].set_visible(False)
        figure.supxlabel("black: observed    blue: replicated", fontsize=9)
        return figure

    @property
    def _headline(self) -> str:
        verdict = f"These fail: {', '.join(self.failed)}" if self.failed else "None fails"
        skipped = "".join(f" No check of {name}, as {why}." for name, why in self.skipped.items())
        return f"{self._title}. {verdict}.{skipped}"

    def _parts(self) -> dict[str, str]:
        return {"headline": self._headline, "plot": pages.embedded(self.plot().png(), "png")}

    def _repr_html_(self) -> str:
        return pages.render("checks_cell", parts=self._parts())

    def __repr__(self) -> str:
        table = (
            self.to_frame()
            .rename_axis(None)
            .to_string(float_format="{:.3f}".format, formatters={"tail_probability": "{:.3g}".format})
        )
        return f"{fill(self._headline, 100)}\n\n{table}"

    def __getitem__(self, name: str) -> Check:
        return self._checks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._checks)

    def __len__(self) -> int:
        return len(self._checks)


def predictive_checks(
    predictive: PosteriorPredictive, split: Split, gold_scenes: bool, from_prior: bool
) -> Checks:
    if from_prior:
        prior_weights(predictive, gold_scenes)
    if predictive.draws < FEWEST_DRAWS:
        raise InputError(f"a check needs {FEWEST_DRAWS} draws to be able to fail, not {predictive.draws}")
    split = split[usable_rows(split, gold_scenes)]
    found: list[Any] = list(
        statistics(split, replicate(predictive, split, gold_scenes, from_prior), gold_scenes)
    )
    checks = {check.name: check for check in found if isinstance(check, Check)}
    if not checks:
        raise InputError(f"{split.source}: there are no answers, programs or scenes to check against")
    title = (
        f"{'Prior' if from_prior else 'Posterior'} predictive checks on {len(split):,} questions, "
        f"with {predictive.draws:,} replicates"
    )
    return Checks(checks, title, dict(check for check in found if isinstance(check, Skipped)))


def _interval(replicated: np.ndarray) -> np.ndarray:
    return np.percentile(replicated, [2.5, 97.5], axis=0)


def _edges(values: np.ndarray) -> list[float]:
    """Means of counts lie on a lattice, so each bin holds equally many of its points."""
    step = min(np.diff(np.unique(values.round(9))), default=0.001)
    width = step * (np.ptp(values) / step // _BINS + 1)
    return np.arange(values.min() - step / 2 - 2 * width, values.max() + 3 * width, width).tolist()


def _plot_statistic(axes: Axes, check: Check) -> None:
    axes.hist(check.replicated, _edges(np.append(check.replicated, check.observed)), color=_MODEL)
    axes.axvline(check.observed, color=_DATA)
    axes.set(xlabel=check.unit, yticks=[])
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(axis="x", nbins=4)
    axes.spines["left"].set_visible(False)


def _plot_frequencies(axes: Axes, table: Frequencies) -> None:
    usual = table.replicated.mean(0)
    shown = np.sort(np.argsort(-np.maximum(usual, table.observed))[:_MOST_ANSWERS])
    shown = shown[np.maximum(usual, table.observed)[shown] > 0.002]
    places, labels = np.arange(len(shown)), [table.labels[answer] for answer in shown]
    axes.bar(places, usual[shown], color=_MODEL, alpha=0.4)
    axes.vlines(places, *_interval(table.replicated[:, shown]), color=_MODEL, linewidth=3)
    axes.plot(places, table.observed[shown], "o", color=_DATA, markersize=4)
    axes.set_xticks(places, labels, rotation=60 if len("".join(labels)) > 24 else 0)
    axes.set(ylabel="share")
