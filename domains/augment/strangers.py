"""Made-up things of no known kind, from which perception learns what an unknown object looks like.

Some are drawn, and some are known objects with another outline or colour. Unchanged objects are pasted in
the same way, so that the pasting is no clue.
"""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch.nn.functional import pad

from cbns.domains.augment.images import Cutout, Occluder, Pixels
from cbns.domains.data.images import as_pillow, read_image
from cbns.domains.data.splits import UNLABELLED, SceneLabels

_SIDE = 96  # pixels, at which a thing is drawn
_WIDTHS = (28, 120)
_UNCHANGED = 0.25
_PLACES, _CLEARANCE = 20, 18  # that are tried, and pixels from a thing's edge to any centre
_OTHER_COLOUR = 80  # levels from the colour of every known object


def with_stranger(
    image: Pixels, scene: SceneLabels, known: Occluder, rng: np.random.Generator
) -> tuple[Pixels, SceneLabels]:
    """One more object, if there is room. If it is of no known kind, it has no attributes."""
    assert scene.centres is not None and scene.relations is not None
    cutout = known.cutouts[rng.integers(len(known.cutouts))] if known.cutouts else None
    attributes = torch.full(scene.attributes.shape[1:], UNLABELLED)
    whole = np.array(image.shape[:0:-1])
    places = rng.beta(2.5, 2.5, (_PLACES, 2)) * whole
    if cutout and rng.random() < _UNCHANGED:
        thing, attributes = _as_image(cutout), cutout.attributes
        places[:, 1] = cutout.place[1]  # its size and its tilt depend on the row
    elif cutout and rng.random() < 0.6:
        thing = _recoloured(cutout, known, rng) if rng.random() < 0.15 else _reshaped(_as_image(cutout), rng)
    else:
        thing = (_drawing, _textured, _faceted)[rng.integers(3)](rng)
        thing = ImageOps.contain(thing, (round(np.exp(rng.uniform(*np.log(_WIDTHS)))),) * 2)
    if not (box := thing.getbbox()):
        return image, scene
    thing = thing.crop(box)
    half = np.array(thing.size) / 2
    free = (np.abs(places[:, None] - scene.centres.numpy()) > half + _CLEARANCE).any(-1).all(-1)
    if not free.any():
        return image, scene
    picture, centre = as_pillow(image), places[free][0]
    left, top = (centre - half).round().astype(int).tolist()
    if rng.random() < 0.6:
        picture.paste(0, (left - 16 + int(rng.integers(-8, 16)), top - 16), _shadow(thing, rng))
    picture.paste(thing, (left, top), thing)
    return read_image(picture).pixels, replace(
        scene,
        attributes=torch.cat([scene.attributes, attributes[None]]),
        centres=torch.cat([scene.centres, torch.from_numpy(centre).float()[None]]),
        relations=pad(scene.relations, (0, 1, 0, 1)),
    )


