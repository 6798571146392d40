"""MAC's sizes, and its one stage of training."""

from dataclasses import replace
from typing import NamedTuple

import torch

from cbns.domains.data.batch import Batch
from cbns.executors.domain import Domain, Grid
from cbns.guides.model_guides import RandomLayers
from cbns.inference.elbo import elbo_for
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.recipes import Preset, Schedule
from cbns.inference.svi import Stage
from cbns.models.mac import MAC_LAYERS, MACModel
from cbns.models.modules.mac_cell import MACSizes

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


def reasoning_stage(model: MACModel, guide: RandomLayers, data: TrainingData, preset: Preset) -> Stage:
    schedule = mac_recipe(data.domain, preset).schedule
    answers = data.answer_batches(schedule.questions, schedule.per_image)
    return Stage(
        name="reasoning",
        steps=data.options.perception_steps or schedule.steps or 0,
        model=model,
        guide=guide,
        loss=elbo_for(guide, *MAC_LAYERS),
        batches=(lambda rng: _with_noise(answers(rng))) if model.output == "prior-network" else answers,
        examples=len(data.answered),
        learning_rate=schedule.learning_rate,
        weight_decay=0.0 if preset == "paper" else 0.05,
        kernel_rate=None if preset == "paper" else 0.02,
    )


def _with_noise(batch: Batch) -> Batch:
    """Shuffles the pixels of some images, which a prior network must find unfamiliar."""
    assert batch.images is not None and batch.image_of is not None
    noisy = batch.images[: batch.scenes // _NOISE_IMAGES]
    pixels = noisy.flatten(2)
    noisy.copy_(pixels[..., torch.randperm(pixels.shape[-1])].view(noisy.shape))
    return replace(batch, labelled=batch.image_of >= len(noisy))
