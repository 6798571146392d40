"""A MAC with more to learn from: each question is also put to other scenes, and the executor answers it.

It reads frozen objects: the labelled ones in training, and on `val` those that the shipped model finds.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm.auto import tqdm

import cbns
from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import Split
from cbns.executors.bitmask import DrawnRuns
from cbns.executors.scenes import Scene, one_hot_attributes
from cbns.inference.predictive.paper_scores import likeliest_scenes
from cbns.inference.stages.mac import MACRecipe
from cbns.inference.stages.recipes import Schedule
from cbns.models.mac import MACModel
from cbns.models.modules.mac_cell import MACSizes, QuestionReader, ReadQuestion, Reasoner

_SLOTS, _THRESHOLDS = 10, 8  # the most objects, and the steps in which a coordinate is coded
_SCENES, _AT_ONCE = 256, 256  # that a question is tried on, and questions
_QUESTIONS, _REPEATS = 32, 4  # in a batch, and the scenes of each
_FAILED = -1


def _answers_on(split: Split, scenes: Objects) -> Tensor:
    """(questions, scenes)"""
    domain, count = split.domain, len(scenes.exists)
    values = one_hot_attributes(domain, list(scenes.attributes.unbind(-1)))
    scene = Scene(scenes.exists.float()[:, None], values[:, None], scenes.relations[:, None])
    programs = domain.encode(question.program for question in split)
    runs = DrawnRuns.of(
        domain, programs.expand(count, -1, -1), scene, torch.zeros(len(split), dtype=torch.long)
    )
    return runs.result.long().masked_fill(runs.invalid_at > 0, _FAILED).T


class _NewQuestions:
    """For each question, some scenes with its answers on them. The first scene is its own."""

    def __init__(self, split: Split) -> None:
        self.split, self.names = split, list(dict.fromkeys(question.image for question in split))
        self.objects = Objects.of(split.domain, [split.scenes[name] for name in self.names], _SLOTS)
        rng, scenes, answers = np.random.default_rng(0), [], []
        for start in tqdm(range(0, len(split), _AT_ONCE), "answering", delay=2):
            some, tried = split[start : start + _AT_ONCE], rng.permutation(len(self.names))[:_SCENES]
            own = torch.tensor(
                [[self.names.index(q.image), split.domain.answers.index(q.answer)] for q in some]
            )
            scenes.append(torch.cat([own[:, :1], torch.from_numpy(tried).expand(len(some), -1)], 1))
            answers.append(
                torch.cat([own[:, 1:], _answers_on(some, Objects(*(f[tried] for f in self.objects)))], 1)
            )
        self.scenes, self.answers = torch.cat(scenes), torch.cat(answers)
        # Each of a question's answers is as likely as another, or nearly all counts would be 0.
        alike = torch.zeros(len(split), len(split.domain.answers) + 1)
        alike.scatter_add_(1, self.answers + 1, torch.ones(self.answers.shape))
        self.chances = (self.answers != _FAILED) / alike.gather(1, self.answers + 1)


def _described(objects: Objects) -> Tensor:
    """As a feature map of one row: whether a slot is filled, its values, and how far right and down it is."""
    first = objects.exists.byte().argsort(dim=-1, descending=True, stable=True)[:, :_SLOTS, None]
    place = objects.centres.nan_to_num() / torch.tensor(cbns.CLEVR.layout.image_size)
    steps = (_THRESHOLDS * place[..., None] - torch.arange(_THRESHOLDS)).clamp(0, 1).flatten(-2)
    values = one_hot_attributes(cbns.CLEVR, list(objects.attributes.clamp(min=0).unbind(-1)))
    features = pad(torch.cat([values, 4 * place - 2, steps - 0.5], -1), (1, 0), value=1)
    return (2 * features * objects.exists[..., None]).take_along_dim(first, 1).mT[:, :, None]


@cache
def _perception() -> Any:
    return cbns.CBNS.pretrained(device="cpu")._predictive().paper_draws("perception")[0]


class _FrozenObjects(nn.Module):
    channels, size = 1 + len(cbns.CLEVR.values) + 2 + 2 * _THRESHOLDS, (1, _SLOTS)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        model, weights = _perception()
        return _described(likeliest_scenes(model, weights, model.features(Batch(images=images))).objects)


class _RepeatedReader(QuestionReader):
    """In training, a question that comes several times in a row is read once."""

    def forward(self, words: Tensor, weight: Tensor) -> ReadQuestion:
        distinct, same = words.unique_consecutive(dim=0, return_inverse=True)
        return ReadQuestion(*(field[same] for field in super().forward(distinct, weight)))


class OnObjects(cbns.MAC):
    name = "mac-on-objects"
    _recipe = MACRecipe(MACSizes(48, 96, 4, 0.0, blanks=1), Schedule(4000, 3e-3, 128), aided=True)

    def build(self, vocabulary: Any) -> MACModel:
        sizes = self._recipe.sizes
        reasoner = Reasoner(_FrozenObjects(), len(self.domain.answers), sizes)
        return MACModel(self.domain, _RepeatedReader(vocabulary, sizes), reasoner, self._output, paper=False)

    def stages(self, model: MACModel, guide: Any, data: Any) -> Iterator[cbns.Stage]:
        new = _NewQuestions(data.split)
        described, words = _described(new.objects), data.vocabulary.encode([q.words for q in data.split])

        def batch(rng: np.random.Generator) -> Batch:
            rows = torch.from_numpy(rng.integers(len(words), size=(_QUESTIONS, 1)))
            chosen, asked = torch.multinomial(new.chances[rows[:, 0]], _REPEATS, True), words[rows[:, 0]]
            features, each = described[new.scenes[rows, chosen].flatten()], torch.arange(chosen.numel())
            return Batch(
                words=asked[:, asked.any(0)].repeat_interleave(_REPEATS, 0),
                answers=new.answers[rows, chosen].flatten(),
                features=features,
                image_of=each,
                total_questions=len(data.answered),
            )

        return (replace(stage, batches=batch) for stage in super().stages(model, guide, data))
