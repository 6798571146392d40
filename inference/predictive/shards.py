"""A split's shards, each predicted by one of joblib's workers."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any
from uuid import UUID, uuid4

from joblib import Parallel, delayed, effective_n_jobs

from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split
from cbns.inference.predictive.batches import Part, in_order, progress_bar, shards
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.prediction import Prediction

# A Dask worker runs its tasks in threads, but Pyro's handlers and torch's generator belong to the process.
ONE_TASK_AT_A_TIME = threading.RLock()
_REBUILT: dict[UUID, PosteriorPredictive] = {}  # in a worker: for the further shards of one call alone
_MOST_PARTS = 3  # as a shard has about so many batches, and each part decodes all its images


def predict_in_shards(
    model: Any, split: Split, draws: int, seed: int, gold_scenes: bool, jobs: int
) -> Iterator[Prediction]:
    # Not the model itself: Dask would rebuild it outside the lock, and so reseed the task that is running.
    state = model.__getstate__()
    # Not as arguments: joblib would put a large one on a single Dask worker, and lose it with that worker.
    predict, whole = partial(_predict, uuid4(), type(model), state), list(shards(split))
    work = list(zip(whole, _parts(len(whole), effective_n_jobs(jobs)), strict=True))
    tasks = (
        delayed(predict)(_light(shard, gold_scenes), draws, seed, gold_scenes, (part, parts))
        for shard, parts in work
        for part in range(parts)
    )
    with progress_bar("predicting", split) as progress:
        done = Parallel(jobs, return_as="generator", batch_size=1)(tasks)
        for shard, parts in work:
            yield from in_order(chain.from_iterable(islice(done, parts)))
            progress.update(len(shard))
        next(done, None)  # or joblib would take it for given up, and stop its workers


def _parts(count: int, workers: int) -> list[int]:
    """For each shard, how many workers share its batches. The last few are shared, so that none idles."""
    left = count % workers
    return [1] * (count - left) + [min(workers // max(left, 1), _MOST_PARTS)] * left


def _light(shard: Split, gold_scenes: bool) -> Split:
    """With no program, and no other shard's scene or image in memory."""
    names = dict.fromkeys(question.image for question in shard)
    scenes = {name: shard.scenes[name] for name in names if gold_scenes and name in shard.scenes}
    images = GivenImages({}) if gold_scenes else shard.images.only(names)
    return replace(shard.with_programs([]), images=images, read_scenes=scenes.copy)


def _predict(
    call: UUID,
    method: Any,
    state: dict[str, Any],
    shard: Split,
    draws: int,
    seed: int,
    gold_scenes: bool,
    part: Part,
) -> list[tuple[int, Prediction]]:
    with ONE_TASK_AT_A_TIME:
        if call not in _REBUILT:
            _REBUILT.clear()
            model = method.__new__(method)
            model.__setstate__(state)
            _REBUILT[call] = model._predictive(draws, seed)
        return list(_REBUILT[call].predict_shard(shard, gold_scenes, part=part))
