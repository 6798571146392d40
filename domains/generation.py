"""Makes data of our own: SHAPES, any other grid world, or a world like CLEVR's."""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from cbns.domains.clevr.reader import CLEVR, CLEVR_PLUS
from cbns.domains.data.folders import require_empty, staged
from cbns.domains.data.splits import Dataset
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
    """`images` training images, and an eighth as many in `val` and in `test`. With `out`, also written there.

    A grid has 8,192 by default, with one question each, and "clevr" has 400, with ten. `shift` makes the
    `val` and `test` of "clevr" unlike its `train`: in their "pairs", "objects" or "occlusion".
    "clevr-plus" has the same world, and questions as people write them.
    """
    if isinstance(domain, str):
        known = {built_in.name: built_in for built_in in (SHAPES, CLEVR, CLEVR_PLUS)}
        if domain.casefold() not in known:
            raise unknown("data set", domain, known)
        domain = known[domain.casefold()]
    rendered = domain.matches(CLEVR) or domain.matches(CLEVR_PLUS)
    images = (_USUAL_RENDERS if rendered else _USUAL_IMAGES) if images is None else images
    if not 1 <= images <= MAX_IMAGES or seed < 0:
        raise InputError(f"images must be from 1 to {MAX_IMAGES:,}, and the seed at least 0")
    if (draw_cell if rendered else shift) is not None:
        raise InputError("shift is only for clevr, and draw_cell only for a grid")
    root = None if out is None else Path(out).expanduser()
    if root:
        require_empty(root, force)

    rng, held_out = np.random.default_rng(seed), -(-images // _HELD_OUT_SHARE)
    sizes = {"train": images, "val": held_out, "test": held_out}
    with staged(root) if root else nullcontext() as stage:
        if rendered:
            from cbns.domains.clevr.generator import rendered_splits

            splits = rendered_splits(domain, sizes, shift, rng, stage)
        else:
            splits = grid_splits(domain, sizes, draw_cell, rng, stage)
    return Dataset(domain, str(root or "the generator"), {n: partial(splits.__getitem__, n) for n in splits})
