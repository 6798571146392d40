"""Makes data of our own: SHAPES, any other grid world, or a world like CLEVR's."""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from cbns.domains.clevr.reader import CLEVR, CLEVR_PLUS, CLEVR_WIDE
from cbns.domains.data.splits import Dataset
from cbns.domains.data.writing import claimed, staged
from cbns.domains.shapes.generator import DrawCell, grid_splits
from cbns.domains.shapes.reader import SHAPES
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, unknown

MAX_IMAGES = 1_000_000
_USUAL_IMAGES, _USUAL_RENDERS = 8192, 400
_HELD_OUT_SHARE = 8  # val and test each get one part in this many


def generate(
    domain: str | Domain = "shapes",
    *,
    draw_cell: DrawCell | None = None,
    images: int | None = None,
    seed: int = 0,
    shift: str | None = None,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Dataset:
    """Make a data set with images, questions, answers and programs. Nothing is downloaded.

    Args:
        domain: `"shapes"`, `"clevr"`, `"clevr-plus"`, `"clevr-wide"` or a `Domain` with a `Grid` layout.
            The last two names have the world of `"clevr"`, and questions as people write them.
        draw_cell: For a grid of your own, a function of `(thing, pixels, rng)` that draws one object. `thing`
            has the object's value for each attribute. It returns a `uint8` array of the shape `(pixels,
            pixels, 3)`.
        images: The number of training images. A grid has 8,192 by default, with one question each, and
            `"clevr"` has 400, with ten.
        seed: The same seed gives the same data.
        shift: Makes the `val` and `test` of CLEVR's world unlike its `train`. `"pairs"` swaps
            the colours of cubes and cylinders, `"objects"` adds objects, and `"occlusion"` hides more of
            them.
        out: A folder to write the data to, which `load` and the commands can read.
        force: Write to `out` even if it is not empty.

    Returns:
        The splits `train`, `val` and `test`. The last two each have an eighth as many images as the first.

    Example:
        ```python
        data = cbns.generate("shapes", images=512, seed=1)
        print(data["train"][0].text)
        ```
    """
    if isinstance(domain, str):
        known = {built_in.name: built_in for built_in in (SHAPES, CLEVR, CLEVR_PLUS, CLEVR_WIDE)}
        if domain.casefold() not in known:
            raise unknown("data set", domain, known)
        domain = known[domain.casefold()]
    rendered = any(map(domain.matches, (CLEVR, CLEVR_PLUS, CLEVR_WIDE)))
    images = (_USUAL_RENDERS if rendered else _USUAL_IMAGES) if images is None else images
    if not 1 <= images <= MAX_IMAGES or seed < 0:
        raise InputError(f"images must be from 1 to {MAX_IMAGES:,}, and the seed at least 0")
    if (draw_cell if rendered else shift) is not None:
        raise InputError("shift is only for clevr, and draw_cell only for a grid")
    root = None if out is None else Path(out).expanduser()
    rng, held_out = np.random.default_rng(seed), -(-images // _HELD_OUT_SHARE)
    sizes = {"train": images, "val": held_out, "test": held_out}
    with claimed(root, force) if root else nullcontext(), staged(root) if root else nullcontext() as stage:
        if rendered:
            from cbns.domains.clevr.generator import rendered_splits

            splits = rendered_splits(domain, sizes, shift, rng, stage)
        else:
            splits = grid_splits(domain, sizes, draw_cell, rng, stage)
    return Dataset(domain, str(root or "the generator"), {n: partial(splits.__getitem__, n) for n in splits})
