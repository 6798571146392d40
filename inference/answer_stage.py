"""The parser learns from questions that have only an answer: by a sum over the beam, or by REINFORCE."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyro
import torch
from jaxtyping import Bool, Int
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.batch import Batch, Beams, Objects
from cbns.domains.dataset import Question
from cbns.executors.domain import Domain
from cbns.executors.symbolic import execute
from cbns.guides.random_layers import RandomLayers
from cbns.inference.beam_search import beam_search
from cbns.inference.objectives import ScoreFunctionELBO
from cbns.inference.stages import random_rows
from cbns.models.cbns_model import CBNSModel
from cbns.models.perception import given_scene
from cbns.models.sequences import SequenceDistribution

WIDTH = 5  # of the beam
_DRAWS = 4
_NEGLIGIBLE = 1e-3  # of a question's sum, or of its loss


@dataclass(frozen=True)
class AnsweredQuestions:
    questions: Sequence[Question]
    scene_of: dict[str, int]
    scenes: Objects

    def batch(self, model: CBNSModel, rng: np.random.Generator, size: int, repeats: int = 1) -> Batch:
        asked = [
            self.questions[row] for row in np.repeat(random_rows(rng, len(self.questions), size), repeats)
        ]
        rows = [self.scene_of[question.image] for question in asked]
        return Batch(
            words=model.parser.vocabulary.encode([question.words for question in asked]),
            answers=torch.tensor([model.domain.answers.index(question.answer or "") for question in asked]),
            objects=Objects(*(field[rows] for field in self.scenes)),
        )


@torch.no_grad()
def beams_for(model: CBNSModel, guide: RandomLayers, asked: Batch, scale: float) -> Beams | None:
    """A question is left out if no candidate gives its answer, or if it has nothing left to teach."""
    assert asked.words is not None
    with _without_dropout(model.parser):
        programs, scores = beam_search(model.parser, asked.words, guide.sample("parser", _DRAWS), WIDTH)
    right = gives_answer(model.domain, programs.transpose(0, 1), asked).T
    total = (scores := scores.masked_fill(~right, -torch.inf)).logsumexp(-1, keepdim=True)
    places = (scores.isfinite() & ((scores - total).exp() > _NEGLIGIBLE)) & (total < -_NEGLIGIBLE)
    if not places.any():
        return None
    return Beams(asked.words[places.nonzero()[:, 0]], programs[places], places[places.any(-1)], scale)


def reinforce_loss(
    model: CBNSModel, guide: RandomLayers, objective: ScoreFunctionELBO, asked: Batch, total: int
) -> Tensor:
    """Minus the expected reward of `total` questions, which is 1 for a right answer (Yi et al. 2018)."""
    assert asked.words is not None
    with poutine.block():
        programs = SequenceDistribution(model.parser, asked.words, guide.draw_weight("parser"))

    def policy(batch: Batch) -> Tensor:
        with model.plate("questions", batch.questions, None), poutine.mask(mask=False):
            return pyro.sample("program", programs)

    def reward(batch: Batch) -> None:
        with model.plate("questions", batch.questions, None):
            with poutine.mask(mask=False):
                program = pyro.sample("program", programs)
            pyro.factor("reward", gives_answer(model.domain, program, batch).float())

    # Dropout would differ between drawing a program and scoring it.
    with _without_dropout(model.parser):
        return objective(reward, policy, asked) * total / asked.questions


def gives_answer(
    domain: Domain, programs: Int[Tensor, "... questions steps"], asked: Batch
) -> Bool[Tensor, "... questions"]:
    assert asked.objects is not None
    with poutine.block():
        walk = execute(domain, programs, given_scene(domain, asked.objects))
    return (walk.invalid_at == 0) & (walk.result.argmax(-1) == asked.answers)


@contextmanager
def _without_dropout(network: nn.Module) -> Iterator[None]:
    training = network.training
    try:
        network.eval()
        yield
    finally:
        network.train(training)
