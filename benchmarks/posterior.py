"""What CBNS's posterior is worth on CLEVR, with 90 programs and 40 images. Each run has one thread."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click
import numpy as np
import trials
from joblib import Parallel, delayed, parallel_config
from kept_runs import load
from measure import machine, print_table
from signals import fitted_rule, limit_of_chance, noted_signals
from small_clevr import KINDS, as_heavy_jpeg, fitted, of_components, parts, with_images

import cbns
from cbns.domains.data.splits import Split
from cbns.inference.predictive.calibration import apply_platt, fit_platt
from cbns.inference.predictive.correctness import CORRECTNESS, Signals
from cbns.inference.scoring.weighted_scores import calibration_error

_SETTINGS = ("gold scenes", "pixels", "heavy JPEG")
_ORDINARY = ("on gold scenes", "from pixels", "under heavy JPEG")
_ROWS = ("mle", "CBNS", "CBNS's mean weights", "an ensemble of points")
_COUNTS = {"people": 0.2, "photographs": 0.2, "false": 0.5}  # beside an ordinary question


@click.group()
def main() -> None:
    """DATA holds clevr/, clevr-humans/ and photos/."""


def shared_options(command: Any) -> Any:
    command = click.option("--seeds", default=3)(command)
    command = click.option("--jobs", default=2, help="Runs at once.")(command)
    keep = click.option(
        "--keep", type=click.Path(path_type=Path), default="runs/posterior", help="For the runs."
    )
    return main.command()(click.argument("data", type=click.Path(exists=True, path_type=Path))(keep(command)))


def side_by_side(jobs: int, calls: Iterator) -> list:
    with parallel_config("loky", inner_max_num_threads=1):
        return Parallel(jobs)(calls)


@shared_options
def against_mle(data: Path, keep: Path, jobs: int, seeds: int) -> None:
    """Scores on `val`, with paired differences from `mle`."""
    work = [(kind, seed) for seed in range(seeds) for kind in KINDS]
    side_by_side(jobs, (delayed(_predict_val)(kind, data, seed, keep) for kind, seed in work))
    click.echo(f"{machine()}\n")
    for setting in _SETTINGS:
        results = {
            row: [cbns.Result.load(_kept(keep, row, setting, s)) for s in range(seeds)] for row in _ROWS
        }
        frame, lines = cbns.compare(results).to_frame(), []
        for name, runs in results.items():
            row, right = frame.loc[name], [run.to_frame()["correct"].to_numpy(bool) for run in runs]
            sure = [[one.probabilities.get(one.answer, 0) >= 0.9 for one in run] for run in runs]
            wrong = np.mean([(~ours & high).sum() for ours, high in zip(right, sure, strict=True)])
            limit = np.mean([limit_of_chance(run.confidence) for run in runs])
            lines.append(
                [
                    name,
                    f"{row.accuracy:.1%} ± {row.accuracy_sd:.1%}",
                    f"{row.log_score:.3f} ± {row.log_score_sd:.3f}",
                    _difference(row, "log_score"),
                    f"{wrong:.1f}",
                    f"{row.brier:.3f} ({row.brier_of_constant:.3f})",
                    _difference(row, "brier"),
                    f"{row.calibration_error:.3f} ({limit:.3f})",
                    _recalibrated(keep, name, setting, runs, right),
                ]
            )
        click.echo(f"{setting}, {len(runs[0]):,} questions\n")
        titles = ["right", "log score", "against `mle`", "wrong at 0.9 or more", "Brier (a constant's)"]
        print_table(
            ["", *titles, "against `mle`", "calibration error (its limit)", "the same, recalibrated"], lines
        )


def _predict_val(kind: str, data: Path, seed: int, keep: Path) -> None:
    model, val = fitted(kind, data, seed, keep), load(data / "clevr")["val"]
    splits = val[[q.image in val.scenes for q in val]], with_images(val), with_images(val, as_heavy_jpeg)
    if kind == "cbns":
        rows = zip(_ROWS[1:3], (model.predict, model.with_mean_weights().predict), strict=True)
    else:
        rows = zip(_ROWS[::3], (of_components(model.predict, 0), model.predict), strict=True)
    for name, predict in rows:
        for setting, split in zip(_SETTINGS, splits, strict=True):
            if not (_kept(keep, name, setting, seed) / "result.json").exists():
                predict(split, gold_scenes=setting == _SETTINGS[0]).save(_kept(keep, name, setting, seed))


def _recalibrated(keep: Path, row: str, setting: str, runs: list, right: list[np.ndarray]) -> str:
    """By Platt's line, as `calibrate` fits it, on the held-out answers of that setting in `correctness`."""
    kind, found = {"CBNS": "cbns", "mle": "points"}.get(row), []
    for seed, (run, correct) in enumerate(zip(runs, right, strict=True)):
        if not (record := keep / f"signals-{kind}-{seed}.json").exists():
            return ""
        held_out = [
            one for one in json.loads(record.read_text()) if one[0] in _ORDINARY and setting in one[0]
        ]
        stated = np.array([CORRECTNESS(one[1], Signals(*one[3])) for one in held_out])
        line = fit_platt(stated, np.array([one[2] for one in held_out]))
        confidence = np.array([apply_platt(one, *line) for one in run.confidence])
        found.append((calibration_error(correct, confidence).value, limit_of_chance(confidence)))
    return "{:.3f} ({:.3f})".format(*np.mean(found, 0))


