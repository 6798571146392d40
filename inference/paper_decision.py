"""How the paper answers: the best-ranked program that runs, on the one likeliest scene."""

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from torch import Tensor

from cbns.domains.batch import Batch
from cbns.executors.symbolic import execute
from cbns.inference.candidates import Candidate
from cbns.inference.reasons import Reasons, Sites, site_values, typical_draws
from cbns.models.cbns_model import CBNSModel
from cbns.models.perception import given_scene


@torch.no_grad()
def decide(
    model: CBNSModel,
    beams: list[list[Candidate]],
    definite: Batch,
    drawn: Sites,
    centres: Float[Tensor, "images slots 2"],
) -> tuple[list[int], list[Reasons]]:
    """Each question's answer and its reasons. A step's agreement is among the scenes that were `drawn`."""
    domain, objects, image_of = model.domain, definite.objects, definite.image_of
    assert objects is not None and image_of is not None
    width = max(map(len, beams))
    filled = [beam[min(rank, len(beam) - 1)].program for rank in range(width) for beam in beams]
    candidates = domain.encode(filled).to(image_of.device).unflatten(0, (width, -1))
    with poutine.block():
        walk = execute(domain, candidates, given_scene(domain, objects), image_of)
    rank = (walk.invalid_at == 0).byte().argmax(0)  # the first, if none runs
    programs = candidates[rank, torch.arange(len(beams), device=rank.device)]

    own = {"exists": objects.exists.float(), "relations": objects.relations}
    own |= dict(zip(domain.attributes, objects.attributes.unbind(-1), strict=True))
    own |= {"centre": objects.centres} if domain.measures and "scene.centre" in drawn else {}
    scenes = {f"scene.{name}": torch.cat([own[name][None], drawn[f"scene.{name}"]]) for name in own}
    draws = len(scenes["scene.exists"])
    with pyro.plate("draws", draws, dim=-2, device=rank.device):
        batch = Batch(programs=programs, objects=objects, image_of=image_of)
        sites = site_values(poutine.trace(poutine.condition(model, scenes)).get_trace(batch))
    first = (torch.arange(draws, device=rank.device) == 0)[:, None].expand(-1, len(beams))
    return sites["result"][0].argmax(-1).tolist(), typical_draws(domain, sites, image_of, first, centres)
