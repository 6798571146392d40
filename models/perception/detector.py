"""Proposes where objects are: the peaks of a heatmap of their centres."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, max_pool2d, pad

from cbns.models.perception.trunks import Trunk, convolution

CELL = 8  # pixels from one cell of the heatmap to the next
_SPREAD = 5.0  # of a centre's bump, in pixels
_VOTING_RADIUS = 10.0  # cells this near to a centre learn to point at it
_WIDTH = 32


class Heatmap(NamedTuple):
    logits: Float[Tensor, "images rows columns"]
    cells: Float[Tensor, "cells 2"]  # each cell's own middle, in pixels
    votes: Float[Tensor, "images cells 2"]  # where each cell puts the nearest centre

    def peaks(self, count: int) -> tuple[Float[Tensor, "images count"], Float[Tensor, "images count 2"]]:
        """The highest local maxima, with their votes."""
        local = self.logits.masked_fill(self.logits < max_pool2d(self.logits, 3, 1, 1), -torch.inf)
        logits, cell = pad(local.flatten(1), (0, count), value=-torch.inf).topk(count)
        cell = cell.clamp(max=len(self.cells) - 1)
        return logits, self.votes.gather(1, cell[..., None].expand(-1, -1, 2))

    def height_at(self, centres: Float[Tensor, "images objects 2"]) -> Float[Tensor, "images objects"]:
        near = (centres[:, :, None] - self.cells).abs().amax(-1) <= CELL
        return torch.where(near, self.logits.flatten(1)[:, None], self.logits.min()).amax(-1)

    def log_likelihood(
        self, centres: Float[Tensor, "images objects 2"], exists: Bool[Tensor, "images objects"]
    ) -> Float[Tensor, "images"]:
        """Of a Gaussian bump at each centre, and of the votes near it under Laplace noise."""
        distances = (centres[:, :, None] - self.cells).norm(dim=-1).masked_fill(~exists[..., None], torch.inf)
        distance, nearest = distances.min(1)
        bumps = (-0.5 * (distance / _SPREAD) ** 2).exp()
        heat = binary_cross_entropy_with_logits(self.logits.flatten(1), bumps, reduction="none")
        miss = (self.votes - centres.gather(1, nearest[..., None].expand(-1, -1, 2))).abs().sum(-1) / CELL
        return -(heat + miss * (distance < _VOTING_RADIUS)).sum(-1)


class Detector(nn.Module):
    """Looks at the image at half its size, through a trunk whose fine map has a stride of 4."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        fine, coarse = trunk.channels
        self.trunk = trunk
        self.enlarge = nn.Sequential(nn.Conv2d(coarse, 4 * fine, 1), nn.PixelShuffle(2))
        self.fuse = convolution(fine, _WIDTH)
        self.output = nn.Conv2d(_WIDTH, 3, 1)
        with torch.no_grad():
            assert self.output.bias is not None
            self.output.bias[0] = -4.0  # few cells hold a centre

    def forward(self, images: Float[Tensor, "images 4 height width"]) -> Heatmap:
        fine, coarse = self.trunk(interpolate(images, scale_factor=0.5, mode="bilinear"))
        rows, columns = fine.shape[-2:]
        output = self.output(self.fuse(fine + self.enlarge(coarse)[..., :rows, :columns]))
        down, across = (torch.arange(size, device=images.device) for size in (rows, columns))
        cells = (torch.cartesian_prod(down, across).flip(-1) + 0.5) * CELL
        return Heatmap(output[:, 0], cells, cells + CELL * output[:, 1:].flatten(2).mT)
