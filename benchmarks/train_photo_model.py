"""Trains the shipped photo model from scratch, by one `fit`, and stores it in half precision."""

from dataclasses import replace
from pathlib import Path

import click
import torch

import cbns
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split

STEPS = {"parser_steps": 6000, "perception_steps": 800}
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
        together(splits(photos, "train")), **STEPS, out=run, resume=True
    )
    model._state = replace(model._state, baselines=None, losses={})  # which would be most of its size
    model._networks.half()
    model.save(out, force=True)


if __name__ == "__main__":
    main()
