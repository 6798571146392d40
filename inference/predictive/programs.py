"""What a model with programs can be asked beside answers: parses, and the outcomes of given programs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED, Question, Split
from cbns.domains.data.text import Words
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.predictive.batches import QuestionBatch
from cbns.inference.predictive.beam_search import beam_search
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.randomness import seeded
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.program_model import PARSER, PERCEPTION, PROGRAM_LAYERS, ProgramModel

BEAM_WIDTH = 3
_RUNS_AT_ONCE = 20_000  # draws times questions
_BEAM_DRAWS, _BEAM_QUESTIONS = 16, 256

Programs = Int[Tensor, "... #draws questions steps"]
Weights = Float[Tensor, "#draws 1 outputs inputs"]
AnyProgramModel = TypeVar("AnyProgramModel", bound=ProgramModel)


@dataclass(frozen=True)
class ProgramPredictive(PosteriorPredictive[AnyProgramModel], ABC):
    @torch.no_grad()
    def parse(self, questions: Sequence[Words], width: int = BEAM_WIDTH) -> list[list[tuple[Program, float]]]:
        """Each question's likeliest programs, with their probabilities."""
        with seeded(self.device, self.seed, "beam"):
            weights = self.guide.sample("parser", _BEAM_DRAWS)
        distinct, found = list(dict.fromkeys(questions)), {}
        for start in range(0, len(distinct), _BEAM_QUESTIONS):
            some = distinct[start : start + _BEAM_QUESTIONS]
            words = self.model.vocabulary.encode(some).to(self.device)
            programs, log_probs = beam_search(self.model.parser, words, weights, width)
            for question, beam, scores in zip(some, programs.cpu(), log_probs.tolist(), strict=True):
                found[question] = [
                    (self.model.domain.decode(ids), math.exp(score))
                    for ids, score in zip(beam, scores, strict=True)
                    if math.isfinite(score)
                ]
        return [found[question] for question in questions]

    def parses(self, words: Int[Tensor, "questions words"], weights: Weights) -> SequenceDistribution:
        return SequenceDistribution(self.model.parser, words, weights)

    @abstractmethod
    def outcomes(self, batch: Batch, programs: Programs, weights: Weights) -> Float[Tensor, "... outcomes"]:
        """p(answer | program, image, perception's weights), and last the chance that the program fails."""

    @abstractmethod
    def simulate(self, batch: Batch, programs: Programs, weights: Weights) -> tuple[Tensor, Tensor | None]:
        """For each draw and question, a random answer, and the number of objects in the scene behind it."""

    @torch.no_grad()
    def seen(self, batch: Batch) -> Batch:
        """With its images' features, so that the convolutions run only once."""
        return batch if batch.images is None else replace(batch, features=self.model.features(batch))

    def attention(self, asked: Split, program: str) -> list[Float[np.ndarray, "rows columns"] | None]:
        """On one question's image, each step's map, if the model attends to anything."""
        return []

    def try_out(self, answered: Sequence[Question], split: Split) -> None:
        """The model is ours, and a user's networks in it were tried when they were given."""

    def layers(self, gold_scenes: bool) -> list[str]:
        return [PARSER] if gold_scenes else list(PROGRAM_LAYERS)

    @property
    def runs_at_once(self) -> int:
        return _RUNS_AT_ONCE

    def _run(self, batch: Batch, programs: Programs, weights: Weights, draw: bool = False) -> dict[str, Any]:
        """Unless `draw`, an answer is observed to be unknown, so that no scene and no answer is drawn."""
        unknown = None if draw else programs.new_full(programs.shape[-2:-1], UNLABELLED)
        given = replace(batch, words=None, programs=programs, answers=unknown)
        with poutine.block():
            trace = poutine.trace(self.model.with_weights({PERCEPTION: weights}).given_programs).get_trace(
                given
            )
        return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}

    def _programs_alone(self, questions: Sequence[Words]) -> list[Program]:
        return [beam[0][0] for beam in self.parse(questions)]

    def _centres(
        self, asked: QuestionBatch, seen: Float[Tensor, "... slots 2"]
    ) -> Float[Tensor, "images slots 2"]:
        """From the pixels that perception sees to those of each image as it was given."""
        sizes = torch.tensor([picture.source_size for picture in asked.pictures.values()])
        return seen * (sizes / torch.tensor(self.model.domain.layout.image_size))[:, None]


def with_programs(predictive: PosteriorPredictive) -> ProgramPredictive:
    if not isinstance(predictive, ProgramPredictive):
        raise InputError("this method has no programs and no scenes, and this needs them")
    return predictive


def cell_centres(size: tuple[int, int], image_size: tuple[int, int]) -> Float[Tensor, "cells 2"]:
    """In pixels and in reading order, for a map of `size` rows and columns."""
    cells = torch.cartesian_prod(*map(torch.arange, size)).flip(-1)
    return (cells + 0.5) * (torch.tensor(image_size) / torch.tensor(size[::-1]))