def clutter(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Of the image's size: overlapping figures at every scale, which have the statistics of a photograph."""
    whole, tint = np.array(image.shape[:0:-1]), np.array(random_colour(rng))
    pen, strength = (
        ImageDraw.Draw(picture := _textured(rng).convert("RGB").resize(whole.tolist())),
        rng.random(),
    )
    for size in np.sort(rng.pareto(1.3, rng.integers(20, 200)).clip(max=20))[::-1] * 12 + 4:
        corners = (_corners(rng, rng.random() < 0.2) / _SIDE - 0.5) * size * rng.uniform(0.3, 2, 2)
        colour = (strength * rng.uniform(0, 255, 3) + (1 - strength) * tint) / 2 + rng.uniform(-60, 130)
        pen.polygon(
            (corners + rng.random(2) * whole).flatten().tolist(), tuple(colour.clip(0, 255).astype(int))
        )
    picture = Image.blend(picture, _textured(rng).convert("RGB").resize(picture.size), rng.uniform(0, 0.4))
    picture = ImageEnhance.Color(picture).enhance(rng.random())
    return read_image(picture.filter(ImageFilter.BoxBlur(rng.uniform(0, 2)))).pixels


def _as_image(cutout: Cutout) -> Image.Image:
    return Image.fromarray(np.dstack([cutout.pixels, (255 * cutout.opacity).astype(np.uint8)]))


def _shadow(thing: Image.Image, rng: np.random.Generator) -> Image.Image:
    flat, shadow = (
        thing.getchannel("A").resize((thing.width, thing.height // 2 + 1)),
        Image.new("L", thing.size),
    )
    shadow.paste(flat, (0, thing.height // 2))
    darkness = rng.uniform(0.2, 0.6)
    return ImageOps.expand(shadow, 16).filter(ImageFilter.GaussianBlur(5)).point(lambda v: v * darkness)


def _reshaped(thing: Image.Image, rng: np.random.Generator) -> Image.Image:
    match rng.integers(4):
        case 0:  # each row is narrowed by its own factor
            pixels, widths = np.array(thing), rng.permutation([1, rng.uniform(0.02, 0.3)])
            widths = np.append(widths, widths[0]) if rng.random() < 0.25 else widths
            factors = np.interp(np.linspace(0, 1, thing.height), np.linspace(0, 1, len(widths)), widths)
            middle = (thing.width - 1) / 2
            columns = np.rint(middle + (np.arange(thing.width) - middle) / factors[:, None]).astype(int)
            narrowed = np.take_along_axis(pixels, columns.clip(0, thing.width - 1)[..., None], 1)
            narrowed[..., 3] *= (columns >= 0) & (columns < thing.width)
            return Image.fromarray(narrowed).resize(np.multiply(thing.size, 2)).reduce(2)
        case 1:
            stretch = rng.permutation([rng.uniform(1, 1.4), rng.uniform(0.25, 0.55)])
            return thing.resize((stretch * thing.size + 4).astype(int)).rotate(
                rng.choice([0, rng.uniform(0, 180)]), Image.Resampling.BILINEAR, expand=True
            )
        case 2:
            mask, reach = Image.new("L", (_SIDE, _SIDE), 255), rng.uniform(0.15, 0.3, 2) * _SIDE
            ImageDraw.Draw(mask).ellipse([*(_SIDE / 2 - reach), *(_SIDE / 2 + reach)], 0)
            thing = thing.resize((thing.width, round(thing.height * rng.uniform(0.55, 1))))
        case _:
            mask = _silhouette(_corners(rng, jagged=True))
    thing.putalpha(ImageChops.multiply(thing.getchannel("A"), mask.resize(thing.size)))
    return thing


def _recoloured(cutout: Cutout, known: Occluder, rng: np.random.Generator) -> Image.Image:
    colours = rng.uniform(0, 255, (_PLACES, 3))
    new = np.linalg.norm(colours[:, None] - known.colours, axis=-1).min(-1) > _OTHER_COLOUR
    if not new.any():
        return _drawing(rng)
    light = cutout.pixels.mean(-1, keepdims=True)
    pixels = light / max(np.median(light[cutout.opacity > 0.5]), 1) * colours[new][0]
    return _as_image(cutout._replace(pixels=pixels.clip(0, 255).astype(np.uint8)))


def _corners(rng: np.random.Generator, jagged: bool) -> Float[np.ndarray, "corners 2"]:
    """Of a polygon in the square of `_SIDE`. A `jagged` one is a triangle or a star."""
    count = rng.choice([3, 6, 8, 10] if jagged else [3, 4, 5, 6, 8, 30])
    angles = (np.arange(count) + rng.uniform(-0.2, 0.2, count) + rng.random()) * 2 * np.pi / count
    radii = np.where(jagged * (count > 3) * np.arange(count) % 2, rng.uniform(0.3, 0.5), 1)
    return _SIDE / 2 * (1 + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], -1))


def _silhouette(corners: Float[np.ndarray, "corners 2"]) -> Image.Image:
    mask = Image.new("L", (_SIDE, _SIDE))
    ImageDraw.Draw(mask).polygon(corners.flatten().tolist(), 255)
    return mask


def random_colour(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple((255 * rng.beta(0.6, 0.8, 3 if rng.random() < 0.8 else 1) * np.ones(3)).astype(int).tolist())


def _drawing(rng: np.random.Generator) -> Image.Image:
    """A flat figure, with up to four smaller ones on it."""
    pen = ImageDraw.Draw(thing := Image.new("RGBA", (_SIDE, _SIDE)))
    for part in range(rng.choice([1, 1, 2, 3, 5])):
        size = rng.uniform(0.15, 0.6) if part else np.array([1, rng.choice([1, rng.uniform(0.35, 1)])])
        corners = _corners(rng, rng.random() < 0.2) * size + rng.random(2) * (1 - size) * _SIDE
        fill, outline = random_colour(rng), random_colour(rng) if rng.random() < 0.25 else None
        if (kind := rng.integers(4)) < 2:
            pen.polygon(corners.flatten().tolist(), fill, outline, 3)
        else:
            (pen.ellipse if kind == 2 else pen.rectangle)(
                [*corners.min(0), *corners.max(0)], fill, outline, 3
            )
    return thing


def _textured(rng: np.random.Generator) -> Image.Image:
    layers = []
    for grain in rng.choice([3, 6, 12, 24, 48], 2):
        mixed = rng.random((grain, rng.choice([1, grain, grain]), 1))
        tones = mixed * random_colour(rng) + (1 - mixed) * random_colour(rng)
        layers.append(Image.fromarray(tones.astype(np.uint8)).resize((_SIDE, _SIDE), rng.choice([0, 3])))
    thing = Image.blend(layers[0], layers[1], rng.random()).rotate(90 * int(rng.integers(2)))
    thing.putalpha(_silhouette(_corners(rng, rng.random() < 0.2)))
    return thing


def _faceted(rng: np.random.Generator) -> Image.Image:
    """Shaded triangles that meet in a point, as on a pyramid or a gem."""
    pen, colour = ImageDraw.Draw(thing := Image.new("RGBA", (_SIDE, _SIDE))), np.array(random_colour(rng))
    corners = _corners(rng, jagged=False)
    apex = corners.mean(0) + (corners[corners[:, 1].argmin()] - corners.mean(0)) * rng.choice(
        [rng.random(), 1]
    )
    shades = 0.55 + 0.25 * np.cos(np.linspace(0, 2 * np.pi, len(corners), endpoint=False) + rng.uniform(0, 7))
    for one, other, shade in zip(corners, np.roll(corners, 1, 0), shades, strict=True):
        pen.polygon([*apex, *one, *other], tuple((15 + shade * colour).astype(int).tolist()))
    return thing
