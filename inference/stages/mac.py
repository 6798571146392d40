"""MAC's sizes, and its one stage of training."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from cbns.domains.augment.grids import rearranged, symmetries
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import rows_by_image
from cbns.executors.domain import Domain, Grid
from cbns.guides.model_guides import RandomLayers
from cbns.inference.elbo import elbo_for
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.minibatches import Batches
from cbns.inference.stages.recipes import Preset, Schedule
from cbns.inference.svi import Stage
from cbns.models.mac import MAC_LAYERS, MACModel
from cbns.models.modules.mac_cell import MACSizes

_NOISE_IMAGES = 8  # one image in so many, for a prior network
_HIDDEN = 32  # a narrower matrix is a code or an output
_REWORDINGS = 10_000  # that are kept
_DIRICHLET_STEPS = 2  # times a softmax's, to fit the training answers as well


class MACRecipe(NamedTuple):
    sizes: MACSizes
    schedule: Schedule
    backbone: str | None = None  # on a free layout
    aided: bool = False  # by Muon, and by a grid's symmetries


_PUBLISHED = MACRecipe(MACSizes(300, 512, 12, 0.15), Schedule(275_000, 1e-4, 64), "timm/resnet101.tv_in1k")
_GRID = MACRecipe(MACSizes(32, 96, 2, 0.0, code=8, blanks=1), Schedule(5000, 3e-3, 128), aided=True)
_FREE = MACRecipe(MACSizes(32, 48, 3, 0.1), Schedule(500, 3e-3, 64, per_image=8))
_EARLIER_GRID = MACRecipe(MACSizes(32, 64, 4, 0.05), Schedule(1500, 3e-3, 128))


def mac_recipe(domain: Domain, preset: Preset, earlier: bool = False) -> MACRecipe:
    """An `earlier` run does not store its sizes."""
    if preset == "paper":
        return _PUBLISHED
    return (_EARLIER_GRID if earlier else _GRID) if isinstance(domain.layout, Grid) else _FREE


def reasoning_stage(model: MACModel, guide: RandomLayers, data: TrainingData, recipe: MACRecipe) -> Stage:
    schedule = recipe.schedule
    slower = recipe.aided and model.output != "softmax"
    answers = (
        _in_every_symmetry(data, schedule)
        if recipe.aided and isinstance(data.domain.layout, Grid)
        else data.answer_batches(schedule.questions, schedule.per_image)
    )
    return Stage(
        name="reasoning",
        steps=data.options.perception_steps or (schedule.steps or 0) * (_DIRICHLET_STEPS if slower else 1),
        model=model,
        guide=guide,
        loss=elbo_for(guide, *MAC_LAYERS),
        batches=(lambda rng: _with_noise(answers(rng))) if model.output == "prior-network" else answers,
        examples=len(data.answered),
        learning_rate=schedule.learning_rate,
        weight_decay=0.0 if model.paper else 0.05,
        kernel_rate=None if model.paper else 0.02,
        as_kernels=_hidden_matrices(model, guide) if recipe.aided else (),
    )


def _hidden_matrices(model: MACModel, guide: RandomLayers) -> list[Tensor]:
    """Under Adam alone, the products of question and image are slow to be found."""
    linear = [part.weight for part in model.modules() if isinstance(part, nn.Linear)]
    return [one for one in (*linear, *guide.parameters()) if one.requires_grad and min(one.shape) >= _HIDDEN]


def _in_every_symmetry(data: TrainingData, schedule: Schedule) -> Batches:
    grid, groups = cast(Grid, data.domain.layout), rows_by_image(data.answered)
    turns = symmetries(data.domain, {question.words for question in data.answered})
    sources = torch.stack([turn.source for turn in turns])
    reworded = lru_cache(_REWORDINGS)(lambda words, turn: turns[turn].reworded(words))

    def batch(rng: np.random.Generator) -> Batch:
        rows = data.answer_rows(groups, schedule.questions, schedule.per_image, 1, rng)
        asked = data.answer_batch(rows)
        assert asked.images is not None and asked.image_of is not None
        chosen = torch.from_numpy(rng.integers(len(turns), size=asked.scenes))
        words = map(reworded, (data.answered[row].words for row in rows), chosen[asked.image_of].tolist())
        images = rearranged(asked.images, sources[chosen], grid)
        return replace(asked, words=data.vocabulary.encode(list(words)), images=images)

    return batch


def _with_noise(batch: Batch) -> Batch:
    """Shuffles the pixels of some images, which a prior network must find unfamiliar."""
    assert batch.images is not None and batch.image_of is not None
    noisy = batch.images[: batch.scenes // _NOISE_IMAGES]
    pixels = noisy.flatten(2)
    noisy.copy_(pixels[..., torch.randperm(pixels.shape[-1])].view(noisy.shape))
    return replace(batch, labelled=batch.image_of >= len(noisy))
