"""The shipped model's figures. DATA holds clevr/, clevr-humans/ and closure/."""

import itertools
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import measure
import numpy as np
import trials
from judging import cell
from signals import limit_of_chance
from small_clevr import with_images

import cbns
from cbns.domains.data.splits import Question, Split
from cbns.inference.scoring import metrics
from cbns.inference.scoring.weighted_scores import calibration_error

_DATA = click.argument("data", type=click.Path(exists=True, path_type=Path))
_HUMANS, _CLOSURE = "clevr-humans/CLEVR-Humans-val.json", "closure/closure_train_questions.json"
_ABSENT = (
    "What material is the {}?|How big is the {}?|How many things are left of the {}?|Is the {} shiny?|"
    "Is there anything behind the {}?|What is the object closest to the {} made of?|Are all the {}s small?|"
    "Is the {} the same size as the leftmost object?|What size is the frontmost {}?"
)
_OUTSIDE = (
    "How many {}s are there?|What color is the {}?|Is there a {}?|Is the {} left of the largest object?|"
    "Count the small {}s."
)
_OUTSIDERS = (
    "dog person car cone pyramid tube bell clock cup torus chair window lamp word pixel triangle star bottle "
    "shadow light camera wall table floor corner reflection"
)
_OTHER_QUESTIONS = (
    "What time is it?|Who made this picture?|Why is the cube there?|How heavy is the largest object?|"
    "What is the weather like?|Is it raining?|How much does the ball cost?|Are there any pink things?|"
    "How many wooden cubes are there?|What is two plus two?|Where was this photo taken?|Is the cube happy?|"
    "How many sides does the largest object have?|What is the capital of France?|Is anything moving?"
)


@click.group()
def main() -> None:
    click.echo(f"{measure.machine()}\n")


@main.command()
@_DATA
def figures(data: Path) -> None:
    """Answers and confidences on each set of questions."""
    model, val = cbns.CBNS.pretrained(device="cpu"), _val(data)
    humans = cbns.load(data / "clevr", questions=data / _HUMANS)["val"]
    sets = {
        "CLEVR, pixels": (with_images(val), False),
        "CLEVR, gold scenes": (val, True),
        "CLEVR-Humans, gold scenes": (humans, True),
        "CLEVR-Humans, pixels": (with_images(humans), False),
        "CLOSURE, gold scenes": (cbns.load(data / "clevr", questions=data / _CLOSURE)["train"], True),
        "new wordings, gold scenes": (trials.posed(trials.wordings("for-the-test"), val, 1), True),
        "two of CLEVR's joined, gold scenes": (trials.joined(val, 300), True),
        "`generate clevr-wide`, pixels": (cbns.generate("clevr-wide", images=40, seed=101)["train"], False),
    }
    _table({name: partial(model.predict, split, gold_scenes=gold) for name, (split, gold) in sets.items()})


@main.command()
@_DATA
def shift(data: Path) -> None:
    """CLEVR's val images made worse, and the generator's shifts."""
    model, val, rng = cbns.CBNS.pretrained(device="cpu"), with_images(_val(data)), np.random.default_rng(0)

    def damaged(change: Callable) -> cbns.Result:
        return model.predict(with_images(val[::2], change))

    def generated(name: str) -> cbns.Result:
        return model.predict(cbns.generate("clevr", images=240, shift=name, seed=102)["val"])

    rows = {name: partial(damaged, change) for name, change in trials.shifts(rng).items()}
    _table(rows | {f"`--shift {name}`": partial(generated, name) for name in ("occlusion", "objects")})


