"""Chooses Eq. 14's alpha on training questions."""

from dataclasses import replace

import numpy as np

from cbns.domains.data.splits import Split, rows_by_image
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.predictive.paper_scores import EVEN_SHARE, tuned_share
from cbns.models.program_model import PROGRAM_LAYERS

_IMAGES, _QUESTIONS, _DRAWS = 128, 1500, 8


def tune_share(predictive: CBNSPredictive, split: Split) -> float:
    if predictive.guide.points >= set(PROGRAM_LAYERS):  # every score is 1
        return EVEN_SHARE
    split = split[[question.answer is not None and question.image in split.images for question in split]]
    groups = rows_by_image(split)
    chosen = np.random.default_rng(0).permutation(len(groups))[:_IMAGES]
    split = split[[row for group in chosen for row in groups[group]][:_QUESTIONS]]
    predictions = replace(predictive, draws=_DRAWS).predict(split, gold_scenes=False)
    rows = [
        (scores.perception, scores.program, prediction.answer == question.answer)
        for question, prediction in zip(split, predictions, strict=True)
        if prediction.paper_score and (scores := prediction.paper_scores)
    ]
    return tuned_share(*map(np.array, zip(*rows, strict=True))) if rows else EVEN_SHARE
