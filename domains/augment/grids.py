"""New questions about a grid that need no program: its cells are rearranged, and its relations renamed."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from jaxtyping import Int, UInt8
from torch import Tensor

from cbns.domains.data.text import Words, split_words
from cbns.executors.domain import Domain, Grid
from cbns.executors.programs import EVERYDAY
from cbns.executors.scenes import grid_relations


class Symmetry(NamedTuple):
    """A turn or a mirror of the grid, which leaves every answer as it was. No cell's own picture turns."""

    source: Int[Tensor, "cells"]  # where each cell comes from
    names: dict[Words, Words]  # of each relation, before and after

    def reworded(self, words: Words) -> Words:
        changed, longest_first = list[str](), sorted(self.names, key=len, reverse=True)
        while words:
            name = next((name for name in longest_first if words[: len(name)] == name), words[:1])
            changed += self.names.get(name, name)
            words = words[len(name) :]
        return tuple(changed)


def symmetries(domain: Domain, questions: Iterable[Words]) -> list[Symmetry]:
    """The first changes nothing. It is alone if the questions may speak of places in other words than the
    relations' names, which shows in an operation that reads places, or in a name that is never used."""
    assert isinstance(domain.layout, Grid)
    cells = torch.arange(domain.layout.slots).view(domain.layout.rows, -1)
    names, texts = [split_words(name) for name in domain.relations], {f" {' '.join(q)} " for q in questions}
    named = all(any(f" {' '.join(name)} " in text for text in texts) for name in names)
    if not (names and named) or domain.declared or EVERYDAY.keys() & set(domain.operations):
        return [Symmetry(cells.flatten(), {})]
    related, found = grid_relations(domain, cells.device), []
    for moved in (side.rot90(turns) for side in (cells, cells.flip(1)) for turns in range(4)):
        source = moved.flatten()
        becomes = (related[:, None, source][..., source] == related).flatten(2).all(-1)
        if moved.shape == cells.shape and (becomes.sum(-1) == 1).all():
            after = (names[number] for number in becomes.nonzero()[:, 1])
            found.append(Symmetry(source, dict(zip(names, after, strict=True))))
    return found or [Symmetry(cells.flatten(), {})]


def rearranged(
    images: UInt8[Tensor, "images 3 height width"], sources: Int[Tensor, "images cells"], grid: Grid
) -> UInt8[Tensor, "images 3 height width"]:
    side = grid.cell_pixels
    cells = images.reshape(-1, 3, grid.rows, side, grid.columns, side).permute(0, 2, 4, 1, 3, 5)
    moved = cells.flatten(1, 2)[torch.arange(len(images))[:, None], sources]
    return moved.view(cells.shape).permute(0, 3, 1, 4, 2, 5).reshape(images.shape)
