"""Scores the most likely scenes against labelled ones."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import compress

import msgspec
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cbns.domains.data.splits import UNLABELLED, SceneLabels, Split
from cbns.domains.data.usable import UsableImages
from cbns.executors.domain import Domain
from cbns.inference.predictive.batches import in_batches
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.scoring.metrics import Discrimination, Estimate, discrimination, proportion

_MATCH_PIXELS = 16.0  # about the radius of a small CLEVR object


class SceneAccuracy(msgspec.Struct, frozen=True):
    """How well perception sees the labelled objects. One that is not found is wrong in every attribute.

    Of a mixture, it scores the first component.

    Attributes:
        found: The share of the labelled objects that were found.
        attributes: For each attribute, the share that were found and given the right value.
        false_objects: How many objects were seen that are not there.
        paper_aurocs: For each attribute, how well Eq. 12's score tells right values from wrong ones, among
            the objects that were found.
    """

    found: Estimate
    attributes: dict[str, Estimate]
    false_objects: int
    paper_aurocs: dict[str, Discrimination] = {}


def scene_accuracy(predictive: CBNSPredictive, split: Split, images: Collection[str]) -> SceneAccuracy | None:
    """`None` if none of `images` has a labelled object."""
    one_each = {q.image: q for q in split if q.image in images and q.image in split.scenes}
    split = replace(split, questions=list(one_each.values()))
    labels = UsableImages(split, keep=False).labels()
    rows, scores, clusters, false_objects = [], [], [], 0
    for number, (name, values, centres, steady) in enumerate(_seen(predictive, split, labels)):
        scene = labels[name]
        assert scene.centres is not None
        distance = (torch.cdist(scene.centres, centres) / _reach(split.domain, scene)).clamp(max=1)
        right = np.zeros((len(scene.centres), 1 + len(split.domain.attributes)), bool)
        for labelled, seen in zip(*linear_sum_assignment(distance.numpy()), strict=True):
            if distance[labelled, seen] < 1:
                right[labelled] = [True, *(values[seen] == scene.attributes[labelled]).tolist()]
                scores.append(steady[seen].tolist())
        false_objects += len(values) - int(right[:, 0].sum())
        rows.append(right)
        clusters += [number] * len(right)
    if not clusters:
        return None
    (found, *rights), cluster, names = np.concatenate(rows).T, np.array(clusters), split.domain.attributes
    given = (torch.cat([scene.attributes for scene in labels.values()]) != UNLABELLED).any(0).tolist()
    # None is judged if no object was found.
    judged = compress(zip(names, rights, np.array(scores).T, strict=False), given)
    return SceneAccuracy(
        proportion(found, cluster),
        {
            name: proportion(right, cluster)
            for name, right in compress(zip(names, rights, strict=True), given)
        },
        false_objects,
        {name: discrimination(right[found], score, cluster[found]) for name, right, score in judged},
    )


def _reach(domain: Domain, scene: SceneLabels) -> Tensor | float:
    """How far from each labelled centre an object may be found. For a box, a quarter of its diagonal."""
    if scene.boxes is None:
        return _MATCH_PIXELS
    sides = (scene.boxes[:, 2:] - scene.boxes[:, :2]) * torch.tensor(domain.layout.image_size)
    return sides.norm(dim=-1, keepdim=True) / 4


def _seen(
    predictive: CBNSPredictive, split: Split, names: Collection[str]
) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Each image's name, and its objects' values, centres and scores."""
    labelled = replace(split, questions=[question for question in split if question.image in names])
    for asked in in_batches(labelled, gold_scenes=False, size=len(labelled)):
        batch = asked.batch(split.domain, predictive.model.vocabulary).to(predictive.device)
        objects, scores = predictive.scored_scenes(batch, predictive.rounds[0][0])
        for row, name in enumerate(asked.pictures):
            values, centres, steady = (
                column[row, objects.exists[row]].cpu()
                for column in (objects.attributes, objects.centres, scores)
            )
            yield name, values, centres, steady
