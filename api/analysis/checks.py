"""Prior and posterior predictive checks: does data that the model makes look like the real data?"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes

from cbns.analysis import pages
from cbns.analysis.comparison_scores import FEWEST_CLUSTERS
from cbns.analysis.data_sets import Statistics, data_sets
from cbns.analysis.evaluation import question_type
from cbns.analysis.plots import Figure
from cbns.domains.data.splits import UNLABELLED, Split
from cbns.executors.errors import InputError, first_call
from cbns.inference.predictive.batches import usable_rows
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.prediction import answer_counts
from cbns.inference.predictive.replicates import Replicates, prior_weights, replicate
from cbns.inference.scoring import metrics
from cbns.inference.scoring.baselines import Baselines

LEVEL = 0.01  # a check fails below this tail probability
TOLERANCE = 0.03  # unless its gap is smaller: in a share, or as a share of a mean


_ONE_TAIL = 0.025
_BASELINES = "baselines"


class Frequencies(NamedTuple):
    labels: list[str]
    observed: Float[np.ndarray, "labels"]
    replicated: Float[np.ndarray, "draws labels"]


@dataclass(frozen=True, eq=False)
class Check:
    """One statistic of the data, beside the same statistic of each replicate that the model made.

    Attributes:
        name: What is checked.
        unit: What the statistic measures.
        observed: Its value for the real data.
        replicated: Its value for each replicate.
        frequencies: If the statistic is a distance between frequencies, those frequencies.
        tolerance: A smaller gap does not fail. On enough questions, every model has some gap.
    """

    name: str
    unit: str
    observed: float
    replicated: Float[np.ndarray, "draws"] = field(repr=False)
    frequencies: Frequencies | None = field(default=None, repr=False)  # of which it is a distance
    tolerance: float = 0.0

    @property
    def gap(self) -> float:
        """How far the data lies above the mean of the replicates."""
        return float(self.observed - self.replicated.mean())

    @property
    def tail_probability(self) -> float:
        """How often a replicate is at least as extreme, with the data counted as one more replicate.

        A distance is extreme only when it is large. Anything else is two-sided.
        """
        tied, draws = np.isclose(self.replicated, self.observed, rtol=0, atol=1e-9), len(self.replicated)
        above, below = (
            (1 + (tied | side(self.replicated, self.observed)).sum()) / (1 + draws)
            for side in (np.greater, np.less)
        )
        return float(above if self.frequencies else min(2 * min(above, below), 1))

    @property
    def fails(self) -> bool:
        """Whether the tail probability is below 0.01, and the gap is larger than the tolerance."""
        return self.tail_probability < LEVEL and abs(self.gap) > self.tolerance

    @property
    def verdict(self) -> str:
        """Whether it fails, with the size of the gap."""
        outcome = "fails" if self.fails else "passes" if self.tail_probability >= LEVEL else "small but real"
        return f"{outcome}: gap {self.gap:+.3f}"


@dataclass(frozen=True, eq=False)
class _AgainstBaselines(Check):
    """`replicated` is the model's gain in accuracy in each paired resample, and `observed` is no gain."""

    ours: float = 0.0
    theirs: float = 0.0

    @property
    def gap(self) -> float:
        return self.ours - self.theirs

    @property
    def tail_probability(self) -> float:
        return float((self.replicated <= self.observed).mean())

    @property
    def fails(self) -> bool:
        return self.tail_probability > _ONE_TAIL

    @property
    def verdict(self) -> str:
        return f"{'fails: no better' if self.fails else 'passes: better'}, gap {self.gap:+.3f}"


class Skipped(NamedTuple):
    name: str
    why: str


