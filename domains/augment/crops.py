"""Random crops of labelled images, with the changes that saving an image in another way would make."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import UInt8
from torch import Tensor

from cbns.domains.augment import degradations
from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import UNLABELLED

_CROP = (320, 224)
_BRIGHTNESS = 0.12
_RESAVED = 0.1  # the chance of JPEG compression, and of a lower resolution
_ROUGH = 0.3  # the chance of one heavier change, where those are asked for


def random_crops(
    images: Sequence[UInt8[Tensor, "3 height width"]],
    objects: Objects,
    rng: np.random.Generator,
    crop: bool = True,
    rough: bool = False,
) -> Batch:
    """Half are mirrored. Relations keep their labels, because `view` leads back to the whole image."""
    whole = np.array(images[0].shape[:0:-1])
    width, height = size = np.minimum(_CROP, whole) if crop else whole
    crops, views = [], []
    for image in images:
        # More crops touch the border than chance would give, or the objects there would seldom be seen.
        left, top = (rng.uniform(-0.25, 1.25, 2).clip(0, 1) * (whole - size)).astype(int)
        part, mirrored = image[:, top : top + height, left : left + width], rng.random() < 0.5
        part = _resaved(part.flip(-1) if mirrored else part, rng)
        crops.append((_roughened(part, rng) if rough and rng.random() < _ROUGH else part).permute(1, 2, 0))
        views.append([[-1 if mirrored else 1, 1], [left + width * mirrored, top]])
    view = torch.tensor(np.array(views), dtype=torch.float)
    centres = (objects.centres - view[:, None, 1]) / view[:, None, 0]
    inside = objects.exists & ((centres >= 0) & (centres <= torch.from_numpy(size))).all(-1)
    attributes = objects.attributes.masked_fill(~inside[..., None], UNLABELLED)
    labels = Objects(inside, attributes, centres, objects.relations)
    return Batch(images=torch.stack(crops).permute(0, 3, 1, 2), objects=labels, view=view)


def _resaved(crop: UInt8[Tensor, "3 height width"], rng: np.random.Generator) -> Tensor:
    crop = (crop * (1 + rng.uniform(-1, 1) * _BRIGHTNESS)).clamp_(max=255).to(torch.uint8)
    if rng.random() < _RESAVED:
        crop = degradations.coarsened(crop, rng.uniform(0.5, 1))
    if rng.random() < _RESAVED:
        crop = degradations.as_jpeg(crop, rng.integers(60, 96).item())
    return crop


def _roughened(crop: UInt8[Tensor, "3 height width"], rng: np.random.Generator) -> Tensor:
    match rng.integers(6):
        case 0:
            return degradations.as_jpeg(crop, rng.uniform(10, 90))
        case 1:
            return degradations.coarsened(crop, rng.uniform(0.2, 0.7))
        case 2:
            return degradations.blurred(crop, rng.uniform(0.5, 3))
        case 3:
            return degradations.noisy(crop, rng.uniform(1, 20), rng)
        case 4:
            return degradations.patched(crop, int(rng.integers(20, 80)), rng)
    return degradations.with_palette(crop, dithered=rng.random() < 0.5)
