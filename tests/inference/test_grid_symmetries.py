from itertools import product

import pytest
import torch
from msgspec.structs import replace

import cbns
from cbns.domains.augment.grids import rearranged, symmetries
from cbns.domains.data.text import split_words
from cbns.domains.shapes.questions import wording
from cbns.executors.interpreter import execute
from cbns.executors.scenes import Scene, grid_relations, one_hot_attributes

SHAPES = cbns.SHAPES
PROGRAMS = [
    SHAPES.program(["find[red]", "find[circle]", *(f"shift[{name}]" for name in names), "is"])
    for hops in (1, 2)
    for names in product(SHAPES.relations, repeat=hops)
]
PROGRAM_OF = {split_words(wording(SHAPES, program)): program for program in PROGRAMS}


def answers(programs, values):
    relations = grid_relations(SHAPES, values.device)
    scene = Scene(torch.ones(values.shape[1:]), one_hot_attributes(SHAPES, list(values)), relations)
    return execute(SHAPES, SHAPES.encode(programs)[:, None], scene).result.argmax(-1)


def test_each_of_the_eight_symmetries_keeps_every_answer():
    values, found = torch.randint(3, (2, 50, 9)), symmetries(SHAPES, PROGRAM_OF)
    before = answers(PROGRAMS, values)
    assert len({tuple(one.source.tolist()) for one in found}) == 8 and 0.1 < before.float().mean() < 0.9
    for one in found:
        reworded = [PROGRAM_OF[one.reworded(words)] for words in PROGRAM_OF]
        assert torch.equal(answers(reworded, values[..., one.source]), before)


def test_cells_move_whole_and_keep_their_pictures():
    images = torch.randint(256, (2, 3, 30, 30), dtype=torch.uint8)
    moved = rearranged(images, torch.stack([torch.arange(9), torch.arange(9).roll(-5)]), SHAPES.layout)
    assert torch.equal(moved[0], images[0]) and torch.equal(moved[1, :, :10, :10], images[1, :, 10:20, 20:])


@pytest.mark.parametrize(
    ("domain", "questions", "count"),
    [
        (replace(SHAPES, layout=cbns.Grid(2, 3)), PROGRAM_OF, 4),
        (replace(SHAPES, relations={"left_of": (-1, 0)}), PROGRAM_OF, 2),
        (SHAPES, [tuple("under" if word == "below" else word for word in one) for one in PROGRAM_OF], 1),
    ],
)
def test_only_what_the_grid_and_the_words_allow_is_used(domain, questions, count):
    assert len(symmetries(domain, questions)) == count
