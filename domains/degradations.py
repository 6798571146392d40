"""The ways in which an image gets worse between its maker and us."""

import io

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image, ImageFilter
from torch import Tensor
from torchvision.transforms.v2 import functional as transform

Pixels = UInt8[Tensor, "3 height width"]


def as_jpeg(image: Pixels, quality: float) -> Pixels:
    transform.to_pil_image(image).save(file := io.BytesIO(), "JPEG", quality=int(quality))
    return transform.pil_to_tensor(Image.open(file))


def coarsened(image: Pixels, share: float) -> Pixels:
    """Shrunk to a share of its size, and enlarged again."""
    size = list(image.shape[1:])
    return transform.resize(transform.resize(image, [int(side * share) + 1 for side in size]), size)


def blurred(image: Pixels, pixels: float) -> Pixels:
    return transform.pil_to_tensor(transform.to_pil_image(image).filter(ImageFilter.GaussianBlur(pixels)))


def noisy(image: Pixels, levels: float, rng: np.random.Generator) -> Pixels:
    noise = torch.from_numpy(rng.standard_normal(image.shape, np.float32))
    return (image + levels * noise).round_().clamp_(0, 255).to(torch.uint8)


def with_palette(image: Pixels, dithered: bool) -> Pixels:
    """The web's 216 colours with dithering, or else the 256 that suit it best."""
    palette = Image.Palette.WEB if dithered else Image.Palette.ADAPTIVE
    return transform.pil_to_tensor(transform.to_pil_image(image).convert("P", palette=palette).convert("RGB"))
