"""CBNS, `cbns-cl` and Prob-NMN on equal terms: with few programs, with few images, and under shift.

Call it again with the same --keep, and it goes on with the runs that are missing.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import click
import numpy as np
from kept_runs import Row, Scores, cell, load, scores_of, table_options
from matplotlib.ticker import MaxNLocator, PercentFormatter
from measure import machine, print_table
from small_clevr import with_images

import cbns
from cbns.analysis.plots import Figure
from cbns.domains.clevr.generator import SHIFTS, rendered_split
from cbns.domains.data.splits import Split
from cbns.domains.data.writing import staged
from cbns.guides import Mixture, VariationalDropout
from cbns.inference.predictive.correctness import CORRECTNESS, Signals
from cbns.inference.predictive.prediction import probability_of
from cbns.inference.scoring import weighted_scores
from cbns.inference.scoring.paired_bootstrap import Resampled

_DRAWS = 32
_FEW_PROGRAMS, _ENOUGH_PROGRAMS, _FEW_IMAGES = 60, 200, 15
_TRAINING_IMAGES, _TEST_IMAGES, _SHIFTED_IMAGES = 150, 120, 35
_WITHOUT_MIXTURE = 1200  # the most questions on which one component is scored too
_SHIFTS = ("pairs", "objects", "occlusion")
_NAMES = {"cbns": "CBNS", "cbns-cl": "cbns-cl", "prob-nmn": "Prob-NMN"}
_FORMS = {"accuracy": ".1%", "log score": ".3f", "AUROC": ".3f"}

Answers = dict[str, list]  # of one run, by column
Setting = dict[str, list[Answers]]  # by method, for each seed


def _rows(programs: int, mixed: str, steps: Mapping[str, tuple[int, int, int]]) -> list[Row]:
    """The network whose data is scarce has two components. The steps give each method about the same time."""
    single = {"parser": VariationalDropout(4), "perception": VariationalDropout()}
    guide = single | {mixed: Mixture(2, single[mixed])}
    # Pasting needs the objects' centres, which Prob-NMN has not.
    symbolic = {"parts": {"pasting": False}}
    aids = {"cbns": symbolic, "cbns-cl": symbolic, "prob-nmn": {"samples": 2}}  # which leaves it more steps
    names = ("parser_steps", "perception_steps", "joint_steps")
    return [
        Row(
            _NAMES[method],
            method,
            programs,
            {"guide": guide, **aids[method]},
            dict(zip(names, own, strict=True)),
        )
        for method, own in steps.items()
    ]


_WITH_FEW_PROGRAMS = _rows(
    _FEW_PROGRAMS, "parser", {"cbns": (600, 450, 200), "cbns-cl": (600, 450, 100), "prob-nmn": (400, 600, 15)}
)
_WITH_FEW_IMAGES = _rows(
    _ENOUGH_PROGRAMS,
    "perception",
    {"cbns": (900, 400, 60), "cbns-cl": (900, 350, 40), "prob-nmn": (550, 450, 10)},
)


@click.command()
@table_options
@click.option("--setting", type=click.Choice(["programs", "images"]), help="Only this one.")
@click.option("--figure", type=click.Path(), help="Draw the scores here.")
def main(data: str, keep: Path | None, setting: str | None, figure: str | None, **options: Any) -> None:
    """DATA is CLEVR. The runs are kept in runs/study, unless --keep names another folder."""
    keep, settings, seconds = keep or Path("runs/study"), dict[str, Setting](), {}
    for name, score, rows, source in (
        ("programs", few_programs, _WITH_FEW_PROGRAMS, lambda: _generated(keep / "generated")),
        ("images", few_images, _WITH_FEW_IMAGES, lambda: data),
    ):
        for row, runs in (
            scores_of(score, rows, source(), keep=keep, **options) if setting in (None, name) else ()
        ):
            for answers in (answers for run in runs for answers in run["answers"].values()):
                answers["confidence"] = [
                    CORRECTNESS(chance, Signals(*rest)) for chance, rest in answers["signals"]
                ]
            for title in runs[0]["answers"]:
                settings.setdefault(title, {})[row.label] = [run["answers"][title] for run in runs]
                seconds[title, row.label] = cell(runs, ".0f", lambda run: run["seconds"])
    click.echo(f"{machine()}\n")
    whole = {title: methods for title, methods in settings.items() if "," not in title}
    _print_scores(whole, seconds)
    _print_differences(whole)
    _print_causes(settings)
    if figure:
        _plot(whole).savefig(figure, dpi=120)


def _generated(folder: Path) -> str:
    """Cubes and cylinders have different colours, and swap them only in `pairs`."""
    if not (folder / "questions").exists():
        usual, rng = SHIFTS["pairs"][0], np.random.default_rng(0)
        worlds = {
            "train": (usual._replace(questions=40), _TRAINING_IMAGES),
            "val": (usual._replace(questions=30), _TEST_IMAGES),
        }
        for name in _SHIFTS:
            shifted = SHIFTS[name][1]
            worlds[name] = shifted._replace(condition=shifted.condition or usual.condition), _SHIFTED_IMAGES
        folder.mkdir(parents=True, exist_ok=True)
        with staged(folder) as stage:
            for name, (world, images) in worlds.items():
                rendered_split(cbns.CLEVR, name, images, world, rng, stage)
    return str(folder)


def few_programs(path: str, row: Row, seed: int, folder: Path) -> Scores:
    data = load(path)
    model, seconds = row.fit(data["train"], seed, folder)
    shifted = {f"shift, {name}": _answers(model, data[name]) for name in _SHIFTS}
    together = {
        name: [one for some in shifted.values() for one in some[name]] for name in shifted["shift, pairs"]
    }
    found = _with_and_without_mixture("few programs", model, data["val"]) | {"shift": together} | shifted
    return {"seconds": seconds, "answers": found}


def few_images(path: str, row: Row, seed: int, folder: Path) -> Scores:
    data = load(path)
    model, seconds = row.fit(data["train"].by_image(_FEW_IMAGES, seed=seed)[1], seed, folder)
    return {
        "seconds": seconds,
        "answers": _with_and_without_mixture("few images", model, with_images(data["val"])),
    }


def _with_and_without_mixture(title: str, model: Any, split: Split) -> dict[str, Answers]:
    return {
        title: _answers(model, split),
        f"{title}, one fit": _answers(model, split[:_WITHOUT_MIXTURE], component=0),
    }


def _answers(model: Any, split: Split, component: int | None = None) -> Answers:
    """The signals are kept in place of the confidence, so that all meet one model of correctness."""
    noted: list[tuple[float, Signals]] = []
    predictive = replace(model._predictive(_DRAWS), rule=lambda *given: noted.append(given) or len(noted) - 1)
    predictive = predictive if component is None else predictive.only(component)
    rows = list(zip(split, predictive.predict(split, gold_scenes=False), strict=True))
    return {
        "image": [question.image for question in split],
        "right": [one.answer == question.answer for question, one in rows],
        "parsed": [one.program == str(question.program) for question, one in rows],
        "p_true": [probability_of(q.answer, one, len(split.domain.answers)) for q, one in rows],
        "signals": [noted[one.confidence] for _, one in rows],
    }


def _scores(answers: Answers) -> dict[str, weighted_scores.Score]:
    right, parsed = np.array(answers["right"]), np.array(answers["parsed"])
    confidence = np.array(answers["confidence"])
    return {
        "accuracy": weighted_scores.mean(right.astype(float)),
        "log score": weighted_scores.mean(np.log(answers["p_true"])),
        "AUROC": weighted_scores.auroc(right, confidence),
        "plain AUROC": weighted_scores.auroc(right, np.array([chance for chance, _ in answers["signals"]])),
        "Brier": weighted_scores.brier(right, confidence),
        "calibration": weighted_scores.calibration_error(right, confidence),
        "misread": weighted_scores.mean((~right & ~parsed).astype(float)),
        "misseen": weighted_scores.mean((~right & parsed).astype(float)),
    }


def _resampled(runs: list[Answers], score: str) -> Resampled:
    """Over the images and the seeds."""
    clusters = np.unique(runs[0]["image"], return_inverse=True)[1]
    return Resampled.of([_scores(run)[score] for run in runs], range(len(runs)), clusters)


def _difference(ours: list[Answers], theirs: list[Answers], score: str) -> str:
    ours = [{name: column[: len(theirs[0][name])] for name, column in run.items()} for run in ours]
    found = (_resampled(ours, score) - _resampled(theirs, score)).estimate()
    form, times = (".3f", 1) if _FORMS.get(score) == ".3f" else (".1f", 100)
    value, low, high = (f"{times * one:+{form}}" for one in (found.value, found.low, found.high))
    return f"{value} [{low}, {high}]{' (holds 0)' * bool(found.low <= 0 <= found.high)}"


def _mean(runs: list[Answers], score: str, form: str) -> str:
    return cell(runs, form, lambda run: _scores(run)[score].value)


def _print_scores(settings: Mapping[str, Setting], seconds: Mapping[tuple[str, str], str]) -> None:
    lines = (
        [
            title,
            method,
            f"{min(run['right'].count(False) for run in runs)} of {len(runs[0]['right']):,}",
            *(_mean(runs, score, form) for score, form in _FORMS.items()),
            *(_mean(runs, score, ".3f") for score in ("plain AUROC", "calibration")),
            f"{np.mean([_scores(run)['Brier'].value for run in runs]):.3f} "
            f"({np.mean([np.var(run['right']) for run in runs]):.3f})",
            seconds[title, method],
        ]
        for title, methods in settings.items()
        for method, runs in methods.items()
    )
    more = ["AUROC of the probability", "calibration error", "Brier (a constant's)", "core-seconds"]
    print_table(["setting", "method", "fewest errors", *_FORMS, *more], lines)


def _print_differences(settings: Mapping[str, Setting]) -> None:
    lines = (
        [title, f"{first} minus {second}", *(_difference(methods[first], methods[second], s) for s in _FORMS)]
        for title, methods in settings.items()
        for first, second in combinations(methods, 2)
    )
    print_table(["setting", "difference", "accuracy, in points", "log score", "AUROC"], lines)


def _print_causes(settings: Mapping[str, Setting]) -> None:
    def having(start: str, end: str = "") -> Iterator[tuple[str, str, list[Answers]]]:
        chosen = (title for title in settings if title.startswith(start) and title.endswith(end))
        return ((title, method, runs) for title in chosen for method, runs in settings[title].items())

    def table(header: list[str], rows: Iterator, cells: Callable[..., list[str]]) -> None:
        print_table(
            ["setting", "method", *header], ([row[0].split(",")[0], row[1], *cells(*row)] for row in rows)
        )

    table(
        ["wrong, with a wrong program", "wrong, with the right program"],
        (row for row in having("") if "," not in row[0]),
        lambda title, method, runs: [_mean(runs, score, ".1%") for score in ("misread", "misseen")],
    )
    table(
        ["the mixture's gain in accuracy", "in log score", "in AUROC"],
        having("few", "one fit"),
        lambda title, method, runs: [
            _difference(settings[title.split(",")[0]][method], runs, s) for s in _FORMS
        ],
    )
    lines = (
        [title, method, *(_mean(runs, *one) for one in _FORMS.items())]
        for title, method, runs in having("shift,")
    )
    print_table(["setting", "method", *_FORMS], lines)


def _plot(settings: Mapping[str, Setting]) -> Figure:
    figure = Figure(10, 3.2)
    panels = figure.subplots(1, len(_FORMS), sharey=True)
    for axes, score in zip(panels, _FORMS, strict=True):
        for place, methods in enumerate(settings.values()):
            for number, (method, runs) in enumerate(methods.items()):
                found, height = _resampled(runs, score).estimate(), place + 0.22 * (number - 1)
                axes.plot([found.low, found.high], [height] * 2, color=f"C{number}")
                axes.plot(found.value, height, "o", color=f"C{number}", label=None if place else method)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_xlabel(f"{score} (higher is better)")
    panels[0].xaxis.set_major_formatter(PercentFormatter(1, 0))
    panels[0].set_yticks(range(len(settings)), list(settings))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    main()