@main.command()
@_DATA
def images(data: Path) -> None:
    """CLEVR's val images as people edit them, and with things that training never showed."""
    model, val = cbns.CBNS.pretrained(device="cpu"), with_images(_val(data))
    _table(
        {name: partial(model.predict, split[:: 1 + len(split) // 400]) for name, split in trials.edits(val)}
    )
    click.echo()
    _table({name: partial(model.predict, split) for name, split in trials.strangers(val)})


@main.command()
@_DATA
def abstention(data: Path) -> None:
    """Questions that should get none but a guess, about the val images that have a scene."""
    model, val, rng = cbns.CBNS.pretrained(device="cpu"), with_images(_val(data)), np.random.default_rng(0)
    names = [name for name in dict.fromkeys(question.image for question in val) if name in val.scenes]
    colors, shapes = (cbns.CLEVR.attributes[name] for name in ("color", "shape"))
    absent = []
    for name in names:
        there = {
            (colors[color], shapes[shape]) for _, color, _, shape in val.scenes[name].attributes.tolist()
        }
        missing = [" ".join(pair) for pair in itertools.product(colors, shapes) if pair not in there]
        absent += [(frame.format(rng.choice(missing)), name) for frame in _ABSENT.split("|")]
    outside = [frame.format(noun) for frame in _OUTSIDE.split("|") for noun in _OUTSIDERS.split()]
    asked = {
        "presupposes an absent object": absent,
        "is about things outside the domain": zip(
            [*outside, *_OTHER_QUESTIONS.split("|")], itertools.cycle(names)
        ),
        "is one of CLEVR's own": [(question.text, question.image) for question in val],
    }
    click.echo("| the question | questions | abstains | mean confidence |\n| --- | --- | --- | --- |")
    for kind, rows in asked.items():
        split = replace(val, questions=[Question(number, *row) for number, row in enumerate(rows)])
        result = model.predict(split)
        share = metrics.proportion(result.abstain, metrics.clusters_of(split.domain, split))
        click.echo(f"| {kind} | {len(split)} | {cell(share, '.1%')} | {result.confidence.mean():.3f} |")


@main.command()
@_DATA
def start(data: Path) -> None:
    """A whole `cbns ask` against importing torch and Pyro, in turn, nine times."""
    image = min((data / "clevr/images/val").iterdir())
    ask = partial(
        measure.cbns, "ask", image, "How many cubes are left of the largest thing?", "--device", "cpu"
    )
    bare = partial(measure.run, sys.executable, "-c", "import torch, pyro")
    ours, theirs = zip(*((ask().seconds, bare().seconds) for _ in range(9)), strict=True)
    click.echo(f"ask {measure.spread(ours)} s; import {measure.spread(theirs)} s")
    click.echo(f"ratio of medians {statistics.median(ours) / statistics.median(theirs):.2f}")


def _val(data: Path) -> Split:
    return cbns.load(data / "clevr")["val"]


def _table(rows: dict[str, Callable[[], cbns.Result]]) -> None:
    columns = (
        "questions|right|mean confidence|abstains|at 0.9 or more|of those, right|sure and wrong|"
        "calibration error (its limit)|AUROC"
    )
    click.echo(f"| | {columns.replace('|', ' | ')} |\n{'| --- ' * 10}|")
    for name, predict in rows.items():
        result = predict()
        result = result[[answer is not None for answer in result.answer]]
        right, sure = result.to_frame()["correct"].to_numpy(bool), result.confidence >= 0.9
        clusters = metrics.clusters_of(result.domain, result._origin.split)
        judged = (right, result.confidence, clusters)
        mark = " †" * int((~right).sum() < metrics.FEWEST_ERRORS)
        limit = limit_of_chance(result.confidence)
        cells = (
            f"{len(result):,}",
            cell(metrics.proportion(right, clusters), ".1%"),
            f"{result.confidence.mean():.3f}",
            f"{result.abstain.mean():.1%}",
            f"{sure.mean():.1%}",
            cell(metrics.proportion(right[sure], clusters[sure]) if sure.any() else None, ".1%"),
            f"{(sure & ~right).mean():.1%}",
            f"{calibration_error(right, result.confidence).value:.3f} ({limit:.3f}){mark}",
            cell(metrics.auroc(*judged), ".3f") + mark,
        )
        click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
