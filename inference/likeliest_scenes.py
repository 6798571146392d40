"""Concept quantisation: one definite scene for each image, with Eq. 12's score for all that is in it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from cbns.domains.batch import Batch, Objects
from cbns.domains.usable import UsableImages
from cbns.executors.scenes import free_relations, grid_relations, one_hot_attributes
from cbns.inference.paper_scores import concept_scores
from cbns.models.cbns_model import CBNSModel
from cbns.models.slots import Slots

_PIXELS_AT_ONCE = 1_000_000


class ScoredScenes(NamedTuple):
    objects: Objects
    scores: Float[Tensor, "images slots attributes"]  # of Eq. 12


@torch.no_grad()
def likeliest_scenes(
    model: CBNSModel, weights: Float[Tensor, "draws hidden inputs"], slots: Slots
) -> ScoredScenes:
    domain, perception = model.domain, model.perception
    presence, embeddings, place = perception.read(slots, weights[:, None])
    choices, scores = [], []
    for concepts, embedding in zip(perception.concepts, embeddings, strict=True):
        each = concepts(embedding).double().log_softmax(-1)
        steady, at_mean = concept_scores(each), concepts(embedding.mean(0)).softmax(-1)
        choices.append((steady * at_mean if model.parts.concept_confidence else at_mean).argmax(-1))
        scores.append(steady.mean(-1))
    exists = presence.sigmoid().mean(0) > 0.5
    if slots.anchors is None or perception.placement is None:
        centres = presence.new_full((*exists.shape, 2), torch.nan)
        relations = grid_relations(domain, exists.device).expand(len(exists), -1, -1, -1)
    else:
        centres = slots.anchors + place[..., :2].mean(0)
        relations = free_relations(
            domain, perception.placement(centres, one_hot_attributes(domain, choices))[0]
        )
    objects = Objects(exists, torch.stack(choices, -1), centres, relations)
    return ScoredScenes(objects, torch.stack(scores, -1))


@torch.no_grad()
def perceived_scenes(
    model: CBNSModel,
    weights: Float[Tensor, "draws hidden inputs"],
    images: UsableImages,
    names: Sequence[str],
) -> Objects:
    width, height = model.domain.layout.image_size
    size, found = min(max(_PIXELS_AT_ONCE // (width * height), 1), 256), []
    for start in tqdm(range(0, len(names), size), "perceiving", unit="batch", delay=2):
        batch = Batch(images=torch.stack([images.pixels(name) for name in names[start : start + size]]))
        found.append(
            likeliest_scenes(
                model, weights, model.perception.slots(batch.to(weights.device), views=False)
            ).objects
        )
    return Objects(*map(torch.cat, zip(*found, strict=True)))
