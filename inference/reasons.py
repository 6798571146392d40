"""The reasons for answers: for each question, one typical draw of the program, the scene and each step."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from pyro import poutine
from torch import Tensor

from cbns.executors.domain import END, Domain
from cbns.executors.programs import OBJECT, SET, Program, Token
from cbns.executors.scenes import one_hot_attributes
from cbns.inference.prediction import INVALID, SeenObject, Step

Sites = Mapping[str, Tensor]  # values by site name, under a plate of draws


class Reasons(NamedTuple):
    program: Program
    steps: tuple[Step, ...]
    objects: tuple[SeenObject, ...]

    @property
    def failed(self) -> bool:
        return not self.steps or self.steps[-1].result == INVALID

    def failure(self) -> str:
        """Why the last step is invalid."""
        step = len(self.steps)
        if step < 2 or not self.program.well_typed or not isinstance(members := self.steps[-2].result, tuple):
            return f"invalid at step {step}"
        found = f"{len(members)} objects match" if members else "no object matches"
        return f"invalid at step {step}: {found} {self.program.chains()[step - 2]}"


def site_values(trace: poutine.Trace) -> Sites:
    return {
        name: site["value"].expand(site["fn"].shape())
        for name, site in poutine.util.prune_subsample_sites(trace).nodes.items()
        if site["type"] == "sample"
    }


def typical_draws(
    domain: Domain,
    sites: Sites,
    image_of: Int[Tensor, "questions"],
    eligible: Bool[Tensor, "draws questions"],
    centres: Float[Tensor, "images slots 2"],
) -> list[Reasons]:
    """Among each question's eligible draws: the commonest program, on the scene nearest to the mean."""
    programs, draws = sites["program"], len(eligible)
    question = torch.arange(len(image_of), device=image_of.device)
    exists, *values = (sites[f"scene.{name}"] for name in ("exists", *domain.attributes))
    scenes = one_hot_attributes(domain, values) * exists[..., None]
    oddness = (scenes - scenes.mean(0)).abs().sum((-2, -1))[:, image_of]
    longest = int((programs != END).sum(-1).max())
    results = [sites[f"step.{step}"] for step in range(1, longest + 1)]
    for result in results:
        oddness += (result - result.mean(0)).abs().sum(-1)

    kind = programs.flatten(0, 1).unique(dim=0, return_inverse=True)[1].view(draws, -1)
    votes = ((kind[:, None] == kind) & eligible).sum(1) * eligible
    draw = oddness.masked_fill(votes < votes.amax(0), torch.inf).argmin(0)
    alike = kind == kind[draw, question]
    agreement = [((r == r[draw, question]).all(-1) & alike).sum(0) / alike.sum(0) for r in results]

    rows = zip(
        programs[draw, question].cpu(),
        torch.stack([result[draw, question] for result in results], 1).cpu().numpy(),
        torch.stack(agreement, 1).tolist(),
        sites["invalid_at"][draw, question].tolist(),
        strict=True,
    )
    chosen = torch.stack([site[draw, image_of].long() for site in (exists, *values)], -1).tolist()
    return [
        Reasons(
            program := domain.decode(ids), _steps(domain, program, *trace), _objects(domain, slots, places)
        )
        for (ids, *trace), slots, places in zip(rows, chosen, centres[image_of].tolist(), strict=True)
    ]


def _steps(
    domain: Domain,
    program: Program,
    results: Float[np.ndarray, "steps width"],
    agreement: list[float],
    invalid_at: int,
) -> tuple[Step, ...]:
    tokens = program[:invalid_at] if invalid_at else program
    return tuple(
        Step(token.text, INVALID if step == invalid_at else _readable(domain, token, result), round(share, 3))
        for step, (token, result, share) in enumerate(zip(tokens, results, agreement, strict=False), 1)
    )


def _readable(
    domain: Domain, token: Token, result: Float[np.ndarray, "width"]
) -> tuple[int, ...] | int | str:
    if token.output == SET:
        return tuple(result.nonzero()[0].tolist())
    return int(result.argmax()) if token.output == OBJECT else domain.answers[result.argmax()]


def _objects(domain: Domain, slots: list[list[int]], centres: list[list[float]]) -> tuple[SeenObject, ...]:
    return tuple(
        SeenObject(
            slot,
            {name: values[i] for (name, values), i in zip(domain.attributes.items(), choices, strict=True)},
            None if np.isnan(x) else (round(x, 1), round(y, 1)),
        )
        for slot, ((exists, *choices), (x, y)) in enumerate(zip(slots, centres, strict=True))
        if exists
    )
