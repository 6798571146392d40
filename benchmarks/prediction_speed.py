"""What posterior prediction costs, with the shipped model. CLEVR is a folder in that layout."""

import json
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import click
import measure
import numpy as np
import torch

import cbns
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question, Split
from cbns.executors.bitmask import PackedScenes, execute_exactly
from cbns.executors.scenes import Scene
from cbns.inference.predictive.batches import in_batches

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import interpreter

_CLEVR = click.argument("clevr", type=click.Path(exists=True, path_type=Path))
_DRAWS = 200


@click.group()
def main() -> None:
    click.echo(f"{measure.machine()}\n")


@main.command()
@_CLEVR
def executor(clevr: Path) -> None:
    """2,000 real programs, each on 200 scenes that perception drew. Each side has its own form of them."""
    asked, domain = _asked(clevr, images=200, each=10), cbns.CLEVR
    first = cbns.CBNS.pretrained(device="cpu")._predictive(_DRAWS).only(0)
    predictive, parts = replace(first, draws_at_once=_DRAWS, views=1), []  # so that there is one chunk
    for some in in_batches(asked[::10], False, 16):
        batch = some.batch(predictive.model.domain, predictive.model.vocabulary)
        parts.append(predictive.traces(some, batch)(predictive.rounds[0][0]).runs.scenes.scene)
    scene = Scene(
        *(
            torch.cat([getattr(part, name) for part in parts], 1)
            for name in ("exists", "attributes", "relations")
        )
    )
    programs, image_of = [question.program for question in asked], torch.arange(len(asked)) // 10
    ids, texts = domain.encode(programs), [[token.text for token in program] for program in programs]
    packed, plain = PackedScenes.of(domain, scene), [_plain(scene, image) for image in range(200)]
    found = {}

    def interpreted() -> None:
        found["plain"] = [
            [_interpret(text, drawn) for drawn in plain[row // 10]] for row, text in enumerate(texts)
        ]

    def executed(scenes: PackedScenes) -> None:
        found["ours"] = execute_exactly(domain, ids, scenes, image_of)

    measure.side_by_side("execution", {"interpreter": interpreted, "ours": partial(executed, packed)}, 5)
    with_packing = {"interpreter": interpreted, "ours": lambda: executed(PackedScenes.of(domain, scene))}
    measure.side_by_side("with the time to pack the scenes", with_packing, 3)
    rows = zip(found["ours"].result.tolist(), found["ours"].invalid_at.tolist(), strict=True)
    ours = [[step or domain.answers[answer] for answer, step in zip(*row, strict=True)] for row in rows]
    assert ours == found["plain"], "the results differ"
    click.echo(f"All {len(asked) * _DRAWS:,} results are equal.")


@main.command()
@_CLEVR
def network(clevr: Path) -> None:
    """`predict` with 100 draws against the detector and the glimpses alone, on 100 images of 10 questions."""
    asked, model = _asked(clevr, images=100, each=10), cbns.CBNS.pretrained(device="cpu")
    images = torch.stack([asked.picture(question.image).pixels for question in asked[::10]])
    features = torch.no_grad()(model._predictive().model.features)
    works = {
        "predict": partial(model.predict, asked),
        "forward pass": lambda: [features(Batch(images=some)) for some in images.split(17)],
    }
    measure.side_by_side("10 questions an image", works, 5)


@main.command()
@_CLEVR
@click.option("--questions", default=20_000)
@click.option("--repeats", default=1)
def jobs(clevr: Path, questions: int, repeats: int) -> None:
    """A whole `cbns predict` in one process of one thread, and in two. Each image comes with 10 questions.

    Two commands side by side, each with half of the questions, show what the machine's second core can give.
    """
    os.environ["OMP_NUM_THREADS"] = "1"
    asked = islice(cycle(_asked(clevr, images=250, each=10)), questions)
    rows = [{"question": question.text, "image_filename": question.image} for question in asked]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        whole, half = Path(scratch, "whole.json"), Path(scratch, "half.json")
        whole.write_text(json.dumps(rows))
        half.write_text(json.dumps(rows[: questions // 2]))
        options = ("--split", "train", "--device", "cpu", "--out", "-")

        def predict(file: Path, jobs: int = 1) -> measure.Measured:
            return measure.cbns("predict", clevr, *options, "--questions", file, "--jobs", jobs)

        def times() -> tuple[float, ...]:
            one, two, halves = predict(whole), predict(whole, 2), list(pool.map(predict, [half, half]))
            assert one.output == two.output, "the results differ"
            return one.seconds, two.seconds, max(run.seconds for run in halves)

        taken = np.array([times() for _ in range(repeats)])
    lines = zip(("1 job", "2 jobs", "two commands"), taken.T, (taken[:, :1] / taken).T, strict=True)
    measure.print_table(
        [f"{questions:,} questions", "seconds", "times as fast"],
        ([name, *map(measure.spread, figures)] for name, *figures in lines),
    )
    click.echo("One job and two give the same output.")


def _asked(clevr: Path, images: int, each: int) -> Split:
    """An image with too few questions of its own borrows some from images that are not used."""
    train, by_image = cbns.load(clevr)["train"], defaultdict(list)
    for question in train:
        by_image[question.image].append(question)
    names = [name for name in by_image if name in train.images]
    spare = cycle(
        [question for name in by_image if name not in names[:images] for question in by_image[name]]
    )
    questions = [
        Question(0, question.text, name, read_program=question.read_program)
        for name in names[:images]
        for kept in [by_image[name][:: max(len(by_image[name]) // each, 1)][:each]]
        for question in (*kept, *islice(spare, each - len(kept)))
    ]
    return Split(train.domain, train.source, questions, train.images)


def _plain(scene: Scene, image: int) -> list[tuple[list, dict]]:
    """Each draw's objects and relations, without the slots that none of them fills."""
    domain, slots = cbns.CLEVR, int(scene.exists[:, image].any(0).nonzero().max()) + 1
    values = scene.attributes[:, image, :slots].nonzero()[:, -1].view(_DRAWS, slots, -1).tolist()
    rows = zip(
        scene.exists[:, image, :slots].tolist(),
        values,
        scene.relations[:, image, :, :slots, :slots].tolist(),
        strict=True,
    )
    return [
        (
            [
                {domain.attribute_of[domain.values[v]]: domain.values[v] for v in thing} if there else None
                for there, thing in zip(exists, things, strict=True)
            ],
            {
                name: [{j for j, related in enumerate(row) if related} for row in table]
                for name, table in zip(domain.relations, tables, strict=True)
            },
        )
        for exists, things, tables in rows
    ]


def _interpret(tokens: list[str], scene: tuple[list, dict]) -> str | int:
    try:
        return interpreter.label(interpreter.run(tokens, *scene)[-1])
    except interpreter.Invalid as failure:
        return failure.step


if __name__ == "__main__":
    main()
