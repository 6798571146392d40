"""`cbns train cbns` on a detection set, by one command, and how well it then counts each class in `val`."""

import os
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import click
import measure
import numpy as np
from judging import COLUMNS, Judged, cell
from measure import print_table

import cbns
from cbns.domains.data.splits import Split
from cbns.inference.predictive.prediction import probability_of
from cbns.inference.scoring import metrics
from cbns.models.perception.proposals import CACHE

_IMAGINARY = 1.0  # images, which are spread over the counts so that the frequencies rule none out


def counts(split: Split) -> dict[str, Split]:
    """The plain counting questions of each class."""
    rows = defaultdict(list)
    for row, question in enumerate(split):
        if question.text.startswith("How many") and question.text.endswith(" are there?"):
            rows[question.text.removeprefix("How many ").removesuffix(" are there?")].append(row)
    return {name: split[some] for name, some in rows.items() if name != "objects"}


def frequencies(train: Split, slots: int) -> np.ndarray:
    """Each count's share in `train`, with one more image whose count is geometric about their mean."""
    marked = np.array([int(question.answer) for question in train]).clip(max=slots)
    geometric = (marked.mean() / (1 + marked.mean())) ** np.arange(slots + 1)
    return (np.bincount(marked, minlength=slots + 1) + _IMAGINARY * geometric / geometric.sum()) / (
        len(marked) + _IMAGINARY
    )


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--run", type=click.Path(path_type=Path), help="Keep the run here, or score the one that is.")
@click.option(
    "--cached", is_flag=True, help="Use the detector's kept features, so that the time is a refit's."
)
def main(folder: Path, run: Path | None, cached: bool) -> None:
    click.echo(measure.machine())
    with tempfile.TemporaryDirectory() as scratch:
        run, usual = run or Path(scratch, "run"), dict(os.environ)
        if not run.exists():
            os.environ.update({} if cached else {CACHE: scratch})
            trained = measure.cbns("train", "cbns", folder, "--out", run)
            os.environ.pop(CACHE, None), os.environ.update(usual)
            click.echo(f"{trained.output}It took {trained.seconds:.0f} s and {trained.gigabytes:.1f} GB.")
        model, data = cbns.CBNS.load(run), cbns.load(folder)
        train, val = counts(data["train"]), counts(data["val"])
    every = [question for split in val.values() for question in split]
    result = model.predict(replace(data["val"], questions=every))
    predictions, rows, covered = iter(result), [], []
    for name, split in val.items():
        ours, true = (
            [next(predictions) for _ in split],
            np.array([int(question.answer) for question in split]),
        )
        score = np.log(
            [probability_of(str(n), one, len(data.domain.answers)) for n, one in zip(true, ours, strict=True)]
        )
        usual_share = frequencies(train[name], data.domain.layout.slots)
        gain = metrics.mean(score - np.log(usual_share[true]), np.arange(len(true)))
        covered += [one.interval[0] <= n <= one.interval[1] for n, one in zip(true, ours, strict=True)]
        shares = (
            [one.answer for one in ours] == true.astype(str),
            true == usual_share.argmax(),
            covered[-len(true) :],
        )
        width = np.mean([one.interval[1] - one.interval[0] + 1 for one in ours])
        rows.append(
            [
                name,
                *(f"{100 * np.mean(one):.0f}" for one in shares),
                f"{width:.1f}",
                f"{score.mean():.2f}",
                cell(gain, "+.2f"),
            ]
        )
    print_table(
        [
            "class",
            "exact, %",
            "the commonest count, %",
            "covered, %",
            "counts in the interval",
            "log score",
            "less the frequencies'",
        ],
        rows,
    )
    judged = Judged.of(every, result.answer, result.confidence)
    print_table(
        [*COLUMNS, "covered, %"],
        [[*judged.cells(), cell(metrics.proportion(np.array(covered), judged.images), ".1f", 100)]],
    )


if __name__ == "__main__":
    main()
