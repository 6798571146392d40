"""Answers questions by running the model under draws from the guide, one bounded batch at a time."""

import math
import reprlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pyro
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED, Question, Split, rows_by_image
from cbns.domains.data.text import Words
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.guides.model_guides import RandomLayers
from cbns.inference.predictive.batches import QuestionBatch, in_batches, progress_bar, shards
from cbns.inference.predictive.beam_search import beam_search
from cbns.inference.predictive.prediction import Prediction, answer_probabilities, confidence
from cbns.inference.predictive.reasons import Reasons
from cbns.inference.randomness import KeyedNoise, seeded
from cbns.models.bayesian import PARTS, QuestionAnswering
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parts import IMAGINARY_DRAWS, LOW_P_VALID

MAX_DRAWS = 100_000
BEAM_WIDTH = 3
DRAWS_AT_ONCE = 200
_RUNS_AT_ONCE = 20_000  # draws times questions
_BEAM_DRAWS, _BEAM_QUESTIONS = 16, 256
MOST_UNEXPRESSED = 0.25  # of the draws
_TRACE = 0.01  # of a draw: an answer with less is not listed

Programs = Int[Tensor, "... draws questions steps"]
Weights = Float[Tensor, "draws 1 outputs inputs"]
Model = TypeVar("Model", bound=QuestionAnswering)


