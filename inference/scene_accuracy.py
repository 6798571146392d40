"""Scores the most likely scenes against labelled ones."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import msgspec
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from cbns.domains.dataset import Split
from cbns.domains.usable import UsableImages
from cbns.inference.cbns_predictive import CBNSPredictive
from cbns.inference.evidence import in_batches
from cbns.inference.metrics import Estimate, proportion
from cbns.inference.reasons import Sites

_MATCH_PIXELS = 16.0  # about the radius of a small CLEVR object


class SceneAccuracy(msgspec.Struct, frozen=True):
    """Shares of the labelled objects. One that was not found counts as wrong in every attribute."""

    found: Estimate
    attributes: dict[str, Estimate]
    false_objects: int


def scene_accuracy(predictive: CBNSPredictive, split: Split, images: Collection[str]) -> SceneAccuracy | None:
    """`None` if none of `images` has a labelled object."""
    one_each = {q.image: q for q in split if q.image in images and q.image in split.scenes}
    split = replace(split, questions=list(one_each.values()))
    labels = UsableImages(split, keep=False).labels()
    rows, clusters, false_objects = [], [], 0
    for number, (name, sites) in enumerate(_scene_draws(predictive, split, labels)):
        scene, present = labels[name], sites["scene.exists"].mean(0) > 0.5
        assert scene.centres is not None
        values = torch.stack([sites[f"scene.{a}"].mode(0).values for a in split.domain.attributes], -1)[
            present
        ]
        distance = torch.cdist(scene.centres, sites["scene.centre"].mean(0)[present]).clamp(max=_MATCH_PIXELS)
        right = np.zeros((len(scene.centres), 1 + len(split.domain.attributes)), bool)
        for labelled, seen in zip(*linear_sum_assignment(distance.numpy()), strict=True):
            if distance[labelled, seen] < _MATCH_PIXELS:
                right[labelled] = [True, *(values[seen] == scene.attributes[labelled]).tolist()]
        false_objects += len(values) - int(right[:, 0].sum())
        rows.append(right)
        clusters += [number] * len(right)
    if not clusters:
        return None
    found, *shares = (proportion(column, np.array(clusters)) for column in np.concatenate(rows).T)
    return SceneAccuracy(found, dict(zip(split.domain.attributes, shares, strict=True)), false_objects)


def _scene_draws(
    predictive: CBNSPredictive, split: Split, names: Collection[str]
) -> Iterator[tuple[str, Sites]]:
    labelled = replace(split, questions=[question for question in split if question.image in names])
    for evidence in in_batches(labelled, gold_scenes=False, size=len(labelled)):
        sites = predictive.sites(evidence, evidence.batch(split.domain).to(predictive.device))
        scenes = {site: value.cpu() for site, value in sites.items() if site.startswith("scene.")}
        for row, name in enumerate(evidence.pictures):
            yield name, {site: value[:, row] for site, value in scenes.items()}
