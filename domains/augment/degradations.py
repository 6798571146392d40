"""The ways in which an image gets worse between its maker and us."""

import io

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image, ImageFilter
from torch import Tensor

from cbns.domains.data.images import as_pillow, read_image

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
