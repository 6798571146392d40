"""Scenes as tensors. Zeros and ones make a definite scene; other values are probabilities."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from cbns.executors.domain import Domain, Grid


@dataclass(frozen=True)
class Scene:
    """The leading axes of the fields broadcast against each other."""

    exists: Float[Tensor, "... slots"]
    attributes: Float[Tensor, "... slots values"]  # over `Domain.values`
    relations: Shaped[Tensor, "... relations slots slots"]  # [r, i, j]: j stands in relation r to i
    centres: Float[Tensor, "... slots 2"] | None = None  # in pixels, or NaN where they are not known
    # One way to read vague words, as standard Normal noise. Of several that fit "the", the highest is meant.
    salience: Float[Tensor, "... slots"] | None = None
    prominence: Float[Tensor, "... slots"] | None = None  # what adds to it in that choice, such as size


def one_hot_attributes(
    domain: Domain, choices: list[Int[Tensor, "... slots"]]
) -> Float[Tensor, "... slots values"]:
    """From each attribute's value index. An index of -1 gives no value."""
    parts = [
        choice[..., None] == torch.arange(len(values), device=choice.device)
        for choice, values in zip(torch.broadcast_tensors(*choices), domain.attributes.values(), strict=True)
    ]
    return torch.cat(parts, -1).float()


def values_by_attribute(domain: Domain) -> list[list[bool]]:
    """For each attribute, which of `Domain.values` are its own."""
    return [[domain.attribute_of[value] == name for value in domain.values] for name in domain.attributes]


def grid_relations(domain: Domain, device: torch.device) -> Bool[Tensor, "relations slots slots"]:
    """Cells are numbered in reading order."""
    assert isinstance(domain.layout, Grid)
    cell = torch.arange(domain.layout.slots, device=device)
    position = torch.stack([cell % domain.layout.columns, -(cell // domain.layout.columns)], -1)
    return (position[None] - position[:, None] == _directions(domain, device)[:, None, None]).all(-1)


def free_relations(
    domain: Domain, position: Float[Tensor, "*scenes slots 2"]
) -> Bool[Tensor, "*scenes relations slots slots"]:
    along = (position @ _directions(domain, position.device).T).mT.contiguous()
    return along[..., None, :] > along[..., None]


def expected_free_relations(
    domain: Domain, loc: Float[Tensor, "*scenes slots 2"], scale: Float[Tensor, "*scenes slots 2"]
) -> Float[Tensor, "*scenes relations slots slots"]:
    """The mean of `free_relations` under independent Normal positions."""
    directions = _directions(domain, loc.device).T
    along, variance = (loc @ directions).mT, (scale**2 @ directions**2).mT
    score = (along[..., None, :] - along[..., None]) / (variance[..., None, :] + variance[..., None]).sqrt()
    others = 1 - torch.eye(loc.shape[-2], device=loc.device)
    return 0.5 * (1 + torch.erf(score / math.sqrt(2))) * others


def _directions(domain: Domain, device: torch.device) -> Float[Tensor, "relations 2"]:
    return torch.tensor(list(domain.relations.values()), device=device).view(-1, 2)
