"""Small square views of an image, one for each slot, and the network that reads them."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import grid_sample, interpolate

from cbns.executors.domain import Grid
from cbns.models.trunks import Trunk, convolution

FEATURES = 128
_RADIUS = 52.0  # pixels from a glimpse's middle to its edge
_FOVEA = 0.7  # the spacing of samples in the middle, as a share of even spacing
_WARP, _ZOOM = 0.08, 0.1


class GlimpseNetwork(nn.Module):
    def __init__(self, trunk: Trunk, pixels: int) -> None:
        super().__init__()
        self.trunk, self.pixels = trunk, pixels
        self.summary = nn.Sequential(
            convolution(trunk.channels[1], FEATURES, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )

    def forward(
        self, glimpses: Float[Tensor, "glimpses 4 pixels pixels"]
    ) -> Float[Tensor, "glimpses features"]:
        return self.summary(self.trunk(glimpses)[1])


def grid_cells(
    images: Float[Tensor, "images 4 height width"], layout: Grid, pixels: int
) -> Float[Tensor, "cells 4 pixels pixels"]:
    side = layout.cell_pixels
    cells = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    return interpolate(cells, pixels, mode="bilinear", antialias=side > pixels)


def foveated(
    images: Float[Tensor, "images 4 height width"],
    image_of: Int[Tensor, "glimpses"],
    centres: Float[Tensor, "glimpses 2"],
    pixels: int,
    warp: bool,
    stretch: tuple[float, float] = (1, 1),
) -> Float[Tensor, "glimpses 4 pixels pixels"]:
    """Samples are dense in the middle and sparse at the edge, so one view fits small and large objects.

    `image_of` must be sorted. With `warp`, each view is zoomed, stretched and sheared a little at random.
    A negative `stretch` mirrors it.
    """
    even = torch.linspace(-1, 1, pixels, device=images.device)
    along = _RADIUS * (_FOVEA * even + (1 - _FOVEA) * even**3)
    offsets = torch.cartesian_prod(along, along).flip(-1) * along.new_tensor(stretch)
    if warp:
        offsets = offsets + offsets @ (_WARP * (2 * torch.rand(len(centres), 2, 2, device=images.device) - 1))
        offsets = offsets * (1 + _ZOOM * (2 * torch.rand(len(centres), 1, 1, device=images.device) - 1))
    points = (centres[:, None] + offsets) / centres.new_tensor(images.shape[:1:-1]) * 2 - 1
    by_image = points.split(torch.bincount(image_of, minlength=len(images)).tolist())
    views = [
        grid_sample(image[None], own[None], padding_mode="border", align_corners=False)[0].transpose(0, 1)
        for image, own in zip(images, by_image, strict=True)
    ]
    return torch.cat(views).view(-1, 4, pixels, pixels)
