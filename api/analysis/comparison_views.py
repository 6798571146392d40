"""A comparison as sentences, tables and figures, which its text, its cell and its report share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from textwrap import wrap
from typing import Any, NamedTuple

from matplotlib.ticker import MaxNLocator, PercentFormatter

from cbns.analysis.comparison_scores import BASELINES, FEWEST_CLUSTERS, KINDS, Row
from cbns.analysis.conditions import ABSENT, UNKNOWN
from cbns.analysis.curves import curves_of, plot_curves
from cbns.analysis.plots import Figure
from cbns.domains.data.answers import some_of
from cbns.domains.data.splits import Split
from cbns.executors.domain import Grid
from cbns.inference.scoring.metrics import FEWEST_ERRORS, Estimate
from cbns.results import Result

_WIDEST_CELL = 40
_QUESTIONS = {
    "accuracy": "Which is more accurate?",
    "log_score": "Which gives the true answer more probability, by the log score?",
    "auroc": "Which knows better when it is wrong, by the AUROC?",
}


@dataclass(frozen=True)
class Summary:
    split: Split  # the questions that were scored
    without_answer: int
    unusable_answers: list[str]
    unusable: int
    results: dict[str, list[Result]]  # of those questions
    rows: dict[str, Row]  # the methods, and then the baselines
    conditions: dict[str, list[str]]


class Cell(NamedTuple):
    text: str = ""
    detail: str = ""
    verdict: str = ""  # "better" or "worse", where a difference is clear


class Table(NamedTuple):
    header: list[str]
    rows: dict[str, list[Cell]]


def tables(summary: Summary) -> dict[str, Any]:
    titles, first = [kind.title for kind in KINDS.values()], next(iter(summary.rows))
    scores = {
        name: [*(_score(name, row, kind) for kind in KINDS), *_counts(name, row)]
        for name, row in summary.rows.items()
    }
    differences = {
        name: [_difference(row, summary.rows[first], kind) for kind in KINDS]
        for name, row in summary.rows.items()
        if name != first
    }
    unlike, own = {}, {}
    for name, cells in summary.conditions.items():
        if len(set(cells) - {UNKNOWN, ABSENT}) > 1:
            unlike[name] = list(map(Cell, cells))
        elif ABSENT in cells and set(cells) - {UNKNOWN, ABSENT}:
            own[name] = list(map(Cell, cells))
    return {
        "verdict": _verdict(summary),
        "headline": _headline(summary),
        "scores": Table(["", *titles, "Brier, constant", "errors", "abstained", "seeds"], scores),
        "differences": Table([f"minus {first}", *titles], differences),
        "notes": _notes(summary),
        "unlike": Table(["not alike in", *summary.results], unlike),
        "own": Table(["only some have", *summary.results], own),
        "alike": "; ".join(
            f"{name}: {cells[0]}" for name, cells in summary.conditions.items() if len(set(cells)) == 1
        ),
    }


def as_text(summary: Summary) -> str:
    parts = tables(summary)
    paragraphs = [
        "\n".join(f"{question} {answer}" for question, answer in parts["verdict"].items()),
        parts["headline"],
        *(_aligned(parts[name]) for name in ("scores", "differences") if parts[name].rows),
        "\n".join(parts["notes"]),
        _aligned(parts["unlike"]) if parts["unlike"].rows else "",
    ]
    return "\n\n".join(filter(None, paragraphs))


def plot_all_curves(summary: Summary) -> Figure:
    return plot_curves({name: curves_of(results) for name, results in summary.results.items()})


def plot_scores(summary: Summary) -> Figure:
    figure = Figure(11, 1 + 0.3 * len(summary.rows))
    panels = figure.subplots(1, len(KINDS), sharey=True)
    for axes, (key, kind) in zip(panels, KINDS.items(), strict=True):
        for place, (name, row) in enumerate(summary.rows.items()):
            if key in row.scores:
                estimate, colour = row.scores[key].estimate, "0.5" if name in BASELINES else f"C{place}"
                face = "white" if kind.needs_errors and row.inconclusive else colour
                axes.plot([estimate.low, estimate.high], [place, place], color=colour)
                axes.plot(estimate.value, place, "o", color=colour, markerfacecolor=face)
        axes.set_title(f"{kind.title} {'↑' if kind.higher_is_better else '↓'}", fontsize="medium")
        axes.xaxis.set_major_locator(MaxNLocator(3 if axes.lines else 1))
        axes.tick_params(bottom=bool(axes.lines), labelbottom=bool(axes.lines))
    panels[0].xaxis.set_major_formatter(PercentFormatter(1))
    panels[0].set_yticks(range(len(summary.rows)), list(summary.rows))
    panels[0].set_ylim(len(summary.rows) - 0.5, -0.5)
    return figure


def _verdict(summary: Summary) -> dict[str, str]:
    """Questions, and what the differences from the first method say of them."""
    (first, *others), rows = summary.results, summary.rows
    verdict = {
        question: " ".join(_judged(name, first, rows, key) for name in others)
        for key, question in _QUESTIONS.items()
        if others
    }
    gains = (f"{name}: {_beside_a_constant(rows[name])}." for name in summary.results)
    return verdict | {"Do the confidences beat a constant one on the Brier score?": " ".join(gains)}


def _judged(name: str, first: str, rows: dict[str, Row], key: str) -> str:
    cell, kind = _difference(rows[name], rows[first], key), KINDS[key]
    if not cell.text:
        return f"The {kind.title} of {name} or of {first} is undefined."
    ours, theirs = (f"{rows[one].scores[key].estimate.value:{kind.form}}" for one in (name, first))
    if cell.verdict == "better":
        return f"{name} beats {first}, with {ours} against {theirs}."
    if cell.verdict == "worse":
        return f"{first} beats {name}, with {theirs} against {ours}."
    why = "too little lies behind it" if "†" in cell.text else "the interval of the difference holds 0"
    return f"Undecided between {first} ({theirs}) and {name} ({ours}), as {why}."


def _beside_a_constant(row: Row) -> str:
    if row.inconclusive:
        return "too little to judge by"
    ours = row.scores["brier"].estimate.value
    return (
        f"{'yes' if ours < row.brier_of_constant else 'no'}, {ours:.4f} against {row.brier_of_constant:.4f}"
    )


def _headline(summary: Summary) -> str:
    split, clusters = summary.split, next(iter(summary.rows.values())).clusters
    return (
        f"Scored {len(split):,} {split.domain.name} questions. The 95% intervals resample seeds, "
        f"and the {clusters:,} {_clusters_are(split)}."
    )


def _clusters_are(split: Split) -> str:
    return "distinct questions" if isinstance(split.domain.layout, Grid) else "images"


def _notes(summary: Summary) -> list[str]:
    methods, (first, *others) = [summary.rows[name] for name in summary.results], summary.rows.values()
    doubts = {
        f"fewer than {FEWEST_ERRORS} errors lie behind it": any(r.errors < FEWEST_ERRORS for r in methods),
        f"fewer than {FEWEST_CLUSTERS} {_clusters_are(summary.split)} lie behind it": (
            first.clusters < FEWEST_CLUSTERS
        ),
        "the difference is too small to show": any(
            _vanishes(scored.difference, KINDS[key].form)
            for row in others
            for key, scored in row.scores.items()
            if scored.difference
        ),
    }
    unusable = summary.unusable_answers
    notes = {
        f"† Inconclusive: {', or '.join(filter(doubts.get, doubts))}.": any(doubts.values()),
        "An abstention is scored by its best guess.": any(row.abstained for row in methods),
        "With one seed, an interval leaves out the variation between fits.": any(
            r.seeds == 1 for r in methods
        ),
        f"Left out {summary.unusable:,} questions for which a run had no image or scene.": summary.unusable,
        f"Left out {summary.without_answer:,} questions that have no answer.": summary.without_answer,
        f"Left out {len(unusable):,} questions whose answer is unusable: {some_of(unusable)}.": unusable,
        "What another system was given is not known, so it may not be like for like.": any(
            UNKNOWN in cells for cells in summary.conditions.values()
        ),
        "None of these runs holds the baselines.": len(methods) == len(summary.rows),
    }
    return [note for note, applies in notes.items() if applies]


def _score(name: str, row: Row, key: str) -> Cell:
    if key not in row.scores:
        return Cell("" if name in BASELINES else "undefined")
    return _cell(row.scores[key].estimate, KINDS[key].form, KINDS[key].needs_errors and row.inconclusive)


def _counts(name: str, row: Row) -> list[Cell]:
    errors, abstained = (Cell(f"{count:,.1f}".removesuffix(".0")) for count in (row.errors, row.abstained))
    if name in BASELINES:
        return [Cell(), errors, Cell(), Cell()]
    return [Cell(f"{row.brier_of_constant:.4f}"), errors, abstained, Cell(str(row.seeds))]


def _difference(row: Row, first: Row, key: str) -> Cell:
    if key not in row.scores or not (difference := row.scores[key].difference):
        return Cell()
    kind = KINDS[key]
    inconclusive = (
        (kind.needs_errors and (row.inconclusive or first.inconclusive))
        or row.clusters < FEWEST_CLUSTERS
        or _vanishes(difference, kind.form)
    )
    cell = _cell(difference, f"+z{kind.form}", inconclusive)
    if inconclusive or difference.low <= 0 <= difference.high:
        return cell
    return cell._replace(verdict="better" if (difference.value > 0) == kind.higher_is_better else "worse")


def _vanishes(difference: Estimate, form: str) -> bool:
    """Whether it leaves out 0 only in digits that are not shown."""
    nearest = min(map(abs, (difference.low, difference.value, difference.high)))
    return not difference.low <= 0 <= difference.high and f"{nearest:{form}}" == f"{0:{form}}"


def _cell(estimate: Estimate, form: str, inconclusive: bool) -> Cell:
    return Cell(
        f"{estimate.value:{form}}{' †' * inconclusive}", f"[{estimate.low:{form}}, {estimate.high:{form}}]"
    )


def _aligned(table: Table) -> str:
    """Each interval stands under its value."""
    lines: list[Sequence[str]] = [table.header]
    for name, cells in table.rows.items():
        stacks = [[*wrap(f"{c.text} {c.verdict}", _WIDEST_CELL), *filter(None, [c.detail])] for c in cells]
        lines += zip_longest([name], *stacks, fillvalue="")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
