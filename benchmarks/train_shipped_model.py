"""Trains the shipped model from scratch, by one `fit`. `shipped_correctness.py` then fits its confidence."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

import cbns
from cbns.domains.clevr.wordings import WordingWriter
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Question, Split
from cbns.executors.programs import BOOLEAN, Program
from cbns.guides.families import Mixture, VariationalDropout

DOMAIN = cbns.CLEVR_WIDE
STEPS = {"parser_steps": 8500, "perception_steps": 5000, "joint_steps": 40}
READING = {"augmentation": False, "corpus": True, "checking": True, "readings": True}
SEEING = {"rough_images": True, "unknown_objects": True, "framing": True}
# With many draws, an answer that all of them give is hardly ever wrong by chance.
DECIDING = {"imaginary_draws": 0.1, "least_p_valid": 0.25}
GUIDE = {"parser": Mixture(2, VariationalDropout()), "perception": VariationalDropout()}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WRITTEN, JOINED = 170_000, 12_000  # questions from the grammar, and pairs of CLEVR's own
RENDERS = {None: 200, "occlusion": 50, "objects": 30}
HELD_OUT_IMAGES, HELD_OUT_HUMANS = 24, 288


def real_parts(data: Path) -> tuple[list[Split], list[Split]]:
    """CLEVR's and CLEVR-Humans' `train`: what the fit has of each, and what is left for its confidence."""
    ours, others = cbns.load(data / "clevr")["train"].by_image(HELD_OUT_IMAGES)
    humans = cbns.load(data / "clevr", questions=data / "clevr-humans/CLEVR-Humans-train.json")["train"]
    taught = humans[:-HELD_OUT_HUMANS]
    unseen = {question.image for question in others}
    return [ours, taught[[q.image not in unseen for q in taught]]], [others, humans[-HELD_OUT_HUMANS:]]


def written(count: int, seed: int = 0) -> list[Question]:
    """They are about no image, and have no answers."""
    writer = WordingWriter(DOMAIN, seed)
    phrases = (writer.question() for _ in range(count))
    return [_labelled(text, DOMAIN.program(tokens)) for tokens, text in phrases]


def joined(split: Split, count: int) -> list[Question]:
    """Two of its yes-or-no questions at a time."""
    rng = np.random.default_rng(0)
    parts = [(q, program) for q in split if (program := q.program) and program[-1].output == BOOLEAN]
    found: list[Question] = []
    while len(found) < count:
        (one, first), (other, second) = (parts[row] for row in rng.integers(len(parts), size=2))
        word = rng.choice(["and", "or"])
        program = Program([*first, *second, DOMAIN.token(word)])
        if program.depth <= DOMAIN.max_depth and len(program) <= DOMAIN.max_steps:
            found.append(_labelled(f"{one.text.rstrip('?')} {word} {other.text}", program))
    return found


def _labelled(text: str, program: Program) -> Question:
    return Question(0, text, "none", read_program=partial(Program, program))


def together(splits: dict[str, Split], more: list[Question], with_images: bool = True) -> Split:
    """Each image's name is prefixed with the first word of its split's."""
    questions, scenes, images = list(more), {}, {}
    for name, split in splits.items():
        prefix = name.split()[0]
        questions += [replace(question, image=f"{prefix}/{question.image}") for question in split]
        for image in dict.fromkeys(question.image for question in split):
            scenes[f"{prefix}/{image}"] = split.scenes[image]
            if with_images and image in split.images and f"{prefix}/{image}" not in images:
                images[f"{prefix}/{image}"] = split.picture(image).pixels
    return Split(DOMAIN, "the shipped model's data", questions, GivenImages(images), scenes.copy)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="runs/shipped", help="It goes on from there.")
def main(data: Path, out: Path) -> None:
    """DATA holds clevr/ and clevr-humans/."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # late in a long fit, they would take most of the time
    (clevr, humans), _ = real_parts(data)
    splits = {"clevr": clevr, "clevr again": clevr, "clevr by people": humans}
    for seed, (shift, count) in enumerate(RENDERS.items(), 1):
        made = cbns.generate("clevr", images=count * (8 if shift else 1), shift=shift, seed=seed)
        splits[f"renders-{seed}"] = made["val" if shift else "train"]
    model = cbns.CBNS(DOMAIN, parts=READING | SEEING | DECIDING, guide=GUIDE, encoder=ENCODER, device="cpu")
    model.fit(together(splits, written(WRITTEN) + joined(clevr, JOINED)), **STEPS, out=out, resume=True)


if __name__ == "__main__":
    main()
