"""Fits the shipped model's weights of correctness on held-out data, and puts the model in the package."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import trials
from msgspec import structs
from signals import fitted_rule, noted_signals
from small_clevr import with_images
from train_shipped_model import real_parts

import cbns
from cbns.domains.data.splits import Split
from cbns.inference.predictive.correctness import CORRECTNESS

_COUNTS = {"photographs": 0.3}  # beside an ordinary question


def held_out(data: Path) -> Iterator[tuple[str, Split, bool]]:
    (_, (clevr, humans)), rng = real_parts(data), np.random.default_rng(0)
    some = partial(trials.some, rng)
    yield "in new wordings", trials.posed(trials.wordings("for-confidence"), humans, 2), True
    yield "by people", humans[[question.answer is not None for question in humans]], True
    yield "two joined", trials.joined(clevr, 100), True
    yield "from pixels", some(clevr, 700), False
    yield "with a false premise", trials.false_premises(some(clevr, 300), readings=True)[:100], False
    for name, change in trials.shifts(rng).items():
        yield name, with_images(some(clevr, 60), change), False
    for name, split in (*trials.edits(some(clevr, 150)), *trials.strangers(clevr)):
        yield name, some(split, min(len(split), 50)), False
    yield "under occlusion", cbns.generate("clevr", images=120, shift="occlusion", seed=50)["val"], False
    yield from trials.foreign(data, clevr)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--run", type=click.Path(exists=True, path_type=Path), default="runs/shipped")
@click.option("--out", type=click.Path(path_type=Path), default="api/shipped")
def main(data: Path, run: Path, out: Path) -> None:
    """DATA holds clevr/, clevr-humans/ and photos/."""
    model = cbns.CBNS.load(run, device="cpu")
    rows = noted_signals(model._predictive(), held_out(data), run.with_suffix(".signals.json"))
    # These answers say nothing of a single fit, which a refit can make of the model.
    rule = structs.replace(fitted_rule(rows, _COUNTS), single_fit=CORRECTNESS.single_fit)
    model._state = replace(model._state, correctness=rule)
    model.save(out, force=True)


if __name__ == "__main__":
    main()
