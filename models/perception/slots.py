"""Turns images into slots, each of which may hold an object: a grid's cells, or a detector's proposals."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyro
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, grid_sample, interpolate, max_pool2d, pad

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.images import with_outlines
from cbns.executors.domain import Free, Grid
from cbns.models.perception.trunks import Trunk, convolution, folded, resnet_trunk, shape_trunk, small_trunk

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
        fine, coarse = self.trunk(_halved(images))
        rows, columns = fine.shape[-2:]
        output = self.output(self.fuse(fine + self.enlarge(coarse)[..., :rows, :columns]))
        down, across = (torch.arange(size, device=images.device) for size in (rows, columns))
        cells = (torch.cartesian_prod(down, across).flip(-1) + 0.5) * CELL
        return Heatmap(output[:, 0], cells, cells + CELL * output[:, 1:].flatten(2).mT)


def _halved(images: Float[Tensor, "images 4 height width"]) -> Float[Tensor, "images 4 _ _"]:
    """What bilinear interpolation gives, in half its time."""
    across = images[..., :-1:2] + images[..., 1::2]
    return (across[..., :-1:2, :] + across[..., 1::2, :]).mul_(0.25)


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
    # Threads share out the first axis, so each glimpse is given its image, as a view.
    sample = partial(grid_sample, padding_mode="border", align_corners=False)
    views = [
        sample(image.expand(len(places), -1, -1, -1), places[:, None])
        for image, places in zip(images, by_image, strict=True)
    ]
    return torch.cat(views).view(-1, 4, pixels, pixels)


EMPTY = -30.0  # the log odds of a slot that is not looked at
_FAINTEST_PEAK = -5.0
_SAME_OBJECT = 8.0  # a peak this many pixels from a labelled centre has found it
_PIXELS_AT_ONCE = 700_000
_FALSE_PEAKS = 2  # shown with each labelled image
_JITTER = 1.5  # pixels, about the detector's own error
VIEWS = ((1.0, 1.0), (-1.0, 1.0), (0.92, 0.92), (-1.08, 1.08))  # how a glimpse is stretched across and down


class Frames(NamedTuple):
    """How each image, as it was resized, lies in its scene."""

    middle: Float[Tensor, "2"]
    scale: Float[Tensor, "images 2"]
    shift: Float[Tensor, "images 2"]
    doubt: Float[Tensor, "images"]  # the chance that the scale is far off


class Slots(NamedTuple):
    features: Float[Tensor, "images slots features"]
    log_odds: Float[Tensor, "images slots"]  # log odds of an object, before a close look
    anchors: Float[Tensor, "images slots 2"] | None = None  # where that look was aimed, in pixels
    labels: Objects | None = None
    views: Float[Tensor, "images views slots features"] | None = None  # `features`, under each of `VIEWS`
    frames: Frames | None = None

    def undistorted(self, centres: Float[Tensor, "... slots 2"]) -> tuple[Tensor, Tensor]:
        """At the scene's scale: about the picture's middle, and about the scene's."""
        if self.frames is None:
            return centres, centres
        middle, scale, shift, _ = self.frames
        in_picture = middle + (centres - middle) * scale[:, None]
        return in_picture, in_picture + shift[:, None]


class GridSlots(nn.Module):
    features = FEATURES

    def __init__(self, layout: Grid, resnet: bool) -> None:
        super().__init__()
        self.layout = layout
        pixels = 32 if resnet or layout.cell_pixels > 16 else 16
        self.glimpses = GlimpseNetwork(
            resnet_trunk() if resnet else small_trunk(first_stride=1, blocks=0), pixels
        )

    def forward(self, batch: Batch, views: bool = True) -> Slots:
        assert batch.images is not None
        cells = grid_cells(with_outlines(batch.images), self.layout, self.glimpses.pixels)
        features = self.glimpses(cells).view(batch.scenes, self.layout.slots, FEATURES)
        return Slots(features, features.new_zeros(features.shape[:-1]))