def statistics(split: Split, made: Replicates, gold_scenes: bool) -> Iterator[Check | Skipped]:
    split, _ = split.with_readable_programs()
    domain, invalid = split.domain, len(split.domain.answers)
    truth = np.array(
        [domain.answers.index(q.answer) if q.answer in domain.answers else UNLABELLED for q in split]
    )
    known, programs = truth != UNLABELLED, [question.program for question in split]
    if known.any():
        types = np.array(
            [question_type(domain, z, q.answer or "") for q, z in zip(split, programs, strict=True)]
        )
        for kind in np.unique(types[known]):
            rows = known & (types == kind)
            yield _frequencies(f"answers ({kind})", domain.answers, truth[rows], made.answers[:, rows])
        yield _counts(domain.answers, truth[known], made.answers[:, known])
        yield Check(
            "invalid programs", "share", 0.0, (made.answers[:, known] == invalid).mean(1), None, TOLERANCE
        )
        yield _agreement(truth[known], made.answers[:, known], invalid + 1)
    else:
        yield Skipped("answers", "the questions have no answers")

    if rows := [row for row, program in enumerate(programs) if program]:
        length = np.mean([len(program) for program in programs if program])
        yield _of_a_mean("program length", "mean steps", length, made.lengths[:, rows].mean(1))
    else:
        yield Skipped("program length", "the questions have no programs")
    yield _objects(split, made, gold_scenes)


def _of_a_mean(name: str, unit: str, observed: Any, replicated: Float[np.ndarray, "draws"]) -> Check:
    return Check(name, unit, float(observed), replicated, None, TOLERANCE * float(observed))


def _against(baselines: Baselines | None, split: Split, made: Replicates) -> Check | Skipped:
    """A model that knows nothing, and says so, passes every other check."""
    answers = split.domain.answers
    rows = [row for row, question in enumerate(split) if question.answer in answers]
    clusters = metrics.clusters_of(split.domain, asked := split[rows])
    if baselines is None or len(set(clusters)) < FEWEST_CLUSTERS:
        return Skipped(_BASELINES, "the questions are too few" if baselines else "the run holds none")
    truth = np.array([question.answer for question in asked])
    votes = [answer_counts(column, len(answers)).argmax() for column in made.answers[:, rows].T]
    right = truth == np.array(answers)[votes]
    guesses = {name: truth == guessed for name, guessed in baselines.answers(split.domain, asked).items()}
    name, theirs = max(guesses.items(), key=lambda pair: pair[1].mean())
    gains = [
        np.average(1.0 * right - theirs, weights=counts) for counts in metrics.resampled_clusters(clusters)
    ]
    unit = f"accuracy gained over {name.replace('_', '-')}"
    return _AgainstBaselines(_BASELINES, unit, 0.0, np.array(gains), ours=right.mean(), theirs=theirs.mean())


def _users(given: Statistics, split: Split, made: Replicates) -> Iterator[Check]:
    values = defaultdict[str, list[float]](list)
    for data in data_sets(split.with_readable_programs()[0], made):
        for name, statistic in given.items():
            with first_call(f"statistic {name!r}", "It is a function from a DataSet to a number"):
                values[name].append(float(statistic(data)))
    for name, (observed, *replicated) in values.items():
        if not np.isfinite([observed, *replicated]).all():
            where = "some replicates" if np.isfinite(observed) else "the real data"
            raise InputError(f"the statistic {name!r} is not a finite number for {where}")
        yield Check(str(name), "your statistic", observed, np.array(replicated))


def _frequencies(
    name: str, answers: tuple[str, ...], truth: Int[np.ndarray, "rows"], drawn: Int[np.ndarray, "draws rows"]
) -> Check:
    """Among the programs that ran. The centre includes the data, so that it favours no data set."""
    counts = np.stack(
        [np.bincount(replicate, minlength=len(answers) + 1)[:-1] for replicate in (truth, *drawn)]
    )
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    distance, seen = np.abs(shares - shares.mean(0)).sum(1) / 2, np.flatnonzero(counts.any(0))
    table = Frequencies([answers[answer] for answer in seen], shares[0, seen], shares[1:, seen])
    return Check(
        name, "distance from the usual frequencies", float(distance[0]), distance[1:], table, TOLERANCE
    )


