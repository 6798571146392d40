"""Which labels perception needs, on 200 images of a world that comes from a DataFrame."""

import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import buttons
import click
from kept_runs import cell, value_at
from measure import machine, print_table

import cbns

_IMAGES, _HELD_OUT, _QUESTIONS_EACH, _PROGRAMS = 200, 50, 20, 200
_PARSER_STEPS = 300


class Row(NamedTuple):
    method: type
    folder: str
    perception_steps: int | None  # None is the method's default


_ROWS = {
    "CBNS, object labels": Row(cbns.CBNS, "labelled", 300),
    "CBNS, answers alone": Row(cbns.CBNS, "unlabelled", None),
    "Prob-NMN, answers alone": Row(cbns.ProbNMN, "unlabelled", None),
}
_FORMS = {
    "answers": ".1%",
    "programs": ".1%",
    "objects found": ".1%",
    "Brier score": ".3f",
    "of a constant": ".3f",
    "CPU-seconds": ".0f",
}


@click.command()
@click.option("--seeds", default=3, help="Seeds from 0 to one less than this.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the data here, to look at or train on.")
def main(seeds: int, keep: Path | None) -> None:
    """Print the mean and standard deviation over training seeds. The data is the same for all."""
    questions, objects = buttons.generate(_IMAGES, _QUESTIONS_EACH, seed=0)
    with tempfile.TemporaryDirectory() as scratch:
        root = keep or Path(scratch)
        for name, labels in {"labelled": objects, "unlabelled": None}.items():
            cbns.from_frame(questions, buttons.BUTTONS, objects=labels, held_out=_HELD_OUT).save(root / name)
        scores = {label: [_scores(root, label, seed) for seed in range(seeds)] for label in _ROWS}
    click.echo(f"{machine()}\n")
    lines = [
        [label, *(cell(runs, form, value_at(column)) for column, form in _FORMS.items())]
        for label, runs in scores.items()
    ]
    for name, accuracy in scores[next(iter(_ROWS))][0]["baselines"].items():
        lines.append([name.replace("_", "-"), f"{accuracy:.1%}", *[""] * (len(_FORMS) - 1)])
    print_table(["method", *_FORMS], lines)


def _scores(root: Path, label: str, seed: int) -> dict[str, Any]:
    row = _ROWS[label]
    train, val = cbns.load(root / row.folder)["train"], cbns.load(root / "labelled")["val"]
    start = time.process_time()
    model = row.method(train.domain, device="cpu").fit(
        train,
        programs=_PROGRAMS,
        seed=seed,
        parser_steps=_PARSER_STEPS,
        perception_steps=row.perception_steps,
    )
    seconds, scored = time.process_time() - start, model.evaluate(val)
    click.echo(f"{label}, seed {seed}, {seconds:.0f} CPU-seconds\n{model.supervision}\n{scored}\n", err=True)
    return {
        "answers": scored.accuracy.value,
        "programs": scored.program_exact_match.value,
        "objects found": scored.objects.found.value if scored.objects else None,
        "Brier score": scored.brier.value,
        "of a constant": scored.brier_of_constant,
        "CPU-seconds": seconds,
        "baselines": {name: estimate.value for name, estimate in scored.baselines.items()},
    }


if __name__ == "__main__":
    main()
