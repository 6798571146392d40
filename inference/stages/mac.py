"""What MAC learns from: images, questions and answers. Never programs or scenes."""

from typing import NamedTuple

import numpy as np
import torch

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split, rows_by_image
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.minibatches import random_rows
from cbns.inference.stages.recipes import Preset, Schedule
from cbns.inference.svi import Stage
from cbns.models.modules.mac_cell import MACSizes

STAGE = "reasoning"
_NOISE_IMAGES = 8  # one image in so many, for a prior network


class MACRecipe(NamedTuple):
    sizes: MACSizes
    schedule: Schedule
    backbone: str | None = None  # on a free layout


_PUBLISHED = MACRecipe(MACSizes(300, 512, 12, 0.15), Schedule(275_000, 1e-4, 64), "timm/resnet101.tv_in1k")
_GRID = MACRecipe(MACSizes(32, 64, 4, 0.05), Schedule(1500, 3e-3, 128))
_FREE = MACRecipe(MACSizes(32, 48, 3, 0.1), Schedule(500, 3e-3, 64, per_image=8))


def mac_recipe(domain: Domain, preset: Preset) -> MACRecipe:
    return _PUBLISHED if preset == "paper" else _GRID if isinstance(domain.layout, Grid) else _FREE


class MACData(TrainingData):
    def __init__(self, split: Split, seed: int) -> None:
        super().__init__(split, None, seed)
        if not self.answered:
            raise InputError(f"{split.source}: MAC needs questions with an image and an answer")
        self.vocabulary = Vocabulary(word for question in self.answered for word in question.words)

    def stage(self, preset: Preset, steps: int | None, with_noise: bool) -> Stage:
        """`with_noise` shuffles the pixels of some images, which a prior network must find unfamiliar."""
        schedule, groups = mac_recipe(self.domain, preset).schedule, rows_by_image(self.answered)

        def batch(rng: np.random.Generator) -> Batch:
            chosen = [
                groups[row] for row in random_rows(rng, len(groups), schedule.questions // schedule.per_image)
            ]
            rows = [
                [group[row] for row in random_rows(rng, len(group), schedule.per_image)] for group in chosen
            ]
            asked = [self.answered[row] for of_image in rows for row in of_image]
            images = torch.stack([self.images.pixels(self.answered[of_image[0]].image) for of_image in rows])
            image_of = torch.arange(len(rows)).repeat_interleave(
                torch.tensor([len(of_image) for of_image in rows])
            )
            noisy = len(rows) // _NOISE_IMAGES if with_noise else 0
            if noisy:
                pixels = images[:noisy].flatten(2)
                images[:noisy] = pixels[..., torch.randperm(pixels.shape[-1])].view(images[:noisy].shape)
            return Batch(
                words=self.vocabulary.encode([question.words for question in asked]),
                answers=torch.tensor(
                    [self.domain.answers.index(question.answer or "") for question in asked]
                ),
                labelled=image_of >= noisy,
                images=images,
                image_of=image_of,
                total_questions=len(self.answered),
            )

        optimiser = (0.0, None) if preset == "paper" else (0.05, 0.02)
        steps = steps or schedule.steps or 0
        return Stage(STAGE, steps, len(self.answered), batch, schedule.learning_rate, *optimiser)

    def _program_rows(self, programs: int | None, seed: int) -> list[int]:
        return []

    def _warn(self) -> None:
        if self.answered:
            super()._warn()
