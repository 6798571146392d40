"""A comparison on disk: `report.html`, which needs no other file, `table.csv`, and each run's draws."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbns.analysis import pages
from cbns.analysis.comparison_views import Summary, plot_all_curves, plot_scores, tables
from cbns.domains.data.images import as_pillow
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.writing import write_whole
from cbns.domains.tables.table import spreadsheet_text
from cbns.executors.errors import InputError
from cbns.inference.predictive.prediction import Prediction
from cbns.inference.scoring.metrics import clusters_of
from cbns.results import Result

REPORT, TABLE = "report.html", "table.csv"
_OUR_MARK = '<meta name="generator" content="cbns">'
_DRAWS_LINK = re.compile(r'<a href="([a-z0-9-]+\.nc)">')
_MISTAKES = 6  # for each method
_LARGEST_PICTURE = (480, 480)
_DPI = 150


class Mistake(NamedTuple):
    question: Question
    prediction: Prediction
    seed: int
    true_program: str | None
    picture: str | None


def claim(folder: Path) -> list[Path]:
    """Only an earlier comparison may be replaced. Gives the files of its draws."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder")
    earlier = (folder / REPORT).read_text("utf-8", "replace") if (folder / REPORT).is_file() else ""
    if _OUR_MARK in earlier:
        return [folder / name for name in _DRAWS_LINK.findall(earlier)]
    for path in (folder / REPORT, folder / TABLE, *folder.glob("*.nc")):
        if path.exists():
            raise InputError(f"{path}: not from an earlier comparison; choose another folder")
    return []


def write(
    folder: Path, summary: Summary, results: Mapping[str, Sequence[Result]], table: pd.DataFrame
) -> Path:
    """The caller is the folder's `sole_writer`."""
    from cbns.analysis.arviz_export import as_netcdf  # slow to import

    earlier, draws = claim(folder), _file_names(results)
    page = pages.render(
        "report",
        parts=tables(summary),
        score_plot=pages.embedded(plot_scores(summary).png(_DPI), "png"),
        curve_plot=pages.embedded(plot_all_curves(summary).png(_DPI), "png"),
        mistakes={name: _surest_mistakes(summary.split, runs) for name, runs in summary.results.items()},
        checks={name: _checks(runs[0]) for name, runs in summary.results.items()},
        files=[TABLE, *draws],
    )
    for path in earlier:
        path.unlink(missing_ok=True)
    # The report comes first, as it marks the others as ours. So one that was cut short can be written again.
    write_whole(folder / REPORT, page.encode(errors="replace"))
    write_whole(
        folder / TABLE, table.rename(index=lambda name: spreadsheet_text(name.lstrip(" "))).to_csv().encode()
    )
    for name, result in draws.items():
        write_whole(folder / name, as_netcdf(result.to_arviz()))
    return folder / REPORT


def _checks(result: Result) -> dict[str, str]:
    origin = result._origin
    try:
        return (
            origin.model()
            .posterior_check(origin.split, seed=origin.seed, gold_scenes=origin.gold_scenes)
            ._parts()
        )
    except InputError as error:  # such as a malformed program, on which no score depends
        return {"headline": f"No checks: {error}", "plot": ""}


def _file_names(results: Mapping[str, Sequence[Result]]) -> dict[str, Result]:
    files: dict[str, Result] = {}
    for name, runs in results.items():
        words = re.findall("[a-z0-9]+", name.lower()[:80]) or ["run"]
        for result in (result for result in runs if result._origin.draws):
            stem = "-".join([*words, "seed", str(result._origin.training_seed)] if len(runs) > 1 else words)
            while f"{stem}.nc" in files:
                stem += f"-{len(files) + 1}"
            files[f"{stem}.nc"] = result
    return files


def _surest_mistakes(split: Split, results: Sequence[Result]) -> list[Mistake]:
    """One for each image, or on a grid for each question, so that a single fault does not fill the list."""
    clusters = clusters_of(split.domain, split)
    wrong = [
        (result, row) for result in results for row, q in enumerate(split) if result[row].answer != q.answer
    ]
    surest: dict[int, tuple[Result, int]] = {}
    for result, row in sorted(wrong, key=lambda place: -place[0][place[1]].confidence):
        surest.setdefault(clusters[row], (result, row))
    return [
        Mistake(
            split[row], result[row], result._origin.training_seed, _program(split[row]), _picture(split, row)
        )
        for result, row in list(surest.values())[:_MISTAKES]
    ]


def _program(question: Question) -> str | None:
    try:
        return str(program) if (program := question.program) else None
    except InputError:  # no score depends on it
        return None


def _picture(split: Split, row: int) -> str | None:
    try:
        image = as_pillow(split.picture(split[row].image).pixels)
    except InputError:  # answered from a gold scene
        return None
    image.thumbnail(_LARGEST_PICTURE)
    file, form = io.BytesIO(), "png" if max(image.size) < 128 else "jpeg"
    image.save(file, form, quality=90)
    return pages.embedded(file.getvalue(), form)
