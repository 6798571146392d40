"""Augmentation of images: degradations, random crops, and half-hidden objects.

Half-hidden objects are rare in the data and cause most errors. So objects that stand alone are cut out along
their outlines, and pasted behind the objects of other images. Where the ground is too rough for outlines to
be found, nothing is cut out and nothing is pasted.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn.functional import pad

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.images import as_pillow, outlines, read_image
from cbns.domains.data.splits import UNLABELLED, SceneLabels

Pixels = UInt8[Tensor, "3 height width"]


def as_jpeg(image: Pixels, quality: float) -> Pixels:
    as_pillow(image).save(file := io.BytesIO(), "JPEG", quality=int(quality))
    return read_image(Image.open(file)).pixels


def coarsened(image: Pixels, share: float) -> Pixels:
    """Shrunk to a share of its size, and enlarged again."""
    from torchvision.transforms.v2.functional import resize  # slow to import

    size = list(image.shape[1:])
    return resize(resize(image, [int(side * share) + 1 for side in size]), size)


def blurred(image: Pixels, pixels: float) -> Pixels:
    return read_image(as_pillow(image).filter(ImageFilter.GaussianBlur(pixels))).pixels


def noisy(image: Pixels, levels: float, rng: np.random.Generator) -> Pixels:
    noise = torch.from_numpy(rng.standard_normal(image.shape, np.float32))
    return (image + levels * noise).round_().clamp_(0, 255).to(torch.uint8)


def with_palette(image: Pixels, dithered: bool) -> Pixels:
    """The web's 216 colours with dithering, or else the 256 that suit it best."""
    palette = Image.Palette.WEB if dithered else Image.Palette.ADAPTIVE
    return read_image(as_pillow(image).convert("P", palette=palette)).pixels


def patched(image: Pixels, pixels: int, rng: np.random.Generator) -> Pixels:
    """A square of a random grey hides part of the middle."""
    top, left = (int(max(side - pixels, 0) * rng.uniform(0.2, 0.8)) for side in image.shape[1:])
    hidden = image.clone()
    hidden[:, top : top + pixels, left : left + pixels] = int(rng.integers(256))
    return hidden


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
        crops.append((roughened(part, rng) if rough and rng.random() < _ROUGH else part).permute(1, 2, 0))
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
        crop = coarsened(crop, rng.uniform(0.5, 1))
    if rng.random() < _RESAVED:
        crop = as_jpeg(crop, rng.integers(60, 96).item())
    return crop


def roughened(crop: UInt8[Tensor, "3 height width"], rng: np.random.Generator) -> Tensor:
    """Now and then so much that objects cannot be told, and perception must learn to say so."""

    def between(least: float, most: float) -> float:
        return least * (most / least) ** rng.random()

    match rng.integers(6):
        case 0:
            return as_jpeg(crop, between(4, 60))
        case 1:
            return coarsened(crop, between(0.1, 0.7))
        case 2:
            return blurred(crop, between(0.7, 9))
        case 3:
            return noisy(crop, between(3, 70), rng)
        case 4:
            return patched(crop, int(rng.integers(20, 90)), rng)
    return with_palette(crop, dithered=rng.random() < 0.5)


_IMAGES = 500  # more than this show enough hidden objects of their own
_OUTLINE = 110  # the least strength of an outline, out of 255
_OFF_CENTRE = 0.25  # of an object's radius: any further from its label, and the outline is not its own
_LEAST_SHOWN = 150  # pixels
_NEIGHBOURS = 60  # a cutout is one of this many nearest, as size and tilt depend on the place
_SHARE_SHOWN = (0.2, 0.7)
_ATTEMPTS, _MOST_ADDED = 10, 3


class Cutout(NamedTuple):
    pixels: UInt8[np.ndarray, "height width 3"]
    opacity: Float[np.ndarray, "height width"]
    centre: Float[np.ndarray, "2"]  # in `pixels`
    place: Float[np.ndarray, "2"]  # of the centre, in the image that it came from
    attributes: Int[Tensor, "attributes"]


