"""The examples of a refit, in fixed batches, so that every guide and NUTS aim at one density."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from cbns.domains.augment.questions import QuestionAugmenter
from cbns.domains.data.batch import Batch
from cbns.executors.domain import Grid
from cbns.inference.predictive.boxes import BoxPredictive
from cbns.inference.predictive.programs import ProgramPredictive
from cbns.inference.randomness import seed_of, seeded
from cbns.inference.refit import LayerData
from cbns.inference.stages.boxes import IMAGES, BoxData
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.minibatches import CROPS, answered_batch, as_shown, labelled_batch, located_batch

_PAIRS, _FEWEST_COPIES = 256, 4
_GRID_QUESTIONS, _FREE_QUESTIONS = 256, 64


def parser_data(data: TrainingData, predictive: ProgramPredictive, seed: int) -> LayerData:
    """The labelled pairs, and those that answers confirm. Augmented copies of a pair together count once."""
    pairs, rng = (
        [*data.pairs, *data.pairs_from_answers(predictive)],
        np.random.default_rng(seed_of(seed, "refit pairs")),
    )
    examples, vocabulary = len(pairs), predictive.model.vocabulary
    if data.augmented:
        augment = QuestionAugmenter(data.domain, data.pairs)
        pairs = [augment(pair, rng) for pair in pairs * max(_PAIRS // len(pairs), _FEWEST_COPIES)]

    def batch(rows: Sequence[int]) -> Batch:
        words, programs = zip(*(pairs[row] for row in rows), strict=True)
        return Batch(words=vocabulary.encode(words), programs=data.domain.encode(programs))

    return _in_batches(examples, rng.permutation(len(pairs)).tolist(), _PAIRS, batch)


def perception_data(
    data: TrainingData, predictive: ProgramPredictive, examples: int | None, seed: int
) -> LayerData:
    """Labelled scenes if the fit had them, and otherwise answers. `examples` takes so many at random."""
    domain, images, rng = data.domain, data.images, np.random.default_rng(seed_of(seed, "refit rows"))
    if isinstance(data, BoxData) and isinstance(predictive, BoxPredictive):
        names = list(data.scenes)
        rows = rng.permutation(len(names))[:examples].tolist()
        layer = _in_batches(
            len(rows), rows, IMAGES, lambda some: data.batch(predictive, [names[r] for r in some])
        )
        return replace(layer, by_image=True)
    if data.scenes:
        names, shown = list(data.scenes), as_shown(data.occluder(), predictive.model.parts)

        def crops(rows: Sequence[int]) -> Batch:
            with seeded(torch.device("cpu"), seed, "refit crops", rows) as batch_rng:
                return labelled_batch(domain, shown, [names[row] for row in rows], batch_rng)

        rows = rng.permutation(len(names))[:examples].tolist()
        return _in_batches(len(rows), rows, CROPS, crops)

    questions, programs = data.parsed(predictive)
    rows, size = rng.permutation(len(questions))[:examples].tolist(), _GRID_QUESTIONS
    if not isinstance(domain.layout, Grid):  # questions about one image share its features
        rows, size = sorted(rows, key=lambda row: questions[row].image), _FREE_QUESTIONS
    batch = partial(answered_batch, domain, images, questions, programs)
    if data.positions:
        occlude = data.occluder()

        def located(rows: list[int]) -> Batch:
            with seeded(torch.device("cpu"), seed, "refit views", rows) as batch_rng:
                return located_batch(domain, occlude, questions, programs, rows, batch_rng)

    layer = _in_batches(len(rows), rows, size, located if data.positions else batch)
    return replace(layer, answered=[questions[row] for row in rows])


def _in_batches(examples: int, rows: list[int], size: int, batch: Callable[[list[int]], Batch]) -> LayerData:
    groups = [group.tolist() for group in np.array_split(rows, -(-len(rows) // size))]
    return LayerData(examples, [partial(batch, group) for group in groups], [len(group) for group in groups])
