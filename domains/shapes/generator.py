"""Generates data in SHAPES' layout for any grid domain."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int, UInt8
from PIL import Image, ImageDraw
from tqdm.auto import tqdm

from cbns.domains.data.files import DOMAIN_FILE, write_domain
from cbns.domains.data.images import ImageArray
from cbns.domains.data.splits import UNLABELLED, Question, Split
from cbns.domains.shapes.questions import ProgramSampler, wording
from cbns.domains.shapes.reader import SHAPES, write_split
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError
from cbns.executors.interpreter import execute
from cbns.executors.programs import Program
from cbns.executors.scenes import Scene, grid_relations, one_hot_attributes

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


# (an object's attribute values, the cell's width in pixels, a random generator) -> the cell's RGB pixels
DrawCell = Callable[[Mapping[str, str], int, np.random.Generator], UInt8[np.ndarray, "pixels pixels 3"]]

_STEMS = {"train": "train.large", "val": "val", "test": "test"}
_EMPTY_CELLS = 0.2
_IMAGES_PER_QUESTION = 32
_CANDIDATES_PER_IMAGE = 8


def grid_splits(
    domain: Domain,
    sizes: Mapping[str, int],
    draw_cell: DrawCell | None,
    rng: np.random.Generator,
    root: Path | None,
) -> dict[str, Split]:
    """Answers are as balanced as each question allows. The splits share no question, if there are enough."""
    draw_cell = draw_cell or (draw_shape if domain.attributes == SHAPES.attributes else None)
    if not isinstance(domain.layout, Grid) or draw_cell is None:
        raise InputError("generating data needs a domain with a grid layout, and draw_cell")
    programs = _share_out(domain, sizes, rng)
    splits = {
        name: _split(domain, name, programs[name], size, draw_cell, rng) for name, size in sizes.items()
    }
    if root:
        write_domain(domain, root / DOMAIN_FILE)
        for name, split in splits.items():
            write_split(split, root, _STEMS[name])
    return splits


def _share_out(
    domain: Domain, sizes: Mapping[str, int], rng: np.random.Generator
) -> dict[str, list[Program]]:
    wanted = {name: max(size // _IMAGES_PER_QUESTION, min(size, 16)) for name, size in sizes.items()}
    total = sum(wanted.values())
    sample = ProgramSampler(domain)
    pool = list(dict.fromkeys(sample(rng) for _ in range(min(4 * total, 20_000))))[:total]
    pool = [pool[row] for row in rng.permutation(len(pool))]  # the common programs come up first
    if len(pool) < len(sizes):
        return dict.fromkeys(sizes, pool)
    held_out = max(wanted["val"] * len(pool) // total, 1)
    return {"val": pool[:held_out], "test": pool[held_out : 2 * held_out], "train": pool[2 * held_out :]}


def _split(
    domain: Domain,
    name: str,
    programs: list[Program],
    size: int,
    draw_cell: DrawCell,
    rng: np.random.Generator,
) -> Split:
    width, height = domain.layout.image_size
    pixels = np.zeros((size, height, width, 3), np.uint8)
    questions: list[Question] = []
    with tqdm(total=size, desc=f"generating {name}", unit="image", delay=2, mininterval=1) as progress:
        for attempt in range(100 * len(programs)):
            program = programs[attempt % len(programs)]
            count = min(-(-size // len(programs)), size - len(questions))
            for cells, answer in _balanced_scenes(domain, program, count, rng):
                row = len(questions)
                _draw(domain, cells, pixels[row, :, :, ::-1], draw_cell, rng)
                questions.append(
                    Question(row, wording(domain, program), str(row), answer, None, partial(Program, program))
                )
                progress.update()
            if len(questions) == size:
                return Split(domain, f"generated {name}", questions, ImageArray(pixels, name))
    raise InputError(f"the programs of {domain.name!r} almost never run on a random grid")


def _balanced_scenes(
    domain: Domain, program: Program, count: int, rng: np.random.Generator
) -> list[tuple[Int[np.ndarray, "cells attributes"], str]]:
    """Up to `count` random scenes on which the program runs, taking each answer in turn."""
    shape = (max(count * _CANDIDATES_PER_IMAGE, 64), domain.layout.slots)
    exists = rng.random(shape) >= _EMPTY_CELLS
    values = [
        np.where(exists, rng.integers(len(v), size=shape), UNLABELLED) for v in domain.attributes.values()
    ]
    attributes = one_hot_attributes(domain, [torch.from_numpy(value) for value in values])
    scene = Scene(torch.from_numpy(exists).float(), attributes, grid_relations(domain, attributes.device))
    outcome = execute(domain, domain.encode([program]), scene)
    answers, valid = outcome.result.argmax(-1).numpy(), np.flatnonzero(outcome.p_valid.numpy())
    turn = np.zeros(len(answers))
    for answer in np.unique(answers[valid]):
        alike = valid[answers[valid] == answer]
        turn[alike] = np.arange(len(alike)) + rng.random(len(alike))
    chosen = rng.permutation(valid[turn[valid].argsort()[:count]])
    cells = np.stack(values, -1)
    return [(cells[row], domain.answers[answers[row]]) for row in chosen]


def _draw(
    domain: Domain,
    cells: Int[np.ndarray, "cells attributes"],
    rgb: UInt8[np.ndarray, "height width 3"],
    draw_cell: DrawCell,
    rng: np.random.Generator,
) -> None:
    assert isinstance(domain.layout, Grid)
    side = domain.layout.cell_pixels
    for cell, choices in enumerate(cells):
        if choices[0] == UNLABELLED:
            continue
        thing = {
            name: values[i] for (name, values), i in zip(domain.attributes.items(), choices, strict=True)
        }
        drawn = np.asarray(draw_cell(thing, side, rng))
        if drawn.shape != (side, side, 3) or drawn.dtype != np.uint8:
            raise InputError(
                f"draw_cell must give {side} x {side} x 3 uint8, not {drawn.shape} {drawn.dtype}"
            )
        top, left = (side * place for place in divmod(cell, domain.layout.columns))
        rgb[top : top + side, left : left + side] = drawn
