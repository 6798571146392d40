"""Random crops of labelled images, with the changes that saving an image in another way would make."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as transform

from cbns.domains.batch import Batch, Objects
from cbns.domains.dataset import UNLABELLED

_CROP = (320, 224)
_BRIGHTNESS = 0.12
_RESAVED = 0.1  # the chance of JPEG compression, and of a lower resolution


def random_crops(
    images: Sequence[UInt8[Tensor, "3 height width"]],
    objects: Objects,
    rng: np.random.Generator,
    crop: bool = True,
) -> Batch:
    """Half are mirrored. Relations keep their labels, because `view` leads back to the whole image."""
    whole = np.array(images[0].shape[:0:-1])
    width, height = size = np.minimum(_CROP, whole) if crop else whole
    crops, views = [], []
    for image in images:
        # More crops touch the border than chance would give, or the objects there would seldom be seen.
        left, top = (rng.uniform(-0.25, 1.25, 2).clip(0, 1) * (whole - size)).astype(int)
        part, mirrored = image[:, top : top + height, left : left + width], rng.random() < 0.5
        crops.append(_resaved(part.flip(-1) if mirrored else part, rng).permute(1, 2, 0))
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
        size, share = list(crop.shape[1:]), rng.uniform(0.5, 1)
        crop = transform.resize(transform.resize(crop, [int(side * share) + 1 for side in size]), size)
    if rng.random() < _RESAVED:
        transform.to_pil_image(crop).save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(60, 96)))
        crop = transform.pil_to_tensor(Image.open(file))
    return crop
