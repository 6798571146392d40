"""A split's shards, each predicted by one of joblib's workers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from joblib import Parallel, delayed

from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split
from cbns.inference.predictive.batches import progress_bar, shards
from cbns.inference.predictive.prediction import Prediction


def predict_in_shards(
    model: Any, split: Split, draws: int, seed: int, gold_scenes: bool, jobs: int
) -> Iterator[Prediction]:
    work = (
        delayed(_predict)(model, _light(shard, gold_scenes), draws, seed, gold_scenes)
        for shard in shards(split)
    )
    with progress_bar("predicting", split) as progress:
        for predictions in Parallel(jobs, return_as="generator", batch_size=1)(work):
            progress.update(len(predictions))
            yield from predictions


def _light(shard: Split, gold_scenes: bool) -> Split:
    """With no program, and no other shard's scene or image in memory."""
    names = dict.fromkeys(question.image for question in shard)
    scenes = {name: shard.scenes[name] for name in names if gold_scenes and name in shard.scenes}
    images = GivenImages({}) if gold_scenes else shard.images.only(names)
    return replace(shard.with_programs([]), images=images, read_scenes=scenes.copy)


def _predict(model: Any, shard: Split, draws: int, seed: int, gold_scenes: bool) -> list[Prediction]:
    return list(model._predictive(draws, seed).predict_shard(shard, gold_scenes))
