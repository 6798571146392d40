"""A split as one batch, for those who run Pyro's own algorithms on a model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import UNLABELLED, Split
from cbns.domains.data.text import Words
from cbns.domains.data.usable import UsableImages
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.predictive.batches import QuestionBatch, most_images
from cbns.models.bayesian import Model


def answer_batch(model: Model, split: Split, observe: bool, gold_scenes: bool = False) -> Batch:
    """With `observe`, it holds the answers."""
    if not split:
        return Batch()
    if not gold_scenes and len({question.image for question in split}) > most_images(split.domain):
        raise InputError(f"a batch holds at most {most_images(split.domain):,} images; slice the split")
    asked = QuestionBatch.of(split, gold_scenes)
    if asked.faults:
        raise InputError(next(iter(asked.faults.values())))
    known = model.domain.answers
    answers = torch.tensor([known.index(q.answer) if q.answer in known else UNLABELLED for q in split])
    return replace(asked.batch(model.domain, model.vocabulary), answers=answers if observe else None)


def batch_with_pairs(model: Model, split: Split) -> Batch:
    """For Prob-NMN. The questions that have programs go into `pairs`."""
    split, _ = split.with_readable_programs()
    labelled = np.array([question.read_program is not None for question in split])
    latent = answer_batch(model, split[~labelled], observe=True)
    if not labelled.any():
        return latent
    given = model.domain.encode(program for question in split if (program := question.program))
    return replace(latent, pairs=replace(answer_batch(model, split[labelled], observe=True), programs=given))


def batch_with_labels(
    model: Model,
    split: Split,
    gold_scenes: bool,
    reads_labels: bool,
    guess: Callable[[list[Words]], list[Program]],
) -> Batch:
    """For CBNS. A `guess` stands in for a missing program, but does not teach the parser."""
    split, _ = split.with_readable_programs()
    batch, given = answer_batch(model, split, True, gold_scenes), [question.program for question in split]
    guesses = iter(guess([q.words for q, program in zip(split, given, strict=True) if not program]))
    batch = replace(
        batch,
        programs=model.domain.encode(program or next(guesses) for program in given),
        labelled=torch.tensor([program is not None for program in given]),
    )
    read = UsableImages.labels if reads_labels else UsableImages.positions
    labels = {} if gold_scenes else read(UsableImages(split, keep=False))
    images = dict.fromkeys(question.image for question in split)
    if labels.keys() == images.keys():
        return replace(batch, objects=Objects.of(model.domain, [labels[name] for name in images]))
    return batch