class DetectedSlots(nn.Module):
    """Slots come in order of the detector's certainty, or else in the order of the labels."""

    features = FEATURES

    def __init__(self, layout: Free, resnet: bool, several_views: bool) -> None:
        super().__init__()
        self.layout, self.several_views = layout, several_views
        self.detector = Detector(resnet_trunk() if resnet else small_trunk(first_stride=2, blocks=2))
        self.glimpses = GlimpseNetwork(resnet_trunk() if resnet else shape_trunk(), 64)

    def forward(self, batch: Batch, views: bool = True) -> Slots:
        """A CPU is quicker with a few images at a time, whose feature maps stay in its cache."""
        assert batch.images is not None
        if self.training or batch.objects is not None or batch.images.device.type != "cpu":
            return self._found(batch, views)
        groups = batch.images.split(max(_PIXELS_AT_ONCE // batch.images[0, 0].numel(), 1))
        network = folded(self) if groups[1:] and not torch.is_grad_enabled() else self
        found = zip(
            *(network._found(replace(batch, images=some, sizes=None), views) for some in groups), strict=True
        )
        return Slots(*(None if column[0] is None else torch.cat(column) for column in found))  # type: ignore[arg-type]

    def _found(self, batch: Batch, views: bool) -> Slots:
        assert batch.images is not None
        images = with_outlines(batch.images)
        heatmap, labels = self.detector(images[: batch.searched]), batch.objects
        if labels is None:
            log_odds, anchors = heatmap.peaks(self.layout.slots)
            used = log_odds > _FAINTEST_PEAK
            used[:, 0] = True
        else:
            searched = Objects(*(field[: batch.searched] for field in labels))
            each = heatmap.log_likelihood(searched.centres.nan_to_num(), searched.exists)
            pyro.factor("scene.heatmap", pad(each, (0, batch.scenes - len(each))))
            log_odds, anchors, used = self._around_labels(heatmap, searched)
            if len(each) < batch.scenes:  # in the other images, the labelled objects are taken for granted
                given = Objects(*(field[len(each) :] for field in labels)).with_empty_slots(_FALSE_PEAKS)
                log_odds = torch.cat([log_odds, -EMPTY * given.exists])
                anchors = torch.cat([anchors, _jittered(given.centres.nan_to_num())])
                used = torch.cat([used, given.exists])
            labels = labels.with_empty_slots(_FALSE_PEAKS)
        image_of = used.nonzero()[:, 0]
        anchors = anchors.detach()

        def look(stretch: tuple[float, float]) -> Float[Tensor, "images slots features"]:
            glimpses = foveated(images, image_of, anchors[used], self.glimpses.pixels, self.training, stretch)
            seen = self.glimpses(glimpses)
            return seen.new_zeros(*used.shape, FEATURES).index_put((used,), seen)

        slots = Slots(look(VIEWS[0]), torch.where(used, log_odds, EMPTY), anchors, labels)
        if not (views and self.several_views) or labels is not None or batch.answers is not None:
            return slots
        return slots._replace(views=torch.stack([slots.features, *map(look, VIEWS[1:])], 1))

    @torch.no_grad()
    def _around_labels(self, heatmap: Heatmap, labels: Objects) -> tuple[Tensor, Tensor, Bool[Tensor, "i s"]]:
        """A slot near each labelled object, then some at false peaks, the higher the likelier."""
        centres = labels.centres.nan_to_num()
        heights, peaks = heatmap.peaks(self.layout.slots)
        found = (torch.cdist(peaks, centres) < _SAME_OBJECT) & labels.exists[:, None]
        heights = heights.masked_fill(found.any(-1), -torch.inf)
        chosen = (heights - torch.empty_like(heights).exponential_().log()).topk(_FALSE_PEAKS).indices
        false_heights, false_peaks = heights.gather(1, chosen), peaks.take_along_dim(chosen[..., None], 1)
        return (
            torch.cat([heatmap.height_at(centres), false_heights], 1),
            torch.cat([_jittered(centres), false_peaks], 1),
            torch.cat([labels.exists, false_heights.isfinite()], 1),
        )


def _jittered(centres: Float[Tensor, "images slots 2"]) -> Float[Tensor, "images slots 2"]:
    return centres + _JITTER * torch.randn_like(centres)