class Occluder:
    def __init__(
        self, pixels: Callable[[str], Pixels], scenes: Mapping[str, SceneLabels], pasting: bool = True
    ) -> None:
        self.pixels, self.scenes = pixels, scenes
        self.covered = {name: _foreground(pixels(name)) for name in islice(scenes, _IMAGES * pasting)}
        self.cutouts = [
            cutout
            for name, covered in self.covered.items()
            for cutout in _cutouts(pixels(name), covered, scenes[name])
        ]
        self.places = np.array([cutout.place for cutout in self.cutouts])

    @cached_property
    def colours(self) -> Float[np.ndarray, "cutouts 3"]:
        return np.array([np.median(one.pixels[one.opacity > 0.5], 0) for one in self.cutouts])

    def __call__(self, name: str, rng: np.random.Generator) -> tuple[Pixels, SceneLabels]:
        """The image with a few more objects, which stand in no labelled relation."""
        scene = self.scenes[name]
        assert scene.centres is not None and scene.relations is not None
        if not self.cutouts or name not in self.covered or not len(scene.centres):
            return self.pixels(name), scene
        image, covered = self.pixels(name).permute(1, 2, 0).numpy().copy(), self.covered[name].copy()
        centres, attributes = list(scene.centres.numpy()), list(scene.attributes)
        for front in rng.choice(centres, _ATTEMPTS):
            nearest = np.square((self.places - front) * (1, 3)).sum(-1).argsort()[:_NEIGHBOURS]
            cutout = self.cutouts[rng.choice(nearest)]
            if (centre := _paste_behind(image, covered, cutout, front, centres, rng)) is not None:
                centres.append(centre)
                attributes.append(cutout.attributes)
            if len(centres) == len(scene.centres) + _MOST_ADDED:
                break
        added = len(centres) - len(scene.centres)
        return torch.from_numpy(image).permute(2, 0, 1), replace(
            scene,
            attributes=torch.stack(attributes),
            centres=torch.from_numpy(np.stack(centres)).float(),
            relations=pad(scene.relations, (0, added, 0, added)),
        )


def _foreground(image: Pixels) -> Bool[np.ndarray, "height width"]:
    from scipy import ndimage  # slow to import

    enclosed = ndimage.binary_fill_holes(outlines(image[None].contiguous().float())[0, 0].numpy() > _OUTLINE)
    # Opening drops stray lines, and erosion the outline's outer half.
    return ndimage.binary_erosion(ndimage.binary_opening(enclosed, iterations=5), np.ones((3, 3)))


def _cutouts(image: Pixels, covered: Bool[np.ndarray, "height width"], scene: SceneLabels) -> list[Cutout]:
    from scipy import ndimage

    assert scene.centres is not None
    centres, found = scene.centres.numpy(), []
    regions = ndimage.label(covered)[0]
    for number, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
        low, high = np.array([columns.start, rows.start]), np.array([columns.stop, rows.stop])
        inside = np.flatnonzero(((centres > low - 4) & (centres < high + 4)).all(-1))
        if len(inside) != 1 or low.min() < 3 or (high > np.array(covered.shape[::-1]) - 3).any():
            continue
        mask, centre = regions[rows, columns] == number, centres[inside[0]] - low
        if np.abs(ndimage.center_of_mass(mask)[::-1] - centre).max() < _OFF_CENTRE * min(mask.shape) / 2:
            pixels = image[:, rows, columns].permute(1, 2, 0).numpy().copy()
            opacity = ndimage.gaussian_filter(mask.astype(np.float32), 0.6, mode="constant")
            found.append(Cutout(pixels, opacity, centre, centres[inside[0]], scene.attributes[inside[0]]))
    return found


def _paste_behind(
    image: UInt8[np.ndarray, "height width 3"],
    covered: Bool[np.ndarray, "height width"],
    cutout: Cutout,
    front: Float[np.ndarray, "2"],
    taken: list[np.ndarray],
    rng: np.random.Generator,
) -> Float[np.ndarray, "2"] | None:
    """Changes `image` and `covered`, and gives the new centre, if the place that is drawn will do."""
    x, y = np.clip(front.astype(int), 0, np.array(covered.shape[::-1]) - 1)
    reach = int(covered[y:, x].argmin())  # from the front object's centre down to its foot
    height, width = cutout.opacity.shape
    left = round(x - width / 2 + rng.uniform(-1, 1) * 1.1 * reach)
    top = round(y + reach - height - rng.uniform(0.4, 1.9) * reach)
    window = np.s_[top : top + height, left : left + width]
    centre = cutout.centre + np.array([left, top])
    if min(left, top) < 0 or covered[window].shape != (height, width) or not reach:
        return None
    shown = cutout.opacity * ~covered[window]
    least, most = np.multiply(_SHARE_SHOWN, cutout.opacity.sum())
    if (
        not max(least, _LEAST_SHOWN) < shown.sum() < most
        or np.linalg.norm(taken - centre, axis=-1).min() < 16
    ):
        return None
    image[window] = image[window] + shown[..., None] * (cutout.pixels - image[window].astype(np.float32))
    covered[window] |= shown > 0.5
    return centre
