"""The image features that neural modules work on. Each network says its `channels` and its map's `size`."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

from cbns.domains.data.images import outlines, with_outlines
from cbns.executors.domain import Free, Grid
from cbns.models.perception.trunks import convolution

Pixels = UInt8[Tensor, "images 3 height width"]
FeatureMaps = Float[Tensor, "images channels rows columns"]

_CHANNELS, _STRIDE = 64, 16
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_BRIGHTNESS = 0.1
_CELL = 12  # the stride of learned features, fine enough that small neighbours get a cell each
_COLOURS, _COLOUR_GAIN = 16, 4.0  # colour is the first thing that tells objects apart, so it starts louder
# For prediction: a shift down and across, in pixels, and whether the image is mirrored, as in training.
VIEWS = (
    *((0, 0, False), (4, 4, False), (6, 0, True), (-3, 3, True)),
    *((-4, 2, False), (2, 6, False), (-5, 5, True), (2, 2, True)),
)
_DARK = 8.0  # keeps logarithms from magnifying the noise of dark pixels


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
    """Form and colour of the image at half its size. They are read apart, so that a shape that is learned in
    one colour is known in all, and colour is learned from the first steps."""

    def __init__(self, layout: Free) -> None:
        super().__init__()
        self.seen = half_size(layout)
        self.channels, self.size = _CHANNELS, _map_size(self.seen, _CELL)
        forms = _CHANNELS - _COLOURS
        self.form = nn.Sequential(
            nn.Conv2d(2, 24, 5, 2, 2, bias=False),
            nn.MaxPool2d(3, 3, 1),
            nn.BatchNorm2d(24),
            nn.ReLU(),
            convolution(24, 32),
            convolution(32, forms, 2),
            convolution(forms, forms),
        )
        self.colour = nn.Sequential(
            nn.Conv2d(3, _COLOURS, 1, bias=False), nn.BatchNorm2d(_COLOURS), nn.ReLU()
        )

    def forward(self, images: Pixels, view: int = 0) -> FeatureMaps:
        # One image at a time stays in the CPU's cache.
        pixels = torch.cat([interpolate(one.float(), self.seen, mode="bilinear") for one in images.split(1)])
        down, across, mirrored = VIEWS[view]
        if self.training:
            mirrored = bool(torch.rand(()) < 0.5)
            pixels = _jittered(pixels.flip(-1) if mirrored else pixels)
        elif view:
            pixels = _shifted(pixels.flip(-1) if mirrored else pixels, down, across)
        features = torch.cat([self.form(_relief(pixels)), _COLOUR_GAIN * self.colour(_hues(pixels))], 1)
        # Turning the features back keeps left and right as the question has them.
        return features.flip(-1) if mirrored else features


class BackboneFeatures(nn.Module):
    """A frozen ResNet up to its third stage, and then a convolution that is learned.

    The ResNet may have any depth, so both are made only once its weights are at hand.
    """

    def __init__(self, channels: int, seen: tuple[int, int]) -> None:
        super().__init__()
        self.channels, self.seen, self.size = channels, seen, _map_size(seen)
        self.resnet, self.stem = nn.Sequential(), nn.Sequential()

    def shape_for(self, weights: Collection[str]) -> None:
        """From the names of a ResNet's weights, in torchvision's layout."""
        from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet  # slow to import

        block = Bottleneck if "layer1.0.conv3.weight" in weights else BasicBlock
        depths = [
            len({key.split(".")[1] for key in weights if key.startswith(f"layer{n}.")}) for n in (1, 2, 3)
        ]
        stages = OrderedDict(list(ResNet(block, [*depths, 1]).named_children())[:7])
        self.resnet = nn.Sequential(stages).requires_grad_(False).eval()
        self.stem = convolution(256 * block.expansion, self.channels)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        if not self.resnet:
            start = f"{prefix}resnet."
            self.shape_for([key.removeprefix(start) for key in state if key.startswith(start)])
        super()._load_from_state_dict(state, prefix, *args)

    def train(self, mode: bool = True) -> "BackboneFeatures":
        super().train(mode)
        self.resnet.eval()
        return self

    def forward(self, images: Pixels) -> FeatureMaps:
        mean, sd = torch.tensor(_IMAGENET, device=images.device)[..., None, None]
        pixels = interpolate(images / 255, self.seen, mode="bilinear", antialias=True)
        return self.stem(self.resnet((pixels - mean) / sd))


def half_size(layout: Free) -> tuple[int, int]:
    width, height = layout.image_size
    return max(height // 2, 2 * _STRIDE), max(width // 2, 2 * _STRIDE)


def _map_size(seen: tuple[int, int], stride: int = _STRIDE) -> tuple[int, int]:
    return -(-seen[0] // stride), -(-seen[1] // stride)


def _relief(pixels: Float[Tensor, "images 3 height width"]) -> Float[Tensor, "images 2 height width"]:
    """Outlines and shading, which are much the same in any colour."""
    shading = ((pixels.amax(1, keepdim=True) + _DARK) / 128).log()
    return torch.cat([outlines(pixels) / 128, shading], 1).contiguous(memory_format=torch.channels_last)


def _hues(pixels: Float[Tensor, "images 3 height width"]) -> Float[Tensor, "images 3 rows columns"]:
    """The ratios of the three channels around each cell's centre, which shading hardly changes."""
    logs = (avg_pool2d(pixels, _CELL // 2 + 1, _CELL, _CELL // 4, count_include_pad=False) + _DARK).log()
    return (logs - logs.mean(1, keepdim=True)).contiguous(memory_format=torch.channels_last)


def _jittered(pixels: Float[Tensor, "images 3 height width"]) -> Float[Tensor, "images 3 height width"]:
    """Moved by up to half a cell, so that an object is not known by where it lies in its cell."""
    moved = _shifted(pixels, *(torch.randint(_CELL + 1, (2,)) - _CELL // 2).tolist())
    return moved * (1 + _BRIGHTNESS * (2 * torch.rand(len(pixels), 1, 1, 1, device=pixels.device) - 1))


def _shifted(
    pixels: Float[Tensor, "images 3 height width"], down: int, across: int
) -> Float[Tensor, "images 3 height width"]:
    top, left, padded = (
        _CELL // 2 + down,
        _CELL // 2 + across,
        pad(pixels, [_CELL // 2] * 4, mode="replicate"),
    )
    return padded[..., top : top + pixels.shape[2], left : left + pixels.shape[3]]


def image_features(
    layout: Grid | Free, backbone: bool, channels: int, view: tuple[int, int] | None
) -> CellFeatures | LearnedFeatures | BackboneFeatures:
    """For a method with no objects. A `backbone` sees `view` pixels, and its map gets `channels`."""
    if isinstance(layout, Grid):
        return CellFeatures(layout)
    return BackboneFeatures(channels, view or half_size(layout)) if backbone else LearnedFeatures(layout)