@dataclass(frozen=True)
class PosteriorPredictive(ABC, Generic[Model]):
    model: Model
    guide: RandomLayers
    draws: int = 100
    seed: int = 0
    source: Callable[[str, int], Tensor] | None = field(default=None, kw_only=True)
    imaginary_draws: float = field(default=IMAGINARY_DRAWS, kw_only=True)
    least_p_valid: float = field(default=LOW_P_VALID, kw_only=True)
    _last_weights: dict[int, dict[str, Tensor]] = field(default_factory=dict, init=False, repr=False)
    _misfit: ClassVar[str]  # what it means that few draws are valid

    def __post_init__(self) -> None:
        if not 1 <= self.draws <= MAX_DRAWS:
            raise InputError(f"draws must be from 1 to {MAX_DRAWS:,}, not {self.draws}")

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def predict(self, split: Split, gold_scenes: bool) -> Iterator[Prediction]:
        """One prediction for each question, in order."""
        with progress_bar("predicting", split) as progress:
            for shard in shards(split):
                yield from self.predict_shard(shard, gold_scenes, progress.update)

    def predict_shard(
        self, shard: Split, gold_scenes: bool, advance: Callable[[int], object] = int
    ) -> Iterator[Prediction]:
        """Its questions are answered image by image, and given out as soon as their turn has come."""
        order, ready, turn = [row for rows in rows_by_image(shard) for row in rows], {}, 0
        waiting = iter(order)
        for evidence in in_batches(shard[order], gold_scenes, self._batch_size(1)):
            answered = iter(self._answered(evidence) if evidence.usable else ())
            unusable = [
                question.words for question in evidence.questions if question.image in evidence.faults
            ]
            programs = iter(self._programs_alone(unusable) if unusable else ())
            for question in evidence.questions:
                fault = evidence.faults.get(question.image)
                ready[next(waiting)] = (
                    next(answered) if fault is None else _unanswered(question, fault, next(programs))
                )
            advance(len(evidence.questions))
            while turn in ready:
                yield ready.pop(turn)
                turn += 1

    def _programs_alone(self, questions: Sequence[Words]) -> list[Program]:
        return [beam[0][0] for beam in self.parse(questions)]

    def parses(self, words: Int[Tensor, "questions words"], weights: Weights) -> SequenceDistribution:
        return SequenceDistribution(self.model.parser, words, weights)

    def batches(
        self, split: Split, gold_scenes: bool, runs: int, title: str
    ) -> Iterator[tuple[QuestionBatch, Batch]]:
        """Of a split whose questions are all usable, and small enough for so many `runs` of each draw."""
        with progress_bar(title, split) as progress:
            for evidence in in_batches(split, gold_scenes, self._batch_size(runs)):
                if evidence.faults:
                    raise InputError(next(iter(evidence.faults.values())))
                yield evidence, self._batch(evidence)
                progress.update(len(evidence.questions))

    def _batch_size(self, runs: int) -> int:
        return max(self.runs_at_once // max(min(self.draws, DRAWS_AT_ONCE), 50) // runs, 1)

    @abstractmethod
    def outcomes(self, batch: Batch, programs: Programs, weights: Weights) -> Float[Tensor, "... outcomes"]:
        """p(answer | program, image, perception's weights), and last the chance that the program fails."""

    @abstractmethod
    def simulate(self, batch: Batch, programs: Programs, weights: Weights) -> tuple[Tensor, Tensor | None]:
        """For each draw and question, a random answer, and the number of objects in the scene behind it."""

    def _run(self, batch: Batch, programs: Programs, weights: Weights, draw: bool = False) -> dict[str, Any]:
        """Unless `draw`, an answer is observed to be unknown, so that no scene and no answer is drawn."""
        given = programs.flatten(0, -3)[0]
        unknown = None if draw else torch.full_like(given[:, 0], UNLABELLED)
        batch = replace(batch, words=None, programs=given, answers=unknown, weights={"perception": weights})
        trace = poutine.trace(poutine.condition(self.model, {"program": programs})).get_trace(batch)
        return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}

    def drawing_from(self, source: Callable[[str, int], Tensor]) -> Self:
        """The same, with weights from `source(part, draws)` in place of the guide's."""
        return replace(self, source=source)

    @torch.no_grad()
    def parse(self, questions: Sequence[Words], width: int = BEAM_WIDTH) -> list[list[tuple[Program, float]]]:
        """Each question's likeliest programs, with their probabilities."""
        with seeded(self.device, self.seed, "beam"):
            weights = self.guide.sample("parser", _BEAM_DRAWS)
        distinct, found = list(dict.fromkeys(questions)), {}
        for start in range(0, len(distinct), _BEAM_QUESTIONS):
            some = distinct[start : start + _BEAM_QUESTIONS]
            words = self.model.parser.vocabulary.encode(some).to(self.device)
            programs, log_probs = beam_search(self.model.parser, words, weights, width)
            for question, beam, scores in zip(some, programs.cpu(), log_probs.tolist(), strict=True):
                found[question] = [
                    (self.model.domain.decode(ids), math.exp(score))
                    for ids, score in zip(beam, scores, strict=True)
                    if math.isfinite(score)
                ]
        return [found[question] for question in questions]

    def weight_sizes(self, gold_scenes: bool) -> dict[str, Float[np.ndarray, "draws"]]:
        """By site, the root mean square of each draw that `predict` uses."""
        sizes = defaultdict(list)
        for chunk in self.chunks:
            for part in PARTS[: 1 if gold_scenes else None]:
                sizes[f"{part}.weight"].append(self.weights(chunk)[part].flatten(1).square().mean(1).sqrt())
        return {site: torch.cat(parts).cpu().numpy() for site, parts in sizes.items()}

    @property
    def chunks(self) -> range:
        return range(-(-self.draws // DRAWS_AT_ONCE))

    def weights(self, chunk: int) -> dict[str, Float[Tensor, "draws 1 outputs inputs"]]:
        """By part. Seeded by the chunk alone, so that every batch meets the same weights."""
        if chunk not in self._last_weights:
            self._last_weights.clear()
            draws = min(self.draws - chunk * DRAWS_AT_ONCE, DRAWS_AT_ONCE)
            with seeded(self.device, self.seed, chunk):
                self._last_weights[chunk] = {
                    part: (self.source or self.guide.sample)(part, draws)[:, None] for part in PARTS
                }
        return self._last_weights[chunk]

    def _draws(self, batch: Batch) -> pyro.plate:
        assert batch.weights is not None
        return pyro.plate("draws", len(batch.weights["parser"]), dim=-2, device=self.device)

    @property
    def runs_at_once(self) -> int:
        return _RUNS_AT_ONCE

    def _batch(self, evidence: QuestionBatch) -> Batch:
        words = self.model.parser.vocabulary.encode([question.words for question in evidence.usable])
        return replace(evidence.batch(self.model.domain), words=words).to(self.device)

    def _noise(self, keys: Mapping[str, Sequence[object]], chunk: int) -> KeyedNoise:
        return KeyedNoise(
            {p: [(self.seed, chunk, key) for key in own] for p, own in keys.items()}, self.device
        )

    @abstractmethod
    def _answered(self, evidence: QuestionBatch) -> list[Prediction]:
        """One for each usable question."""

    def _doubts(self) -> list[str]:
        """Reasons to abstain on every question."""
        return []

    def _prediction(
        self,
        question: Question,
        draws: np.ndarray,
        counts: np.ndarray,
        best: int,
        reasons: Reasons,
        strange: str | None = None,
        unexpressed: float = 0.0,
    ) -> Prediction:
        """`counts` says how many of the valid draws gave each answer, or are expected to.

        `strange` says what is wrong with the image. `unexpressed` is the share of the draws whose program
        says that no operation fits, or 1 if the wording does. Unlike other failures, that leaves the question
        itself in doubt.
        """
        answers, doubts = self.model.domain.answers, [*self._doubts(), *filter(None, [strange])]
        probabilities, p_valid = (
            answer_probabilities(counts, self.imaginary_draws).tolist(),
            round(counts.sum()) / self.draws,
        )
        if unresolved := self.model.parser.vocabulary.unresolved(question.words):
            doubts.append(f"the parser does not know {', '.join(map(reprlib.repr, unresolved))}")
        guessing = bool(doubts) or unexpressed > MOST_UNEXPRESSED
        if unexpressed > MOST_UNEXPRESSED:
            doubts.append("the question asks for something that no operation can express")
        elif p_valid < self.least_p_valid:
            doubts.append(f"{self._misfit} ({reasons.failure()})")
        return Prediction(
            question_index=question.index,
            question=question.text,
            image=question.image,
            answer=answers[best],
            confidence=confidence(probabilities[best], p_valid, guessing, self.least_p_valid)
            * (1 - unexpressed),
            p_valid=p_valid,
            abstain=bool(doubts),
            reason="; ".join(doubts) or None,
            program=str(reasons.program),
            probabilities={
                answers[i]: probabilities[i]
                for i in np.argsort(-counts, stable=True)
                if counts[i] > _TRACE or (i == best and counts.any())
            },
            steps=reasons.steps,
            objects=reasons.objects,
            draws=draws,
        )

    def _centres(
        self, evidence: QuestionBatch, seen: Float[Tensor, "... slots 2"]
    ) -> Float[Tensor, "images slots 2"]:
        """From the pixels that perception sees to those of each image as it was given."""
        sizes = torch.tensor([picture.source_size for picture in evidence.pictures.values()])
        return seen * (sizes / torch.tensor(self.model.domain.layout.image_size))[:, None]


def cell_centres(size: tuple[int, int], image_size: tuple[int, int]) -> Float[Tensor, "cells 2"]:
    """In pixels and in reading order, for a map of `size` rows and columns."""
    cells = torch.cartesian_prod(*map(torch.arange, size)).flip(-1)
    return (cells + 0.5) * (torch.tensor(image_size) / torch.tensor(size[::-1]))


def _unanswered(question: Question, reason: str, program: Program) -> Prediction:
    return Prediction(
        question_index=question.index,
        question=question.text,
        image=question.image,
        answer=None,
        confidence=0.0,
        p_valid=None,
        abstain=True,
        reason=reason,
        program=str(program),
    )
