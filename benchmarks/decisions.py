"""Whether answer sets cover, and selective answers err, as often as they promise."""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from measure import machine, print_table

import cbns
from cbns.inference.predictive.calibration import Calibration
from cbns.inference.scoring import metrics

MAX_ERROR = 0.01


def _weak(domain) -> cbns.CBNS:
    return cbns.CBNS(domain, parts={"answer_loss": False})


def covered(split, sets) -> np.ndarray:
    return np.array([question.answer in answers for question, answers in zip(split, sets, strict=True)])


def clevr(data_folder: Path, runs: Path, seeds: int) -> Iterator[tuple]:
    """Calibrated on reserved `train` images, and scored on the questions of `val` that have an image."""
    data = cbns.load(data_folder)
    val = data["val"][[question.image in data["val"].images for question in data["val"]]]
    images = metrics.clusters_of(data.domain, val)
    yield "seed", "answers right", "promised", "covered", "mean over images", "answers in a set"
    for seed in range(seeds):
        options = {"programs": 90, "perception_steps": 500, "calibration_images": 60, "seed": seed}
        model = _weak(data.domain).fit(data["train"], **options, out=runs / f"clevr-{seed}", resume=True)
        result = model.predict(val)
        for coverage in (0.9, 0.95):
            sets = result.answer_sets(coverage)
            holds = covered(val, sets)
            share = metrics.proportion(holds, images)
            yield (
                seed,
                f"{result.to_frame().correct.mean():.1%}",
                f"{coverage:.0%}",
                f"{share.value:.1%} [{share.low:.1%}, {share.high:.1%}]",
                f"{(np.bincount(images, holds) / np.bincount(images)).mean():.1%}",
                f"{np.mean([len(answers) for answers in sets]):.2f}",
            )


def shapes(runs: Path, seeds: int, splits: int) -> Iterator[tuple]:
    """7,000 held-out `train` images are split anew each time: 3,000 to calibrate, and the rest to test."""
    data = cbns.generate("shapes", images=12_288)
    yield (
        *("seed", "tested on", "answers right", "99% sets cover", "answers in a set"),
        *("answered", "wrong among them", "splits above 1%"),
    )
    for seed in range(seeds):
        train, pool = data["train"].by_image(7000, seed=seed)
        options = {"programs": 15, "parser_steps": 250, "perception_steps": 150, "seed": seed}
        model = _weak(data.domain).fit(train, **options, out=runs / f"shapes-{seed}", resume=True)
        held, other = model.predict(pool), model.predict(data["val"])
        scores = {"held-out `train`": [], "`val`": []}
        rng = np.random.default_rng(seed)
        for _ in range(splits):
            calibrating, testing = np.split(rng.permutation(len(pool)), [3000])
            # As `model.calibrate` does, but without predicting again for each split.
            calibration = Calibration.of(pool[calibrating], held[calibrating], 100, 0, False)
            for name, result in zip(scores, (held[testing], other), strict=True):
                scores[name].append(decisions(result, calibration))
        for name, rows in scores.items():
            right, cover, size, answered, wrong = np.array(rows).T
            yield (
                *(seed, name, f"{right.mean():.1%}", spread(cover, ".2%"), spread(size, ".2f")),
                *(spread(answered, ".0%"), spread(wrong, ".2%"), f"{(wrong > MAX_ERROR).sum()} of {splits}"),
            )


def decisions(result: cbns.Result, calibration: Calibration) -> tuple[float, ...]:
    state = replace(result._origin.state, calibration=calibration)
    result = replace(result, _origin=replace(result._origin, state=state))
    split, sets = result._origin.split, result.answer_sets(0.99)
    right, answered = covered(split, zip(result.answer)), ~result.selective(MAX_ERROR).abstain
    wrong = (~right[answered]).sum() / max(answered.sum(), 1)
    return right.mean(), covered(split, sets).mean(), np.mean(list(map(len, sets))), answered.mean(), wrong


def spread(values: np.ndarray, form: str) -> str:
    return f"{values.mean():{form}} ± {values.std(ddof=1):{form}}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clevr", type=Path, help="CLEVR's folder. Without it, SHAPES is generated.")
    parser.add_argument("--seeds", type=int, default=3, help="A CLEVR fit takes about 4 minutes.")
    parser.add_argument("--splits", type=int, default=100, help="of SHAPES' held-out images")
    parser.add_argument("--keep", type=Path, help="A folder for the runs. Finished ones are used again.")
    arguments = parser.parse_args()
    logging.getLogger("cbns").setLevel(logging.ERROR)
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        if arguments.clevr:
            lines = clevr(arguments.clevr, folder, arguments.seeds)
        else:
            lines = shapes(folder, arguments.seeds, arguments.splits)
        print_table(next(lines), lines)
