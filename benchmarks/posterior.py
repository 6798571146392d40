"""What CBNS's posterior is worth on CLEVR, with 90 programs and 40 images. Each run has one thread."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, permutations
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from joblib import Parallel, delayed, parallel_config
from kept_runs import load, print_table
from measure import machine
from small_clevr import KINDS, as_heavy_jpeg, fitted, of_components, parts, with_images

import cbns
from cbns.domains.augment.images import blurred, noisy
from cbns.domains.data.batch import Objects
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Question, Split
from cbns.executors.interpreter import execute
from cbns.inference.predictive.calibration import apply_platt, fit_platt
from cbns.inference.predictive.correctness import CORRECTNESS, Correctness, Signals
from cbns.inference.scoring.weighted_scores import calibration_error
from cbns.models.perception.scenes import given_scene

_SETTINGS = ("gold scenes", "pixels", "heavy JPEG")
_ORDINARY = ("on gold scenes", "from pixels", "under heavy JPEG")
_ROWS = ("mle", "CBNS", "CBNS's mean weights", "an ensemble of points")
# No other model can find an image unfamiliar, or a question past its operations.
_ONLY_SHIPPED = (
    *("by people, for the shipped model", "about very blurred images", "about very noisy images"),
    *("about photographs", "meant for photographs", "that no operation expresses", "about blank images"),
)
_COUNTS = {
    "people": 0.2,
    "photographs": 0.2,
    "very": 0.2,
}  # beside an ordinary question
_FALSE_PREMISE = 0.5  # which makes them a tenth of the mix
_NONSENSE = "none"  # the answer to a question that has no answer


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
            limit = np.mean([_limit_of_chance(run.confidence) for run in runs])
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
        found.append((calibration_error(correct, confidence).value, _limit_of_chance(confidence)))
    return "{:.3f} ({:.3f})".format(*np.mean(found, 0))


def _kept(keep: Path, row: str, setting: str, seed: int) -> Path:
    return keep / "results" / "-".join(f"{row} {setting} {seed}".replace("'", "").split())


def _difference(row: Any, score: str) -> str:
    value, low, high = (row[f"{score}_difference{end}"] for end in ("", "_low", "_high"))
    return "" if np.isnan(value) else f"{value:+.3f} [{low:+.3f}, {high:+.3f}]"


def _limit_of_chance(confidence: np.ndarray) -> float:
    """0.02 over the 95th percentile of the calibration error that these confidences have if true."""
    rng = np.random.default_rng(0)
    errors = [
        calibration_error(rng.random(len(confidence)) < confidence, confidence).value for _ in range(200)
    ]
    return float(np.percentile(errors, 95)) + 0.02


@shared_options
def correctness(data: Path, keep: Path, jobs: int, seeds: int) -> None:
    """Fits the weights of the model of correctness, on `train` questions that the models did not have."""
    work = [*((kind, seed) for seed in range(seeds) for kind in KINDS), ("shipped", 0)]
    *ours, shipped = side_by_side(jobs, (delayed(_signals)(*one, data, keep) for one in work))
    click.echo(f"{machine()}\n")
    _fit("Every new model", [*chain(*ours), *(row for row in shipped if row[0] in _ONLY_SHIPPED)])
    _fit("The shipped model", shipped, guesses=False)


def _fit(title: str, rows: list, guesses: bool = True) -> None:
    case, probability, right, signals = zip(*rows, strict=True)
    case, probability, right = np.array(case), np.array(probability), np.array(right)
    signals = [Signals(*one) for one in signals]
    by_word = _COUNTS | ({"false": _FALSE_PREMISE} if guesses else {})
    counts = np.array([next((count for word, count in by_word.items() if word in name), 1) for name in case])
    rule = Correctness.fit(probability, signals, right, counts, guesses)
    stated = np.array(list(map(rule, probability, signals)))
    click.echo(f"{title}: {rule}\n")
    lines = (
        [name, f"{some.sum():,}", *(f"{column[some].mean():.3f}" for column in (right, probability, stated))]
        for name in dict.fromkeys(case)
        for some in [case == name]
    )
    print_table(["questions", "answers", "right", "mean probability", "mean confidence"], lines)


def _signals(kind: str, seed: int, data: Path, keep: Path) -> list:
    record, noted = keep / f"signals-{kind}-{seed}.json", []
    rows = json.loads(record.read_text()) if record.exists() else []
    model = cbns.CBNS.pretrained(device="cpu") if kind == "shipped" else fitted(kind, data, seed, keep)
    predictive = replace(model._predictive(), rule=lambda *given: noted.append(given) or len(noted) - 1)
    predictive = predictive.only(0) if kind == "points" else predictive  # which is `mle`
    for name, split, gold_scenes in _for_shipped(data) if kind == "shipped" else _held_out(data, seed):
        if name not in {row[0] for row in rows}:
            for question, one in zip(split, predictive.predict(split, gold_scenes), strict=True):
                probability, signals = noted[one.confidence]
                rows.append((name, probability, one.answer == question.answer, signals))
            keep.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(rows))
    return rows


def _held_out(data: Path, seed: int) -> Iterator[tuple[str, Split, bool]]:
    others, some = parts(data, seed)[1], partial(_some, np.random.default_rng(seed))
    pictured = with_images(others).by_image(60, seed=seed)[1]
    yield "on gold scenes", some(others, 400), True
    yield "from pixels", some(pictured, 400), False
    yield "under heavy JPEG", with_images(some(pictured, 200), as_heavy_jpeg), False
    yield "by people", some(_humans(data), 100), True
    yield "with a false premise", _false_premises(some(others, 300))[:50], True
    yield "with a false premise, from pixels", _false_premises(some(pictured, 500))[:250], False


def _for_shipped(data: Path) -> Iterator[tuple[str, Split, bool]]:
    """It has seen every `train` image, so its ordinary questions are about new renders."""
    rng, train = np.random.default_rng(0), with_images(load(data / "clevr")["train"])
    renders = cbns.generate("clevr", images=60, seed=100)["train"]
    yield "about new renders", renders, False
    yield "under heavy JPEG", with_images(renders[:200], as_heavy_jpeg), False
    yield "with a false premise, from pixels", _false_premises(renders)[:150], False
    yield "by people, for the shipped model", _humans(data), True
    for name, change in {
        "blurred": partial(blurred, pixels=8),
        "noisy": partial(noisy, levels=60, rng=rng),
    }.items():
        yield f"about very {name} images", with_images(_some(rng, train, 15), change), False
    asked = _some(rng, train, 300)
    photographs = GivenImages(
        dict(zip({q.image: 0 for q in asked}, sorted(data.glob("photos/images/train/*.jpg")), strict=False))
    )
    yield (
        "about photographs",
        replace(asked, questions=[replace(q, answer=_NONSENSE) for q in asked], images=photographs),
        False,
    )
    [file] = data.glob("photos/questions/vqa_train*questions*.json")
    texts = [one["question"] for one in json.loads(file.read_text())["questions"]]
    foreign = [
        Question(q.index, text, q.image, _NONSENSE) for q, text in zip(asked, texts[::7], strict=False)
    ]
    yield "meant for photographs", replace(asked, questions=foreign), True
    kinds = ("cubes", "spheres", "cylinders", "red things", "metal objects", "small things", "blue balls")
    texts = [
        f"How many {word} {a} than {b}?" for word in ("more", "fewer") for a, b in permutations(kinds, 2)
    ]
    sums = [Question(q.index, text, q.image, _NONSENSE) for q, text in zip(asked, texts, strict=False)]
    yield "that no operation expresses", replace(asked, questions=sums), True
    nouns = ("horse", "chair", "bottle", "lamp", "train", "apple", "window", "plate", "bird", "book")
    forms = (
        "How many {}s are there?",
        "What color is the {}?",
        "Is the {} left of the cube?",
        "Is there a {}?",
    )
    texts = [form.format(noun) for noun in nouns for form in forms]
    others = [Question(q.index, text, q.image, _NONSENSE) for q, text in zip(asked, texts, strict=False)]
    yield "about things of another world", replace(asked, questions=others), True
    counts = [Question(row, "How many objects are there?", str(row), _NONSENSE) for row in range(30)]
    blank = {q.image: torch.full((3, 320, 480), 60 + 3 * q.index, dtype=torch.uint8) for q in counts}
    yield "about blank images", replace(asked, questions=counts, images=GivenImages(blank)), False


def _humans(data: Path) -> Split:
    split = cbns.load(data / "clevr", questions=data / "clevr-humans/CLEVR-Humans-train.json")["train"]
    return split[[q.image in split.scenes and q.answer is not None for q in split]]


def _false_premises(split: Split) -> Split:
    """Each question is moved to another's scene, and kept if its own program fails there."""
    moved = [
        replace(q, image=other.image, answer=_NONSENSE) for q, other in zip(split, split[::-1], strict=True)
    ]
    scene = given_scene(split.domain, Objects.of(split.domain, [split.scenes[q.image] for q in moved]))
    fails = execute(
        split.domain, split.domain.encode(q.program for q in moved), scene, torch.arange(len(moved))
    )
    return replace(split, questions=moved)[(fails.invalid_at > 0).tolist()]


def _some(rng: np.random.Generator, split: Split, count: int) -> Split:
    return split[sorted(rng.choice(len(split), count, replace=False).tolist())]


if __name__ == "__main__":
    main()
