"""Random scenes and programs."""

import numpy as np
import torch

from cbns import CLEVR, CLEVR_PLUS, CLEVR_WIDE, SHAPES, Domain, Free, Grid
from cbns.executors.grammar import DONE, START, Grammar
from cbns.executors.scenes import Scene, free_relations, grid_relations, one_hot_attributes

SMALL = Domain("small", {"tone": ("dark", "pale")}, {"left": (-1, 0)}, CLEVR.operations, Free(slots=3), 14)
GRAMMARS = {domain.name: Grammar(domain) for domain in (CLEVR, CLEVR_PLUS, CLEVR_WIDE, SHAPES, SMALL)}


def random_scene(domain, rng, slots):
    """The scene as tensors, and as the interpreter takes it."""
    exists = torch.from_numpy(rng.random(slots) < 0.75)
    choices = [torch.from_numpy(rng.integers(len(v), size=slots)) for v in domain.attributes.values()]
    things = [
        {name: values[c[slot]] for (name, values), c in zip(domain.attributes.items(), choices, strict=True)}
        if exists[slot]
        else None
        for slot in range(slots)
    ]
    if isinstance(domain.layout, Grid):
        places = [(slot % 3, -(slot // 3)) for slot in range(slots)]
        relations = grid_relations(domain, exists.device)
    else:
        places = rng.normal(size=(slots, 2)).tolist()
        relations = free_relations(domain, torch.tensor(places))

    def stands(direction, dx, dy):
        on_grid = isinstance(domain.layout, Grid)
        return (dx, dy) == direction if on_grid else dx * direction[0] + dy * direction[1] > 0

    related = {
        name: [{j for j, (u, v) in enumerate(places) if stands(way, u - x, v - y)} for x, y in places]
        for name, way in domain.relations.items()
    }
    centres = 80 * torch.tensor(places).float() + torch.tensor([240, 160])
    return Scene(exists.float(), one_hot_attributes(domain, choices), relations, centres), things, related


def random_program(domain, rng):
    """Well typed. Each operation is as likely as any other that may come next."""
    grammar, state, tokens = GRAMMARS[domain.name], torch.tensor(START), []
    for step in range(max(domain.max_steps - 14, 0), domain.max_steps):
        allowed = grammar.allowed(state, step).nonzero()[:, 0].tolist()
        kinds = [domain.tokens[number - 1].operation if number else "end" for number in allowed]
        weights = np.array([1 / kinds.count(kind) for kind in kinds])
        number = rng.choice(allowed, p=weights / weights.sum())
        state = grammar.successor[state, number]
        if state == DONE:
            break
        tokens.append(domain.tokens[number - 1].text)
    return domain.program(tokens)
