"""What a model with programs can be asked beside answers: parses, and the outcomes of given programs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from pyro import poutine
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED, Question, Split
from cbns.domains.data.text import Words
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.predictive.batches import QuestionBatch
from cbns.inference.predictive.beam_search import beam_search, under_each_draw
from cbns.inference.predictive.chunks import Chunk, in_rounds
from cbns.inference.predictive.posterior import MAX_DRAWS, PosteriorPredictive
from cbns.inference.randomness import seeded
from cbns.models.bayesian import is_head
from cbns.models.parsers.guessing import guessed
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.program_model import PARSER, PERCEPTION, ProgramModel

BEAM_WIDTH = 3
_RUNS_AT_ONCE = 20_000  # draws times questions
_BEAM_DRAWS, _BEAM_QUESTIONS = 16, 256

Programs = Int[Tensor, "... #draws questions steps"]
Weights = Float[Tensor, "#draws 1 outputs inputs"]
AnyProgramModel = TypeVar("AnyProgramModel", bound=ProgramModel)


class Simulated(NamedTuple):
    answers: Int[Tensor, "draws questions"]
    objects: Int[Tensor, "draws questions"] | None  # their number, if the model can say
    values: Int[Tensor, "draws questions slots attributes"] | None = None  # -1 in an empty slot


class Member(NamedTuple):
    """One network of the posterior, in its model, with draws of its head."""

    model: Any
    weights: Float[Tensor, "draws hidden inputs"]


@dataclass(frozen=True)
class ProgramPredictive(PosteriorPredictive[AnyProgramModel], ABC):
    _last_images: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @torch.no_grad()
    def parse(self, questions: Sequence[Words], width: int = BEAM_WIDTH) -> list[list[tuple[Program, float]]]:
        """Each question's likeliest programs, with their probabilities."""
        found, parsers = {}, self.members(PARSER, _BEAM_DRAWS, "beam")
        for some, words in self._distinct(questions):
            programs, log_probs = shared_beam(parsers, words, width)
            for question, beam, scores in zip(some, programs.cpu(), log_probs.tolist(), strict=True):
                found[question] = [
                    (self.model.domain.decode(ids), math.exp(score))
                    for ids, score in zip(beam, scores, strict=True)
                    if math.isfinite(score)
                ]
        return [found[question] for question in questions]

    def members(self, network: str, draws: int, *key: str) -> list[Member]:
        """So many draws of one network, whatever `draws` the predictions have."""
        guides = list({getattr(guide.model, network): guide for guide in self.guides}.values())
        inner = [layer for layer in self.guide.layers_of(network) if not is_head(layer)]
        [chunks] = in_rounds(max(draws, len(guides)), MAX_DRAWS, len(guides), any(map(self._varies, inner)))
        found = []
        for chunk in chunks:
            guide = guides[chunk.component]
            with seeded(self.device, self.seed, *key, *[chunk.number] * bool(chunk.number)):
                weights = guide.sample(network, chunk.size)
                found.append(
                    Member(guide.model.with_weights({n: guide.sample(n, 1) for n in inner}), weights)
                )
        return found

    @abstractmethod
    def outcomes(
        self, model: AnyProgramModel, batch: Batch, programs: Programs, weights: Weights
    ) -> Float[Tensor, "... outcomes"]:
        """p(answer | program, image, perception's weights), and last the chance that the program fails."""

    @abstractmethod
    def simulate(
        self, model: AnyProgramModel, batch: Batch, programs: Programs, weights: Weights
    ) -> Simulated:
        """For each draw and question, a random answer, with the scene behind it."""

    @torch.no_grad()
    def seen(self, batch: Batch, chunk: Chunk, values: Mapping[str, Tensor] | None = None) -> Batch:
        """The convolutions run once for all the chunks that have the same ones."""
        if batch.images is None:
            return batch
        if not all(map(self.model.follows_features, self.guide.layers_of(PERCEPTION))):
            kept, key, model = self._of_chunk(batch, chunk), "features", self.model_of(chunk, values)
        else:
            model = self.guides[chunk.component].model
            kept, key = self._of_images(batch), getattr(model, "screen", None) or model.perception
        if key not in kept:
            kept[key] = model.features(batch)
        return replace(batch, features=kept[key])

    def _of_images(self, batch: Batch) -> dict[Hashable, Any]:
        """A place for what is made of the images alone. It is emptied when a batch has other images."""
        seen = batch.images, batch.sizes
        if not all(map(_same, seen, self._last_images.get("seen", (None, None)))):
            self._last_images.clear()
        self._last_images["seen"] = seen
        return self._last_images

    def _of_chunk(self, batch: Batch, chunk: Chunk) -> dict[Hashable, Any]:
        """Likewise, for what a chunk's draws make of them. Nothing is kept that a handler may change."""
        if batch.images is None or chunk.round or am_i_wrapped():
            return {}
        return self._of_images(batch).setdefault(chunk, {})

    def attention(self, asked: Split, program: str) -> list[Float[np.ndarray, "rows columns"] | None]:
        """On one question's image, each step's map, if the model attends to anything."""
        return []

    def try_out(self, answered: Sequence[Question], split: Split) -> None:
        """The model is ours, and a user's networks in it were tried when they were given."""

    def layers(self, gold_scenes: bool) -> list[str]:
        return self.guide.layers_of(PARSER) if gold_scenes else list(self.model.priors)

    @property
    def runs_at_once(self) -> int:
        return _RUNS_AT_ONCE

    @staticmethod
    def _run(
        model: ProgramModel, batch: Batch, programs: Programs, weights: Weights, draw: bool = False
    ) -> dict[str, Any]:
        """Unless `draw`, an answer is observed to be unknown, so that no scene and no answer is drawn."""
        unknown = None if draw else programs.new_full(programs.shape[-2:-1], UNLABELLED)
        given = replace(batch, words=None, programs=programs, answers=unknown)
        with poutine.block():
            trace = poutine.trace(model.with_weights({PERCEPTION: weights}).given_programs).get_trace(given)
        return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}

    @torch.no_grad()
    def _programs_alone(self, questions: Sequence[Words]) -> list[Program]:
        """The first of each beam. A program with most of the probability is that, and needs no search."""
        found, parsers = dict[Words, Program](), self.members(PARSER, _BEAM_DRAWS, "beam")
        for some, words in self._distinct(questions):
            programs, chances = greedy_programs(parsers, words)
            rows = zip(some, programs.cpu(), (chances > 0.5).tolist(), strict=True)
            found |= {question: self.model.domain.decode(ids) for question, ids, most in rows if most}
        if doubtful := [question for question in questions if question not in found]:
            found |= {one: beam[0][0] for one, beam in zip(doubtful, self.parse(doubtful), strict=True)}
        return [found[question] for question in questions]

    def _distinct(
        self, questions: Sequence[Words]
    ) -> Iterator[tuple[list[Words], Int[Tensor, "some words"]]]:
        distinct = list(dict.fromkeys(questions))
        for start in range(0, len(distinct), _BEAM_QUESTIONS):
            some = distinct[start : start + _BEAM_QUESTIONS]
            yield some, self.model.vocabulary.encode(some).to(self.device)

    def _centres(
        self, asked: QuestionBatch, seen: Float[Tensor, "... slots 2"]
    ) -> Float[Tensor, "images slots 2"]:
        """From the pixels that perception sees to those of each image as it was given."""
        sizes = torch.tensor([picture.source_size for picture in asked.pictures.values()])
        return seen * (sizes / torch.tensor(self.model.domain.layout.image_size))[:, None]


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and torch.equal(one, other))


