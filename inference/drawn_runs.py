"""Each draw's program on that draw's scene, with each distinct program run only once."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Int
from pyro import poutine
from torch import Tensor

from cbns.executors.bit_masks import PackedScenes
from cbns.executors.domain import Domain
from cbns.executors.exact import execute_exactly
from cbns.executors.scenes import Scene, one_hot_attributes
from cbns.models.sequences import distinct_rows

Sites = Mapping[str, Tensor]  # values by site name

_MOST_SPARE_RUNS = 16  # for each that is needed; past this, a program meets only its own draw's scene


@dataclass(frozen=True)
class DrawnRuns:
    programs: Int[Tensor, "distinct steps"]
    program_of: Int[Tensor, "draws questions"]
    image_of: Int[Tensor, "questions"]
    scenes: PackedScenes
    result: Int[Tensor, "draws questions"]
    invalid_at: Int[Tensor, "draws questions"]

    @classmethod
    def of(
        cls, domain: Domain, drawn: Int[Tensor, "draws questions steps"], scene: Scene, image_of: Tensor
    ) -> "DrawnRuns":
        """`scene` has as many draws as the programs, or one that they share."""
        (draws, questions), scenes = drawn.shape[:2], PackedScenes.of(domain, scene)
        images, rows = image_of.repeat(draws), drawn.flatten(0, 1)
        first, program_of = distinct_rows(torch.cat([images[:, None], rows], -1))
        draw = torch.arange(draws, device=drawn.device).repeat_interleave(questions)
        if scenes.draws == 1 or len(first) <= _MOST_SPARE_RUNS * questions:
            runs = execute_exactly(domain, rows[first], scenes, images[first])
            result, invalid_at = (own[program_of, draw % scenes.draws] for own in runs[:2])
        else:
            fields = (None if own is None else own.flatten(0, 1) for own in vars(scenes.scene).values())
            apart = PackedScenes.of(domain, Scene(*fields))  # type: ignore[arg-type]
            result, invalid_at, _ = execute_exactly(domain, rows, apart, draw * len(scenes.exists) + images)
        program_of, result, invalid_at = (own.view(draws, -1) for own in (program_of, result, invalid_at))
        return cls(rows[first], program_of, image_of, scenes, result, invalid_at)


def site_values(trace: poutine.Trace) -> Sites:
    return {
        name: site["value"].expand(site["fn"].shape())
        for name, site in poutine.util.prune_subsample_sites(trace).nodes.items()
        if site["type"] == "sample"
    }


def scene_at(domain: Domain, sites: Sites) -> Scene:
    attributes = one_hot_attributes(domain, [sites[f"scene.{name}"] for name in domain.attributes])
    centres = sites["scene.centre"] if domain.measures else None
    return Scene(sites["scene.exists"].float(), attributes, sites["scene.relations"], centres)
