"""Trains the shipped model from scratch. Its two halves share no weight, so each has a process of its own."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import cbns
from cbns.domains.dataset import Question, Split
from cbns.domains.everyday_questions import EverydayWriter
from cbns.domains.images import GivenImages

PERCEPTION_STEPS = 10_000
ANSWER_STEPS, EVERYDAY_QUESTIONS, WORDED_RENDERS = 300, 120_000, 400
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
    model = cbns.CBNS(cbns.CLEVR, parts={"answer_loss": "off", "rough_images": True}, device="cpu")
    split = joined(cbns.CLEVR, splits, with_images=True)
    model.fit(split, programs=1, parser_steps=1, perception_steps=steps, out=out, resume=True)


def everyday_questions(count: int) -> list[Question]:
    """They are about no image, and have no answers."""
    writer, phrases = EverydayWriter(np.random.default_rng(0)), {}
    while len(phrases) < count:
        tokens, text = writer.question()[1]
        phrases[len(phrases)] = text, tokens
    return [
        Question(number, text, "none", read_program=partial(cbns.CLEVR_PLUS.program, tokens))
        for number, (text, tokens) in phrases.items()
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
    model = cbns.CBNS(cbns.CLEVR_PLUS, parts={"augmentation": False}, device="cpu")
    model.fit(split, parser_steps=steps, joint_steps=ANSWER_STEPS, out=out, resume=True)
