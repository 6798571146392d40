"""Tells an image from another world, about which the posterior knows nothing and may yet be sure."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor
from torch.nn.functional import avg_pool2d

MOST_IMAGES = 600  # that the limits are taken from
_CELL = 4  # pixels; dithering and mild noise average out
_IN_CACHE = 4  # images
_OFF_GROUND, _EDGE = 30, 10  # levels of brightness
_MARGIN = 40  # a border of less than one part in so many does no harm
_ANOTHER_GROUND = 0.9  # of the cells
# For each measure, how far it may go past the training images' own, and what it then means.
_MEASURES = {
    "its background is another": 1.5,
    "it is too busy or too noisy": 1.75,
    "it has no colour": 0.1,
    "it is blank or too blurred": 0.4,
}

Cells = Float[Tensor, "images 3 rows columns"]


class NoveltyDetector(NamedTuple):
    ground: Float[Tensor, "3 rows columns"]  # the median image
    limits: Float[Tensor, "measures"]
    never_empty: Bool[Tensor, ""]

    @classmethod
    def fit(cls, images: Iterable[UInt8[Tensor, "3 height width"]], never_empty: bool) -> "NoveltyDetector":
        cells = torch.cat([_cells(image[None]) for image in images])
        ground = cells.median(0).values
        return cls(ground, _limits(cells, ground), torch.tensor(never_empty))

    def widened(self, images: Iterable[UInt8[Tensor, "3 height width"]]) -> "NoveltyDetector":
        """These are familiar too."""
        limits = _limits(torch.cat([_cells(image[None]) for image in images]), self.ground)
        upper = torch.tensor(list(_MEASURES.values())) > 1
        return self._replace(
            limits=torch.where(upper, limits.maximum(self.limits), limits.minimum(self.limits))
        )

    def doubts(
        self, images: UInt8[Tensor, "images 3 height width"], exists: Bool[Tensor, "images slots"]
    ) -> list[str | None]:
        cells, ground = torch.cat([*map(_cells, images.split(_IN_CACHE))]), self.ground.to(images.device)
        seen, limits = _measures(cells, ground).tolist(), self.limits.tolist()
        doubts = []
        for measures, found, framed in zip(
            seen, exists.any(-1).tolist(), _framed(cells, ground).tolist(), strict=True
        ):
            rows = zip(_MEASURES.items(), measures, limits, strict=True)
            whys = [
                why
                for (why, slack), measure, limit in rows
                if (measure > limit if slack > 1 else measure < limit)
            ]
            whys += ["it has a border, which should be cropped"] if framed and not whys else []
            whys += ["no object is found in it"] if self.never_empty and not found else []
            doubts.append(f"the image is unlike the model's own: {', and '.join(whys)}" if whys else None)
        return doubts


def _cells(images: UInt8[Tensor, "images 3 height width"]) -> Cells:
    if images.shape[-2] % _CELL or images.shape[-1] % _CELL:
        return avg_pool2d(images.float(), _CELL, ceil_mode=True).contiguous()
    # The same, several times as fast.
    rows = reduce(torch.add, (images[..., start::_CELL, :].short() for start in range(_CELL)))
    return reduce(torch.add, (rows[..., start::_CELL] for start in range(_CELL))).contiguous() / _CELL**2


def _limits(cells: Cells, ground: Float[Tensor, "3 rows columns"]) -> Float[Tensor, "measures"]:
    seen, slack = _measures(cells, ground), torch.tensor(list(_MEASURES.values()))
    return slack * torch.where(slack > 1, seen.amax(0), seen.amin(0))


def _framed(cells: Cells, ground: Float[Tensor, "3 rows columns"]) -> Bool[Tensor, "images"]:
    """Whether opposite margins are one colour, far from the ground's. A border shrinks what is inside it."""
    framed = []
    for axis in (-1, -2):
        depth = cells.shape[axis] // _MARGIN
        margins, usual = (
            torch.stack([of.select(axis, depth), of.select(axis, -1 - depth)], -1).flatten(-2)
            for of in (cells, ground)
        )
        flat = (margins.amax(-1) - margins.amin(-1)).amax(-1) < _EDGE
        framed.append(flat & ((margins - usual).abs().amax(1).amin(-1) > _OFF_GROUND))
    off_ground = ((cells - ground).abs_().amax(1) > _OFF_GROUND).flatten(1).float().mean(-1)
    return (framed[0] | framed[1]) & (off_ground < _ANOTHER_GROUND)


def _measures(cells: Cells, ground: Float[Tensor, "3 rows columns"]) -> Float[Tensor, "images measures"]:
    slopes = (cells[..., 1:, 1:] - other for other in (cells[..., :-1, 1:], cells[..., 1:, :-1]))
    edges = torch.maximum(*(slope.abs_() for slope in slopes)).amax(1).flatten(1)
    off_ground = (cells - ground).abs_().amax(1).flatten(1) > _OFF_GROUND
    colour = (cells.amax(1) - cells.amin(1)).flatten(1).amax(-1)
    return torch.stack(
        [off_ground.float().mean(-1), (edges > _EDGE).float().mean(-1), colour, edges.amax(-1)], -1
    )