def _counts(
    answers: tuple[str, ...], truth: Int[np.ndarray, "rows"], drawn: Int[np.ndarray, "draws rows"]
) -> Check | Skipped:
    number = np.array([float(answer) if answer.isdecimal() else np.nan for answer in (*answers, "")])
    if not (rows := ~np.isnan(number[truth])).any():
        return Skipped("counts", "no answer is a count")
    counted = number[drawn[:, rows]]
    means = np.nansum(counted, 1) / np.maximum((~np.isnan(counted)).sum(1), 1)
    return _of_a_mean("counts", "mean count", number[truth[rows]].mean(), means)


def _agreement(truth: Int[np.ndarray, "rows"], drawn: Int[np.ndarray, "draws rows"], outcomes: int) -> Check:
    """Frequencies cannot see right answers that are given to the wrong questions. This can."""
    every = np.vstack([truth, drawn])
    votes = np.stack([np.bincount(column, minlength=outcomes) for column in every.T])
    shared = (votes[np.arange(len(truth)), every] - 1).mean(1) / len(drawn)
    return Check(
        "agreement",
        "share of answers that another data set repeats",
        float(shared[0]),
        shared[1:],
        None,
        TOLERANCE,
    )


def _objects(split: Split, made: Replicates, gold_scenes: bool) -> Check | Skipped:
    name = "objects per scene"
    scenes: Mapping = split.scenes
    first = {q.image: row for row, q in reversed(list(enumerate(split))) if q.image in scenes}
    if gold_scenes or not first:
        return Skipped(name, "the scenes were given" if gold_scenes else "the images have no scene labels")
    if made.objects is None:
        return Skipped(name, "the modules cannot count a whole scene in this domain")
    observed = np.mean([len(scenes[image].attributes) for image in first])
    return _of_a_mean(name, "mean objects", observed, made.objects[:, list(first.values())].mean(1))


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

        `replicated` is the mean of the replicates, and 95% of them lie from `low` to `high`. `gap` is
        `observed` less `replicated`, and for `baselines` the model's gain in accuracy.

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
                check.gap,
            )
            for name, check in self.items()
        }
        columns = ["observed", "replicated", "low", "high", "tail_probability", "fails", "gap"]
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
            colour = _FAILED if check.fails else _DATA
            axes.set_title(f"{check.name}\n{check.verdict}", fontsize=10, color=colour, parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
        figure.supxlabel("black: observed    blue: replicated", fontsize=9)
        return figure

    @property
    def _headline(self) -> str:
        gaps = [f"{name} (by {abs(self[name].gap):.2g})" for name in self.failed if name != _BASELINES]
        verdict = f"These fail: {', '.join(gaps)}" if gaps else "None fails"
        if isinstance(against := self.get(_BASELINES), _AgainstBaselines) and against.fails:
            ours = f"{against.ours:.1%} right, against {against.theirs:.1%}"
            useless = f"The model is no better than a baseline that sees no image ({ours})"
            verdict = f"{useless}. {verdict if gaps else 'No other check fails'}"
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
    predictive: PosteriorPredictive,
    split: Split,
    gold_scenes: bool,
    given: Statistics | None,
    baselines: Baselines | None = None,
    from_prior: bool = False,
) -> Checks:
    if not isinstance(given, Mapping | None) or not all(map(callable, (given or {}).values())):
        raise InputError("statistics is a dictionary from names to functions, each of a DataSet")
    if from_prior:
        prior_weights(predictive, gold_scenes)
    if predictive.draws < FEWEST_DRAWS:
        raise InputError(f"a check needs {FEWEST_DRAWS} draws to be able to fail, not {predictive.draws}")
    split = split[usable_rows(split, gold_scenes)]
    made = replicate(predictive, split, gold_scenes, from_prior, whole=bool(given))
    found: list[Any] = list(statistics(split, made, gold_scenes))
    found += [] if from_prior else [_against(baselines, split, made)]
    if taken := {check.name for check in found if isinstance(check, Check)} & set(given or ()):
        raise InputError(f"a built-in check is called {min(taken)!r}; give your statistic another name")
    found += _users(given, split, made) if given else ()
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
