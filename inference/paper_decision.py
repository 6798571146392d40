"""How the paper answers: the best-ranked program that runs, on the one likeliest scene."""

import torch
from jaxtyping import Float
from pyro import poutine
from torch import Tensor

from cbns.domains.batch import Objects
from cbns.executors.domain import Domain
from cbns.executors.scenes import Scene
from cbns.inference.candidates import Candidate
from cbns.inference.drawn_runs import DrawnRuns
from cbns.inference.reasons import Reasons, typical_draws
from cbns.models.perception import given_scene


@torch.no_grad()
def decide(
    domain: Domain,
    beams: list[list[Candidate]],
    likeliest: Objects,
    drawn: DrawnRuns,
    centres: Float[Tensor, "images slots 2"],
) -> tuple[list[int], list[Reasons]]:
    """Each question's answer and its reasons. A step's agreement is among the scenes that were `drawn`."""
    width, image_of = max(map(len, beams)), drawn.image_of
    filled = [beam[min(rank, len(beam) - 1)].program for rank in range(width) for beam in beams]
    candidates = domain.encode(filled).to(image_of.device).unflatten(0, (width, -1))
    with poutine.block():
        scene = given_scene(domain, likeliest)
    rank = (
        (DrawnRuns.of(domain, candidates, scene, image_of).invalid_at == 0).byte().argmax(0)
    )  # or the first
    programs = candidates[rank, torch.arange(len(beams), device=rank.device)]

    fields = zip(vars(scene).values(), vars(drawn.scenes.scene).values(), strict=True)
    scenes = Scene(*(None if own is None else torch.cat([own[None], others]) for own, others in fields))  # type: ignore[arg-type]
    draws = len(scenes.exists)
    runs = DrawnRuns.of(domain, programs.expand(draws, -1, -1), scenes, image_of)
    first = (torch.arange(draws, device=rank.device) == 0)[:, None].expand(-1, len(beams))
    return runs.result[0].tolist(), typical_draws(domain, runs, first, centres)
