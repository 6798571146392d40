"""A split as one batch, for those who run Pyro's own algorithms on a model."""

from dataclasses import replace

import torch

from cbns.domains.batch import Batch, Objects
from cbns.domains.dataset import UNLABELLED, Split
from cbns.domains.usable import UsableImages
from cbns.executors.errors import InputError
from cbns.inference.evidence import Evidence
from cbns.inference.posterior_predictive import PosteriorPredictive

MAX_BATCH_PIXELS = 40_000_000


def whole_batch(predictive: PosteriorPredictive, split: Split, observe: bool, gold_scenes: bool) -> Batch:
    domain, evidence = split.domain, Evidence()
    width, height = domain.layout.image_size
    if not gold_scenes and len({question.image for question in split}) * width * height > MAX_BATCH_PIXELS:
        raise InputError(
            f"a batch holds at most {MAX_BATCH_PIXELS // (width * height):,} images; slice the split"
        )
    for question in split:
        evidence.add(split, question, gold_scenes)
    if evidence.faults:
        raise InputError(next(iter(evidence.faults.values())))
    words = predictive.model.parser.vocabulary.encode([question.words for question in split])
    batch = replace(evidence.batch(domain), words=words)
    if not observe:
        return batch

    # The parser's best guess stands in for a missing program, but does not teach the parser.
    given = [question.program for question in split]
    guesses = iter(
        predictive.parse([q.words for q, program in zip(split, given, strict=True) if not program])
    )
    answers = [domain.answers.index(q.answer) if q.answer in domain.answers else UNLABELLED for q in split]
    batch = replace(
        batch,
        programs=domain.encode(program or next(guesses)[0][0] for program in given),
        labelled=torch.tensor([program is not None for program in given]),
        answers=torch.tensor(answers),
    )
    labels = {} if gold_scenes else UsableImages(split, keep=False).labels()
    if labels and labels.keys() == evidence.pictures.keys():
        return replace(batch, objects=Objects.of(domain, [labels[name] for name in evidence.pictures]))
    return batch
