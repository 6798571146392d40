"""The parser learns from questions that have only an answer: by a sum over the beam, or by REINFORCE."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cbns.domains.augment.questions import Pair
from cbns.domains.data.batch import Batch, Beams, Objects
from cbns.domains.data.splits import Question
from cbns.domains.data.vocabulary import PAD
from cbns.guides.model_guides import RandomLayers
from cbns.inference.predictive.beam_search import beam_search
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.stages.minibatches import random_rows
from cbns.models.cbns import CBNSModel
from cbns.models.parser_losses import gives_answer
from cbns.models.parsers.sequences import without_dropout

_WIDTH = 8  # of the beam
_MOST_SEARCHED = 12  # questions in a step
_SURE = math.log(0.9)
_CONFIRMED = 1000  # the most questions
_NEGLIGIBLE = 0.01  # of a question's sum
_TRIED, _LEARNED = 64, 0.9  # a word's questions, and the share of them that must give their answers


@dataclass(frozen=True)
class AnsweredQuestions:
    questions: Sequence[Question]
    scene_of: dict[str, int]
    scenes: Objects

    def batch(self, model: CBNSModel, rng: np.random.Generator, size: int, repeats: int = 1) -> Batch:
        rows = np.repeat(random_rows(rng, len(self.questions), size), repeats)
        return self._batch_of(model, [self.questions[row] for row in rows])

    @torch.no_grad()
    def confirmed(self, predictive: CBNSPredictive) -> list[Pair]:
        """Some questions with their likeliest programs, where those give every answer that is tried."""
        model, rows = predictive.model, random_rows(np.random.default_rng(0), len(self.questions), _CONFIRMED)
        asked = [self.questions[row] for row in rows]
        programs = [beam[0][0] for beam in predictive.parse([question.words for question in asked], 1)]
        batch, encoded = self._batch_of(model, asked).to(model.device), model.domain.encode(programs)
        right = gives_answer(model.domain, encoded.to(model.device), batch).tolist()
        pairs = [Pair(question.words, program) for question, program in zip(asked, programs, strict=True)]
        refuted = {pair for pair, is_right in zip(pairs, right, strict=True) if not is_right}
        return [pair for pair in dict.fromkeys(pairs) if pair not in refuted]

    def _batch_of(self, model: CBNSModel, asked: Sequence[Question]) -> Batch:
        rows = [self.scene_of[question.image] for question in asked]
        return Batch(
            words=model.vocabulary.encode([question.words for question in asked]),
            answers=torch.tensor([model.domain.answers.index(question.answer or "") for question in asked]),
            objects=Objects(*(field[rows] for field in self.scenes)),
        )

    @torch.no_grad()
    def unlearned(self, predictive: CBNSPredictive, words: Iterable[str]) -> frozenset[str]:
        """Those whose questions the parser does not answer reliably."""
        parsers = [guide.at_means("parser") for guide in predictive.guides]

        def share_right(word: str) -> float:
            with_word = replace(
                self, questions=[question for question in self.questions if word in question.words]
            )
            asked = with_word.batch(predictive.model, np.random.default_rng(0), _TRIED).to(predictive.device)
            right = [_searched(model, weight[None], asked, 1)[1].isfinite() for model, weight in parsers]
            return torch.stack(right).float().mean().item()

        return frozenset(word for word in words if share_right(word) < _LEARNED)


@torch.no_grad()
def beams_for(guide: RandomLayers, asked: Batch, scale: float) -> Beams | None:
    """Most questions have nothing left to teach, as a greedy parse is sure and gives their answer. The beam
    is searched for the others, and one is left out if no candidate gives its answer."""
    assert asked.words is not None and asked.answers is not None and asked.objects is not None
    model, mean = guide.at_means("parser")
    weight = mean[None]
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
    with without_dropout(model.parser):
        programs, scores = beam_search(model.parser, asked.words, weight, width)
    right = gives_answer(model.domain, programs.transpose(0, 1), asked).T
    return programs, scores.masked_fill(~right, -torch.inf)
