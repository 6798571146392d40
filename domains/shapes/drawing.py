"""Draws one cell of SHAPES."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

_CHANNEL = {"red": 0, "green": 1, "blue": 2}
_RADII = (0.25, 0.375)  # of a cell's width
_COLOUR_JITTER = 0.2
_OVERSAMPLING = 8


def draw_shape(thing: Mapping[str, str], pixels: int, rng: np.random.Generator) -> UInt8[np.ndarray, "p p 3"]:
    colour = np.clip(np.eye(3)[_CHANNEL[thing["color"]]] + rng.uniform(-1, 1, 3) * _COLOUR_JITTER, 0, 1)
    side = pixels * _OVERSAMPLING
    radius = _RADII[rng.integers(len(_RADII))] * rng.uniform(0.9, 1.1) * side
    middle = (side - 1) / 2
    low, high = middle - radius, middle + radius
    mask = Image.new("L", (side, side))
    pen = ImageDraw.Draw(mask)
    match thing["shape"]:
        case "circle":
            pen.ellipse((low, low, high, high), fill=255)
        case "square":
            pen.rectangle((low, low, high, high), fill=255)
        case _:
            pen.polygon([(low, high), (middle, low), (high, high)], fill=255)
    return (np.asarray(mask.reduce(_OVERSAMPLING))[..., None] * colour).astype(np.uint8)