def greedy_programs(
    parsers: Sequence[Member], words: Int[Tensor, "questions words"]
) -> tuple[Int[Tensor, "questions steps"], Float[Tensor, "questions"]]:
    """The first parser's likeliest token at each step, and those programs' probabilities under them all."""
    (first, weights), *others = parsers
    read = [guessed(first.parser, words, weights.mean(0))]
    programs = read[0].sequences(len(words), first.parser.grammar.max_steps)
    read += [SequenceDistribution(model.parser, words, some[0]).written(programs) for model, some in others]
    each = [
        under_each_draw(model.parser, some, written.choices(), len(words), torch.float32)
        for (model, some), written in zip(parsers, read, strict=True)
    ]
    return programs, torch.cat(each).exp().mean(0)


def shared_beam(
    parsers: Sequence[Member], words: Int[Tensor, "questions words"], width: int
) -> tuple[Int[Tensor, "questions width steps"], Float[Tensor, "questions width"]]:
    """As `beam_search`. Each parser proposes its own beam, and all of them score every proposal."""
    beams = [beam_search(model.parser, words, weights, width) for model, weights in parsers]
    if len(beams) == 1:
        return beams[0]
    programs, scores = (torch.cat(column, 1) for column in zip(*beams, strict=True))
    repeated = (
        ((programs[:, :, None] == programs[:, None]).all(-1) & scores.isfinite()[:, None]).tril(-1).any(-1)
    )
    proposed = scores.isfinite() & ~repeated
    each = torch.cat([beam_log_probs(*parser, words, programs, proposed) for parser in parsers])
    scores, best = (each.logsumexp(0) - math.log(len(each))).topk(width)
    return programs.take_along_dim(best[..., None], 1), scores.float()


def beam_log_probs(
    model: ProgramModel,
    weights: Float[Tensor, "draws hidden inputs"],
    words: Int[Tensor, "questions words"],
    programs: Int[Tensor, "questions width steps"],
    present: Bool[Tensor, "questions width"],
) -> Float[Tensor, "draws questions width"]:
    """Of each candidate under each draw."""
    parses = SequenceDistribution(model.parser, words[present.nonzero()[:, 0]], weights[0])
    each = under_each_draw(model.parser, weights, parses.written(programs[present]), len(parses.words))
    return each.new_full((len(each), *present.shape), -torch.inf).masked_scatter_(present, each)


def program_spread(programs: Int[Tensor, "draws questions"]) -> Float[np.ndarray, "questions"]:
    """The share of the draws that lack the commonest program. `programs` are their `program_keys`."""
    return (programs != programs.mode(0).values).double().mean(0).cpu().numpy()


def program_keys(programs: Int[Tensor, "... steps"]) -> Int[Tensor, "..."]:
    """A hash, so that programs of several chunks can be compared."""
    factors = np.random.default_rng(0).integers(2**40, size=programs.shape[-1])
    return (programs * torch.from_numpy(factors).to(programs.device)).sum(-1)


def with_programs(predictive: PosteriorPredictive) -> ProgramPredictive:
    if not isinstance(predictive, ProgramPredictive):
        raise InputError("this method has no programs and no scenes, and this needs them")
    return predictive


def cell_centres(size: tuple[int, int], image_size: tuple[int, int]) -> Float[Tensor, "cells 2"]:
    """In pixels and in reading order, for a map of `size` rows and columns."""
    cells = torch.cartesian_prod(*map(torch.arange, size)).flip(-1)
    return (cells + 0.5) * (torch.tensor(image_size) / torch.tensor(size[::-1]))
