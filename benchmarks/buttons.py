"""Buttons on a wooden table, seen from above: a world with neither CLEVR's camera nor SHAPES' grid."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

import cbns

_COLORS = {"red": (200, 50, 45), "green": (50, 150, 70), "blue": (50, 90, 200), "purple": (140, 60, 170)}
BUTTONS = cbns.Domain(
    name="buttons",
    attributes={
        "pattern": ("plain", "striped", "dotted"),
        "color": tuple(_COLORS),
        "shape": ("round", "square", "triangular"),
    },
    relations={"left": (-1, 0), "right": (1, 0), "above": (0, 1), "below": (0, -1)},
    operations=("scene", "filter", "unique", "relate", "count", "exist", "query"),
    layout=cbns.Free(slots=8, image_size=(192, 144)),
    max_steps=10,
)

_PHOTO = (320, 240)  # not the size that perception sees, as a user's photos would not be
_RADII, _APART, _MARGIN = (24, 31), 62, 30
_OVERSAMPLING = 3
_SAID = {"left": "left of", "right": "right of", "above": "above", "below": "below"}


class Button(NamedTuple):
    x: float
    y: float
    pattern: str
    color: str
    shape: str


def generate(images: int, questions_each: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The frame of questions and the frame of objects. Answers are worked out here, without the executor."""
    rng, questions, objects = np.random.default_rng(seed), [], []
    for _ in range(images):
        buttons = _scatter(rng)
        image = _photo(buttons, rng)
        objects += [{"image": image, **button._asdict()} for button in buttons]
        asked = {}
        while len(asked) < questions_each:
            asked |= {text: (image, text, answer, program) for text, answer, program in _ask(buttons, rng)}
        questions += asked.values()
    return pd.DataFrame(questions, columns=["image", "question", "answer", "program"]), pd.DataFrame(objects)


def _scatter(rng: np.random.Generator) -> list[Button]:
    buttons, count = [], rng.integers(3, 7)
    while len(buttons) < count:
        place = rng.uniform(_MARGIN, np.subtract(_PHOTO, _MARGIN)).round(1).tolist()
        if all(math.dist(place, other[:2]) > _APART for other in buttons):
            buttons.append(
                Button(*place, *(str(rng.choice(values)) for values in BUTTONS.attributes.values()))
            )
    return buttons


def _photo(buttons: list[Button], rng: np.random.Generator) -> Image.Image:
    down, across = np.mgrid[: _PHOTO[1], : _PHOTO[0]]
    grain = 8 * np.sin(down / rng.uniform(2, 5) + 2 * np.sin(across / rng.uniform(30, 80)))
    table = Image.fromarray((np.array([190, 160, 120]) + grain[..., None]).astype(np.uint8))
    for button in buttons:
        face = _face(button, rng)
        table.paste(face, (round(button.x - face.width / 2), round(button.y - face.height / 2)), face)
    light = rng.uniform(0.8, 1.1) + rng.uniform(-0.15, 0.15) * (across / _PHOTO[0] - 0.5)
    pixels = np.asarray(table) * light[..., None] + rng.normal(0, 4, (*light.shape, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _face(button: Button, rng: np.random.Generator) -> Image.Image:
    """At a random size, tint and angle."""
    radius = int(rng.integers(*_RADII)) * _OVERSAMPLING
    side, middle, period = 3 * radius, 1.5 * radius, 12 * _OVERSAMPLING
    tint = tuple((_COLORS[button.color] + rng.integers(-20, 21, 3)).tolist())
    face, outline = Image.new("RGB", (side, side), tint), Image.new("L", (side, side))
    pen = ImageDraw.Draw(face)
    for x in range(0, side, period):
        if button.pattern == "striped":
            pen.line((x, 0, x, side), "white", period // 3)
        for y in range(0, side, period) if button.pattern == "dotted" else ():
            pen.circle((x, y), period // 4, "white")
    corners, reach = {"round": (60, 0.9), "square": (4, 1.1), "triangular": (3, 1.25)}[button.shape]
    ImageDraw.Draw(outline).regular_polygon((middle, middle, reach * radius), corners, fill=255)
    face.putalpha(outline)
    return face.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR).reduce(_OVERSAMPLING)


class _Phrase(NamedTuple):
    words: str
    program: str
    buttons: list[Button]


def _ask(buttons: list[Button], rng: np.random.Generator) -> Iterator[tuple[str, object, str]]:
    """One question, or none if it would speak of "the" button where there is not just one."""
    among, where = _Phrase("", "scene", buttons), ""
    if rng.random() < 1 / 3:
        anchor, relation = _describe(among, list(BUTTONS.attributes), rng), str(rng.choice(list(_SAID)))
        if len(anchor.buttons) != 1:
            return
        [(x, y, *_)], (right, up) = anchor.buttons, BUTTONS.relations[relation]
        related = [other for other in buttons if (other.x - x) * right + (y - other.y) * up > 0]
        among = _Phrase("", f"{anchor.program}.unique.relate[{relation}]", related)
        where = f" {_SAID[relation]} the {anchor.words} button"
    kind, asked = rng.choice(["count", "exist", "query"]), str(rng.choice(list(BUTTONS.attributes)))
    named = [name for name in BUTTONS.attributes if kind != "query" or name != asked]
    words, program, found = _describe(among, named, rng)
    if kind == "count":
        yield f"How many {words} buttons are{where or ' there'}?", len(found), f"{program}.count"
    elif kind == "exist":
        yield f"Is there a {words} button{where}?", bool(found), f"{program}.exist"
    elif len(found) == 1:
        text = f"What {asked} is the {words} button{where}?"
        yield text, getattr(found[0], asked), f"{program}.unique.query_{asked}"


def _describe(among: _Phrase, attributes: list[str], rng: np.random.Generator) -> _Phrase:
    """By one or two of the attributes. Half the time, the values are those of a button that is there."""
    chosen = rng.choice(attributes, rng.integers(1, 3), replace=False)
    values = {name: str(rng.choice(BUTTONS.attributes[name])) for name in attributes if name in chosen}
    if among.buttons and rng.random() < 0.5:
        model = among.buttons[rng.integers(len(among.buttons))]
        values = {name: getattr(model, name) for name in values}
    return _Phrase(
        " ".join(values.values()),
        among.program + "".join(f".filter_{name}[{value}]" for name, value in values.items()),
        [button for button in among.buttons if values.items() <= button._asdict().items()],
    )
