"""A split's shards, each predicted by one of joblib's workers."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from joblib import Parallel, delayed

from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split
from cbns.inference.predictive.batches import progress_bar, shards
from cbns.inference.predictive.prediction import Prediction

# A Dask worker runs its tasks in threads, but Pyro's handlers and torch's generator belong to the process.
ONE_TASK_AT_A_TIME = threading.RLock()


def predict_in_shards(
    model: Any, split: Split, draws: int, seed: int, gold_scenes: bool, jobs: int
) -> Iterator[Prediction]:
    # Not the model itself: Dask would rebuild it outside the lock, and so reseed the task that is running.
    state = model.__getstate__()
    # Not as arguments: joblib would put a large one on a single Dask worker, and lose it with that worker.
    predict = partial(_predict, type(model), state)
    work = (delayed(predict)(_light(shard, gold_scenes), draws, seed, gold_scenes) for shard in shards(split))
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


def _predict(
    method: Any, state: dict[str, Any], shard: Split, draws: int, seed: int, gold_scenes: bool
) -> list[Prediction]:
    with ONE_TASK_AT_A_TIME:
        model = method.__new__(method)
        model.__setstate__(state)
        return list(model._predictive(draws, seed).predict_shard(shard, gold_scenes))
