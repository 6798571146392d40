"""A split as one batch, for those who run Pyro's own algorithms on a model."""

from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import UNLABELLED, Split
from cbns.domains.data.usable import UsableImages
from cbns.executors.errors import InputError
from cbns.inference.predictive.batches import QuestionBatch
from cbns.inference.predictive.posterior import PosteriorPredictive

MAX_BATCH_PIXELS = 40_000_000


def _unobserved(
    predictive: PosteriorPredictive, split: Split, gold_scenes: bool
) -> tuple[Batch, QuestionBatch]:
    domain, evidence = split.domain, QuestionBatch()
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
    return replace(evidence.batch(domain), words=words), evidence


def _answers(split: Split) -> Int[Tensor, "questions"]:
    known = split.domain.answers
    return torch.tensor([known.index(q.answer) if q.answer in known else UNLABELLED for q in split])


def modular_batch(predictive: PosteriorPredictive, split: Split, observe: bool, programs: bool) -> Batch:
    """The questions whose programs are observed go into `pairs`."""

    def batch(some: Split) -> Batch:
        asked = _unobserved(predictive, some, gold_scenes=False)[0] if some else Batch()
        return replace(asked, answers=_answers(some)) if observe and some else asked

    labelled = [observe and programs and question.read_program is not None for question in split]
    if not any(labelled):
        return batch(split)
    given = split.domain.encode(program for question in split if (program := question.program))
    pairs = replace(batch(split[labelled]), programs=given)
    return replace(batch(split[[not has_program for has_program in labelled]]), pairs=pairs)


def whole_batch(
    predictive: PosteriorPredictive, split: Split, observe: bool, gold_scenes: bool, reads_labels: bool
) -> Batch:
    domain, (batch, evidence) = split.domain, _unobserved(predictive, split, gold_scenes)
    if not observe:
        return batch

    # The parser's best guess stands in for a missing program, but does not teach the parser.
    given = [question.program for question in split]
    guesses = iter(
        predictive.parse([q.words for q, program in zip(split, given, strict=True) if not program])
    )
    batch = replace(
        batch,
        programs=domain.encode(program or next(guesses)[0][0] for program in given),
        labelled=torch.tensor([program is not None for program in given]),
        answers=_answers(split),
    )
    read = UsableImages.labels if reads_labels else UsableImages.positions
    labels = {} if gold_scenes else read(UsableImages(split, keep=False))
    if labels and labels.keys() == evidence.pictures.keys():
        return replace(batch, objects=Objects.of(domain, [labels[name] for name in evidence.pictures]))
    return batch
