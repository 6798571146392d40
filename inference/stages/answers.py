"""The parser learns from questions that have only an answer: by a sum over the beam, or by REINFORCE."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyro
import torch
from jaxtyping import Bool, Float, Int
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.data.batch import Batch, Beams, Objects
from cbns.domains.data.splits import Question
from cbns.domains.data.vocabulary import PAD
from cbns.executors.domain import Domain
from cbns.executors.interpreter import execute
from cbns.guides.model_guides import RandomLayers
from cbns.inference.elbo import ScoreFunctionELBO
from cbns.inference.predictive.beam_search import beam_search
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.stages.minibatches import random_rows
from cbns.models.cbns import CBNSModel
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.perception.scenes import given_scene

_WIDTH = 8  # of the beam
_MOST_SEARCHED = 12  # questions in a step
_SURE = math.log(0.9)
_NEGLIGIBLE = 0.01  # of a question's sum
_TRIED, _LEARNED = 64, 0.9  # a word's questions, and the share of them that must give their answers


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
    def unlearned(self, predictive: CBNSPredictive, words: Iterable[str]) -> frozenset[str]:
        """Those whose questions the parser does not answer reliably."""
        model, weight = predictive.model, predictive.guide.moments("parser")[0][None]

        def share_right(word: str) -> float:
            with_word = replace(
                self, questions=[question for question in self.questions if word in question.words]
            )
            asked = with_word.batch(model, np.random.default_rng(0), _TRIED).to(predictive.device)
            return _searched(model, weight, asked, 1)[1].isfinite().float().mean().item()

        return frozenset(word for word in words if share_right(word) < _LEARNED)


@torch.no_grad()
def beams_for(model: CBNSModel, guide: RandomLayers, asked: Batch, scale: float) -> Beams | None:
    """Most questions have nothing left to teach, as a greedy parse is sure and gives their answer. The beam
    is searched for the others, and one is left out if no candidate gives its answer."""
    assert asked.words is not None and asked.answers is not None and asked.objects is not None
    weight = guide.moments("parser")[0][None]
    doubtful = (_searched(model, weight, asked, 1)[1][:, 0] < _SURE).nonzero()[:_MOST_SEARCHED, 0]
    if not len(doubtful):
        return None
    words, scenes = asked.words[doubtful], Objects(*(field[doubtful] for field in asked.objects))
    words = words[:, : int((words != PAD).sum(-1).max())]
    programs, scores = _searched(
        model, weight, Batch(words=words, answers=asked.answers[doubtful], objects=scenes), _WIDTH
    )
    places = scores.softmax(-1).nan_to_num() > _NEGLIGIBLE
    if not places.any():
        return None
    return Beams(words[places.nonzero()[:, 0]], programs[places], places[places.any(-1)], scale)


def _searched(
    model: CBNSModel, weight: Tensor, asked: Batch, width: int
) -> tuple[Int[Tensor, "questions width steps"], Float[Tensor, "questions width"]]:
    """Candidates, and log p(program, answer | question, scene)."""
    assert asked.words is not None
    with _without_dropout(model.parser):
        programs, scores = beam_search(model.parser, asked.words, weight, width)
    right = gives_answer(model.domain, programs.transpose(0, 1), asked).T
    return programs, scores.masked_fill(~right, -torch.inf)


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
