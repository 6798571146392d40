"""Which images and answers a model was fitted on, as hashes, so that held-out data can be told from them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cbns.domains.data.splits import Question, Split
from cbns.domains.data.usable import UsableImages
from cbns.executors.domain import Grid
from cbns.inference.randomness import seed_of


class FittedData(NamedTuple):
    """An image is known by its pixels. On a grid, where equal ones come about by chance, by its name too."""

    images: Int[Tensor, "images"]
    answers: Int[Tensor, "questions"]  # those in the likelihood, which scene labels would replace

    @classmethod
    def of(cls, images: UsableImages, answered: Iterable[Question]) -> "FittedData":
        names = (*images.checksums, *images.faults)  # the parser learns from questions without an image too
        return cls(
            torch.tensor([_image_key(images, name) for name in names], dtype=torch.long),
            torch.tensor([_answer_key(images, question) for question in answered], dtype=torch.long),
        )

    def has_image(self, split: Split) -> Bool[np.ndarray, "questions"]:
        images = UsableImages(split, keep=False)
        return np.isin([_image_key(images, question.image) for question in split], self.images.numpy())

    def has_answer(self, split: Split) -> Bool[np.ndarray, "questions"]:
        images = UsableImages(split, keep=False)
        return np.isin([_answer_key(images, question) for question in split], self.answers.numpy())


def _image_key(images: UsableImages, name: str) -> int:
    digest = images.digests.get(name)
    return seed_of(digest if digest and not isinstance(images.split.domain.layout, Grid) else (name, digest))


def _answer_key(images: UsableImages, question: Question) -> int:
    return seed_of(_image_key(images, question.image), question.words, question.answer)
