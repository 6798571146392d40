"""Trains the shipped photo model from scratch, by one `fit`, and stores it in half precision."""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

import cbns
from cbns.domains.data.images import GivenImages
from cbns.domains.data.naming import names_of
from cbns.domains.data.splits import Question, Split

STEPS = {"parser_steps": 6000, "perception_steps": 800}
_ASKED = 3
SOURCES = {"vqa": "vqa_{}_questions.json", "pope": "pope_{}.csv", "vsr": "vsr_{}.csv"}


def splits(photos: Path, name: str) -> dict[str, Split]:
    """By the source of their questions."""
    files = {source: photos / "questions" / file.format(name) for source, file in SOURCES.items()}
    return {source: cbns.load(photos, questions=file)[name] for source, file in files.items()}


def together(parts: dict[str, Split]) -> Split:
    """Each image goes by its file's name, and each question's family is its source."""
    questions, images, scenes = [], {}, {}
    for source, split in parts.items():
        questions += [replace(one, image=Path(one.image).name, family=source) for one in split]
        images |= {Path(name).name: path for name, path in split.images.sources.items()}
        scenes |= {Path(name).name: scene for name, scene in split.scenes.items()}
    return Split(cbns.PHOTOS, "photos", questions, GivenImages(images), scenes.copy)


def with_existence(split: Split) -> Split:
    """Also asks of each image for three classes that it has, and three that it lacks but might have."""
    names, rng, more = sorted({question.image for question in split}), np.random.default_rng(0), []
    classes = np.arange(len(cbns.PHOTOS.classes))
    present = np.array([np.isin(classes, split.scenes[name].attributes[:, 0]) for name in names])
    together_with = present.T @ present.astype(float)
    for name, has in zip(names, present, strict=True):
        if has.sum() >= _ASKED:
            weights = (has @ together_with + 0.1) * ~has
            chosen = (
                rng.choice(classes[has], _ASKED, False),
                rng.choice(classes, _ASKED, False, weights / weights.sum()),
            )
            for number in np.concatenate(chosen):
                text = f"Is there a {names_of(cbns.PHOTOS, cbns.PHOTOS.classes[number])[0]}?"
                more.append(Question(0, text, name, "yes" if has[number] else "no"))
    return replace(split, questions=[*split, *more])


class OnEveryImage(cbns.CBNS):
    """People's answers are few, so none is held out. The speaker is then all of its calibration."""

    def _usual_options(self, split: Split) -> dict:
        return {}


class FromScratch(OnEveryImage):
    def _start(self, model: object, component: int) -> None:
        """Any other model's parser starts from this one's."""


@click.command()
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
@click.option("--run", type=click.Path(path_type=Path), default="runs/photos", help="It goes on from there.")
@click.option("--out", type=click.Path(path_type=Path), default="api/shipped/photos")
def main(photos: Path, run: Path, out: Path) -> None:
    """PHOTOS holds COCO's images and boxes, and questions/ with VQA's, POPE's and VSR's."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # late in a long fit, they would take most of the time
    model = FromScratch(cbns.PHOTOS, device="cpu").fit(
        with_existence(together(splits(photos, "train"))), **STEPS, out=run, resume=True
    )
    model._state = replace(model._state, baselines=None, losses={})  # which would be most of its size
    model._networks.half()
    model.save(out, force=True)


if __name__ == "__main__":
    main()