def _kept(keep: Path, row: str, setting: str, seed: int) -> Path:
    return keep / "results" / "-".join(f"{row} {setting} {seed}".replace("'", "").split())


def _difference(row: Any, score: str) -> str:
    value, low, high = (row[f"{score}_difference{end}"] for end in ("", "_low", "_high"))
    return "" if np.isnan(value) else f"{value:+.3f} [{low:+.3f}, {high:+.3f}]"


@shared_options
def correctness(data: Path, keep: Path, jobs: int, seeds: int) -> None:
    """Fits the weights of the model of correctness, on `train` questions that the models did not have."""
    work = [*((kind, seed) for seed in range(seeds) for kind in KINDS), ("shipped", 0)]
    found = side_by_side(jobs, (delayed(_signals)(*one, data, keep) for one in work))
    click.echo(f"{machine()}\n")
    fitted_rule([*chain(*found)], _COUNTS)


def _signals(kind: str, seed: int, data: Path, keep: Path) -> list:
    """Only the shipped model can find an image unfamiliar, or a question past its operations."""
    record = keep / f"signals-{kind}-{seed}.json"
    if kind == "shipped":
        asked = trials.foreign(data, with_images(load(data / "clevr")["train"]))
        return noted_signals(cbns.CBNS.pretrained(device="cpu")._predictive(), asked, record)
    predictive = fitted(kind, data, seed, keep)._predictive()
    return noted_signals(
        predictive.only(0) if kind == "points" else predictive, _held_out(data, seed), record
    )


def _held_out(data: Path, seed: int) -> Iterator[tuple[str, Split, bool]]:
    others, some = parts(data, seed)[1], partial(trials.some, np.random.default_rng(seed))
    pictured = with_images(others).by_image(60, seed=seed)[1]
    yield "on gold scenes", some(others, 400), True
    yield "from pixels", some(pictured, 400), False
    yield "under heavy JPEG", with_images(some(pictured, 200), as_heavy_jpeg), False
    yield "by people", some(_humans(data), 100), True
    yield "with a false premise", trials.false_premises(some(others, 300))[:50], True
    yield "with a false premise, from pixels", trials.false_premises(some(pictured, 500))[:250], False


def _humans(data: Path) -> Split:
    split = cbns.load(data / "clevr", questions=data / "clevr-humans/CLEVR-Humans-train.json")["train"]
    return split[[q.image in split.scenes and q.answer is not None for q in split]]


if __name__ == "__main__":
    main()
