"""What people do to a picture before they ask about it: crop, pad, resize, and write or draw on it."""

from dataclasses import replace
from functools import lru_cache
from string import ascii_letters, digits
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image, ImageDraw, ImageFont

from cbns.domains.augment.images import Pixels
from cbns.domains.augment.strangers import random_colour
from cbns.domains.data.images import as_pillow, read_image
from cbns.domains.data.splits import SceneLabels

LEAST_KEPT, MOST_PADDED = 0.45, 2.0  # of a side
OUT_OF_SIGHT = -1000.0
_CHARACTERS = list(ascii_letters + digits + 10 * " " + ".:()")
_font = lru_cache(ImageFont.load_default)

Window = Int[np.ndarray, "2 2"]  # the top left and the bottom right corner, which may lie outside the image


def marked(image: Pixels, rng: np.random.Generator) -> Pixels:
    """With captions, rings, boxes or lines, none of which is an object."""
    pen = ImageDraw.Draw(picture := as_pillow(image))
    for _ in range(rng.integers(2, 5)):
        colour, width = random_colour(rng), int(rng.integers(1, 6))
        place, reach = rng.random(2) * picture.size, rng.uniform(15, 70) * rng.uniform(0.8, 1.2, 2)
        match rng.integers(6):
            case 0:
                pen.ellipse([*(place - reach), *(place + reach)], outline=colour, width=width)
            case 1:
                pen.rectangle([*(place - reach), *(place + reach)], outline=colour, width=width)
            case 2:
                pen.line([*place, *(place + rng.normal(0, 70, 2))], colour, width)
            case _:
                text, font = (
                    "".join(rng.choice(_CHARACTERS, rng.integers(1, 20))),
                    _font(int(rng.integers(10, 36))),
                )
                if rng.random() < 0.2:
                    pen.rectangle(pen.textbbox(tuple(place), f" {text * 3} ", font, "mm"), _fill(rng))
                pen.text(tuple(place), text, colour, font, "mm", stroke_width=int(rng.random() < 0.2))
    return read_image(picture).pixels


def bordered(image: Pixels, scene: SceneLabels, rng: np.random.Generator) -> tuple[Pixels, SceneLabels]:
    """A plain border covers its edges, and any object whose centre lies there."""
    assert scene.centres is not None
    whole = np.array(image.shape[:0:-1])
    margins = (rng.uniform(-0.2, 0.35, (2, 2)).clip(0) * whole).astype(int)
    (left, top), (right, bottom) = window = np.stack([margins[0], whole - margins[1]])
    framed = torch.tensor(_fill(rng), dtype=torch.uint8)[:, None, None].repeat(1, *image.shape[1:])
    framed[:, top:bottom, left:right] = image[:, top:bottom, left:right]
    low, high = torch.from_numpy(window)
    hidden = ((scene.centres < low) | (scene.centres > high)).any(-1, keepdim=True)
    return framed, replace(scene, centres=scene.centres.masked_fill(hidden, OUT_OF_SIGHT))


class Reframed(NamedTuple):
    picture: Image.Image  # at the scene's own scale
    size: Float[np.ndarray, "2"]  # in which it would be saved
    shift: Float[np.ndarray, "2"]  # of its middle from the scene's


def reframed(image: Pixels, rng: np.random.Generator) -> Reframed:
    """The whole scene, perhaps stretched, or else a crop or a padded copy that keeps the proportions."""
    whole = np.array(image.shape[:0:-1])
    kind, zoom = rng.choice(3, p=(0.3, 0.35, 0.35)), rng.choice([1, np.exp(rng.uniform(-1, 1))])
    factors = np.exp(rng.random(2) * np.log((1, LEAST_KEPT, MOST_PADDED)[kind]))
    square = (whole.min() if kind == 1 else whole.max()) * rng.choice(np.r_[1, 1, factors[0]]) / whole
    shapes = (
        factors,
        factors[[0, 0]],
        factors ** rng.permutation([1, 0]),
        factors**0.25,
        square.clip(LEAST_KEPT),
    )
    extent = (whole * shapes[rng.integers(len(shapes))]).astype(int) if kind else whole
    start = (whole - extent) * (rng.uniform(-0.25, 1.25, 2).clip(0, 1) if rng.random() < 0.6 else 0.5)
    window = np.stack([start.astype(int), start.astype(int) + extent])
    stretched = not kind and rng.random() < 0.3
    size = zoom * (
        whole * rng.choice(np.stack([square, np.exp(rng.uniform(-0.4, 0.4, 2))])) if stretched else extent
    )
    return Reframed(
        in_window(image, window, _fill(rng) if rng.random() < 0.7 else None), size, window.mean(0) - whole / 2
    )


def in_window(image: Pixels, window: Window, fill: tuple[int, ...] | None) -> Image.Image:
    """Without a `fill`, the edges are drawn out, as if the ground went on."""
    if fill is None:
        ends = zip(window.T, image.shape[:0:-1], strict=True)
        columns, rows = (np.arange(*span).clip(0, side - 1) for span, side in ends)
        return Image.fromarray(image.permute(1, 2, 0).numpy().take(rows, 0).take(columns, 1))
    picture = Image.new("RGB", tuple((window[1] - window[0]).tolist()), fill)
    picture.paste(as_pillow(image), tuple((-window[0]).tolist()))
    return picture


def _fill(rng: np.random.Generator) -> tuple[int, ...]:
    return (
        random_colour(rng)
        if rng.random() < 0.15
        else (int(rng.choice([0, 255, int(rng.integers(90, 140))])),) * 3
    )
