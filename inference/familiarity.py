"""Tells an image from another world, about which the posterior knows nothing and may yet be sure."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor
from torch.nn.functional import avg_pool2d

MOST_IMAGES = 600  # that the limits are taken from
_CELL = 4  # pixels; dithering and mild noise average out
_OFF_GROUND, _EDGE = 30, 10  # levels of brightness
# For each measure, how far it may go past the training images' own, and what it then means.
_MEASURES = {
    "its background is another": 1.5,
    "it is too busy or too noisy": 1.75,
    "it has no colour": 0.1,
    "it is blank or too blurred": 0.4,
}

Cells = Float[Tensor, "images 3 rows columns"]


class Familiarity(NamedTuple):
    ground: Float[Tensor, "3 rows columns"]  # the median image
    limits: Float[Tensor, "measures"]
    never_empty: Bool[Tensor, ""]

    @classmethod
    def fit(cls, images: Iterable[UInt8[Tensor, "3 height width"]], never_empty: bool) -> "Familiarity":
        cells = torch.cat([_cells(image[None]) for image in images])
        ground = cells.median(0).values
        seen, slack = _measures(cells, ground), torch.tensor(list(_MEASURES.values()))
        return cls(
            ground, slack * torch.where(slack > 1, seen.amax(0), seen.amin(0)), torch.tensor(never_empty)
        )

    def doubts(
        self, images: UInt8[Tensor, "images 3 height width"], exists: Bool[Tensor, "images slots"]
    ) -> list[str | None]:
        seen, limits = _measures(_cells(images), self.ground.to(images.device)).tolist(), self.limits.tolist()
        doubts = []
        for measures, found in zip(seen, exists.any(-1).tolist(), strict=True):
            rows = zip(_MEASURES.items(), measures, limits, strict=True)
            whys = [why for (why, slack), own, limit in rows if (own > limit if slack > 1 else own < limit)]
            whys += ["no object is found in it"] if self.never_empty and not found else []
            doubts.append(f"the image is unlike the model's own: {', and '.join(whys)}" if whys else None)
        return doubts


def _cells(images: UInt8[Tensor, "images 3 height width"]) -> Cells:
    return avg_pool2d(images.float(), _CELL, ceil_mode=True).contiguous()


def _measures(cells: Cells, ground: Float[Tensor, "3 rows columns"]) -> Float[Tensor, "images measures"]:
    slopes = (cells[..., 1:, 1:] - other for other in (cells[..., :-1, 1:], cells[..., 1:, :-1]))
    edges = torch.maximum(*(slope.abs_() for slope in slopes)).amax(1).flatten(1)
    off_ground = (cells - ground).abs_().amax(1).flatten(1) > _OFF_GROUND
    colour = (cells.amax(1) - cells.amin(1)).flatten(1).amax(-1)
    return torch.stack(
        [off_ground.float().mean(-1), (edges > _EDGE).float().mean(-1), colour, edges.amax(-1)], -1
    )
