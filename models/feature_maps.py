"""The image features that neural modules work on. Each network says its `channels` and its map's `size`."""

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from cbns.executors.domain import Free, Grid
from cbns.models.trunks import convolution, small_trunk, with_outlines

Pixels = UInt8[Tensor, "images 3 height width"]
FeatureMaps = Float[Tensor, "images channels rows columns"]

_CHANNELS, _STRIDE = 64, 16
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_BRIGHTNESS = 0.1


class CellFeatures(nn.Module):
    """One filter of a cell's size, at a stride of one cell."""

    def __init__(self, layout: Grid) -> None:
        super().__init__()
        self.channels, self.size, self.side = _CHANNELS, (layout.rows, layout.columns), layout.cell_pixels
        self.filters = nn.Linear(4 * self.side**2, _CHANNELS)

    def forward(self, images: Pixels) -> FeatureMaps:
        cells = (with_outlines(images) / 128).unfold(2, self.side, self.side).unfold(3, self.side, self.side)
        return self.filters(cells.permute(0, 2, 3, 1, 4, 5).flatten(3)).relu().permute(0, 3, 1, 2)


class LearnedFeatures(nn.Module):
    """A small trunk on the image at half its size."""

    def __init__(self, layout: Free) -> None:
        super().__init__()
        self.seen = _half_size(layout)
        self.channels, self.size = _CHANNELS, _map_size(self.seen)
        self.trunk = small_trunk(first_stride=2, blocks=1)
        self.coarser = convolution(self.trunk.channels[1], _CHANNELS, 2)

    def forward(self, images: Pixels) -> FeatureMaps:
        pixels = interpolate(with_outlines(images), self.seen, mode="bilinear")
        mirrored = self.training and bool(torch.rand(()) < 0.5)
        if self.training:
            pixels = _jittered(pixels.flip(-1) if mirrored else pixels)
        features = self.coarser(self.trunk(pixels)[1])
        # Turning the features back keeps left and right as the question has them.
        return features.flip(-1) if mirrored else features


class BackboneFeatures(nn.Module):
    """A frozen ResNet up to its third stage, and then a convolution that is learned."""

    def __init__(self, resnet: nn.Module, outputs: int, channels: int, seen: tuple[int, int]) -> None:
        super().__init__()
        self.resnet, self.seen = resnet.requires_grad_(False).eval(), seen
        self.channels, self.size = channels, _map_size(seen)
        self.stem = convolution(outputs, channels)

    def train(self, mode: bool = True) -> "BackboneFeatures":
        super().train(mode)
        self.resnet.eval()
        return self

    def forward(self, images: Pixels) -> FeatureMaps:
        mean, sd = torch.tensor(_IMAGENET, device=images.device)[..., None, None]
        pixels = interpolate(images / 255, self.seen, mode="bilinear", antialias=True)
        return self.stem(self.resnet((pixels - mean) / sd))


def _half_size(layout: Free) -> tuple[int, int]:
    width, height = layout.image_size
    return max(height // 2, 2 * _STRIDE), max(width // 2, 2 * _STRIDE)


def _map_size(seen: tuple[int, int]) -> tuple[int, int]:
    return -(-seen[0] // _STRIDE), -(-seen[1] // _STRIDE)


def _jittered(pixels: Float[Tensor, "images 4 height width"]) -> Float[Tensor, "images 4 height width"]:
    """Moved by up to half a cell, so that an object is not known by where it lies in its cell."""
    top, left = torch.randint(_STRIDE + 1, (2,)).tolist()
    padded = pad(pixels, [_STRIDE // 2] * 4, mode="replicate")
    moved = padded[..., top : top + pixels.shape[2], left : left + pixels.shape[3]]
    return moved * (1 + _BRIGHTNESS * (2 * torch.rand(len(pixels), 1, 1, 1, device=pixels.device) - 1))
