"""Trains the shipped model from scratch. Its two halves share no weight, so each has a process of its own."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed, parallel_config
from msgspec.structs import replace as changed

import cbns
from cbns.domains.clevr.everyday_questions import EverydayWriter
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Question, Split
from cbns.inference.predictive.correctness import Correctness
from cbns.runs.record import read_record, read_weights, write_run

PERCEPTION_STEPS, PARSER_STEPS = 8000, 20_000
ANSWER_STEPS, EVERYDAY_QUESTIONS, WORDED_RENDERS = 100, 150_000, 400
GARBLED_EVERY = 60
SINGLE = "variational-dropout"  # a mixture would make the package several times as large
# On train images, no answer that every draw gave was wrong, and no ordinary question had p_valid under 0.5.
DECIDING = {"imaginary_draws": 0.1, "least_p_valid": 0.25}
SEEING = {"rough_images": True, "familiarity": True}
# From `posterior.py correctness`, which must be run again for a new model.
CORRECTNESS = Correctness(3.98, 0.75, 0.0, 1.0, 1.53, 6.41, 0.54, 0.0, 0.0)
HUMANS = "clevr-humans/CLEVR-Humans-train.json"
RENDERS = {None: 200, "occlusion": 50, "objects": 30}


def joined(domain: cbns.Domain, splits: dict[str, Split], with_images: bool) -> Split:
    """Each image's name is prefixed with that of its split."""
    questions, scenes, images = [], {}, {}
    for prefix, split in splits.items():
        questions += [replace(question, image=f"{prefix}/{question.image}") for question in split]
        for name in dict.fromkeys(question.image for question in split):
            scenes[f"{prefix}/{name}"] = split.scenes[name]
            if with_images and name in split.images:
                images[f"{prefix}/{name}"] = split.picture(name).pixels
    return Split(domain, "the shipped model's data", questions, GivenImages(images), scenes.copy)


def train_perception(data: Path, out: Path, held_out: int, steps: int) -> None:
    real = cbns.load(data / "clevr")["train"]
    real = real.by_image(held_out)[0] if held_out else real
    splits = {"clevr": real[[question.image in real.images for question in real]]}
    for seed, (shift, count) in enumerate(RENDERS.items(), 1):
        made = cbns.generate("clevr", images=count * (8 if shift else 1), shift=shift, seed=seed)
        splits[f"renders-{seed}"] = made["val" if shift else "train"]
    model = cbns.CBNS(cbns.CLEVR, guide=SINGLE, parts={"answer_loss": "off", **SEEING}, device="cpu")
    split = joined(cbns.CLEVR, splits, with_images=True)
    model.fit(split, programs=1, parser_steps=1, perception_steps=steps, out=out, resume=True)


def everyday_questions(count: int) -> list[Question]:
    """They are about no image, and have no answers."""
    writer = EverydayWriter(np.random.default_rng(0))
    phrases = [writer.question() if number % GARBLED_EVERY else writer.garbled() for number in range(count)]
    return [
        Question(number, text, "none", read_program=partial(cbns.CLEVR_PLUS.program, tokens))
        for number, (tokens, text) in enumerate(phrases)
    ]


def train_parser(data: Path, out: Path, held_out: int, steps: int) -> None:
    humans = cbns.load(data / "clevr", questions=data / HUMANS)["train"]
    splits = {
        "clevr": cbns.load(data / "clevr")["train"],
        "renders": cbns.generate("clevr", images=WORDED_RENDERS, seed=4)["train"],
        "humans": humans[: len(humans) - held_out],
    }
    split = joined(cbns.CLEVR_PLUS, splits, with_images=False)
    split = replace(split, questions=[*everyday_questions(EVERYDAY_QUESTIONS), *split])
    model = cbns.CBNS(cbns.CLEVR_PLUS, guide=SINGLE, parts={"augmentation": False}, device="cpu")
    model.fit(split, parser_steps=steps, joint_steps=ANSWER_STEPS, out=out, resume=True)


def join(parser: Path, perception: Path, out: Path) -> None:
    """The parser's run, with all that the other learned from images."""
    reads, sees = (read_record(folder) for folder in (parser, perception))
    assert reads.training and sees.training
    visual = ("model.perception.", "guide.perception.", "losses.perception", "familiarity.", "fitted.")
    tensors = {n: tensor for n, tensor in read_weights(parser, reads).items() if not n.startswith(visual)}
    tensors |= {n: tensor for n, tensor in read_weights(perception, sees).items() if n.startswith(visual)}
    seen, given = sees.training.supervision, reads.training.supervision
    training = changed(
        reads.training,
        options=changed(reads.training.options, perception_steps=sees.training.options.perception_steps),
        supervision=changed(
            given,
            **{name: getattr(seen, name) for name in ("perception", "images", "labelled_images")},
            questions_without_image=0,
            questions_unused=0,
        ),
        random_layers=sees.training.random_layers | reads.training.random_layers,
        stages=sees.training.stages | reads.training.stages,
    )
    config = reads.config(cbns.CBNS.config_class)
    settings = changed(config, parts=changed(config.parts, **SEEING, **DECIDING)).settings
    record = changed(reads, training=training, settings=settings, perception_share=sees.perception_share)
    write_run(out, changed(record, correctness=CORRECTNESS), tensors)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", type=Path, help="holds clevr/ and clevr-humans/")
    options.add_argument(
        "--work", type=Path, default=Path("runs/shipped"), help="keeps the halves, to go on from"
    )
    options.add_argument("--out", type=Path, default=Path("api/shipped"))
    options.add_argument("--only", choices=("parser", "perception"), help="train one half, and join nothing")
    given = options.parse_args()
    halves = {"parser": (train_parser, PARSER_STEPS), "perception": (train_perception, PERCEPTION_STEPS)}
    with parallel_config("loky", inner_max_num_threads=1):
        Parallel(1 if given.only else 2)(
            delayed(train)(given.data, given.work / name, 0, steps)
            for name, (train, steps) in halves.items()
            if given.only in (None, name)
        )
    if not given.only:
        join(given.work / "parser", given.work / "perception", given.out)
