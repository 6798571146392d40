"""The one path of prediction: batch by batch, the guide is replayed through the model, and summarised."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import pyro
import torch
from jaxtyping import Float, Int
from pyro import poutine
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import one_hot
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question, Split, rows_by_image
from cbns.domains.data.text import Words
from cbns.executors.errors import InputError, first_call
from cbns.executors.programs import Program
from cbns.guides.model_guides import RandomLayers
from cbns.inference.predictive.batches import (
    QuestionBatch,
    answer_batch,
    in_batches,
    most_images,
    progress_bar,
    shards,
)
from cbns.inference.predictive.prediction import Prediction, answer_probabilities, confidence
from cbns.inference.predictive.reasons import Reasons
from cbns.inference.predictive.traces import PosteriorTrace, replayed
from cbns.inference.randomness import KeyedNoise, seeded
from cbns.models.bayesian import IMAGES, QUESTIONS, Model, weight_site
from cbns.models.parts import IMAGINARY_DRAWS, LOW_P_VALID
from cbns.models.priors import flat_prior

MAX_DRAWS = 100_000
DRAWS_AT_ONCE = 200
MOST_UNEXPRESSED = 0.25  # of the draws
_RUNS_AT_ONCE = 6400  # draws times questions
_WHOLE_UNDER_HANDLERS = 10  # times as many draws and runs as a batch otherwise has
_TRACE = 0.01  # of a draw: an answer with less is not listed
_NO_REASONS = Reasons(Program(), (), ())

AnyModel = TypeVar("AnyModel", bound=Model)


class Tally(NamedTuple):
    counts: Float[np.ndarray, "questions answers"]  # how many draws are expected to give each answer
    draws: Int[np.ndarray, "questions draws"]  # the answers that they gave


@dataclass(frozen=True)
class PosteriorPredictive(Generic[AnyModel]):
    """As it stands, for a model without programs: its `answer` site says all that there is to say."""

    model: AnyModel
    guide: RandomLayers
    draws: int = 100
    seed: int = 0
    source: Callable[[str, int], Tensor] | None = field(default=None, kw_only=True)
    imaginary_draws: float = field(default=IMAGINARY_DRAWS, kw_only=True)
    least_p_valid: float = field(default=LOW_P_VALID, kw_only=True)
    draws_at_once: int = field(default=DRAWS_AT_ONCE, kw_only=True)
    _last_weights: dict[int, dict[str, Tensor]] = field(default_factory=dict, init=False, repr=False)
    _misfit: ClassVar[str] = "the model gave no answer"  # what it means that few draws are valid

    def __post_init__(self) -> None:
        if not 1 <= self.draws <= MAX_DRAWS:
            raise InputError(f"draws must be from 1 to {MAX_DRAWS:,}, not {self.draws}")

    @property
    def device(self) -> torch.device:
        return self.model.device

    def predict(self, split: Split, gold_scenes: bool) -> Iterator[Prediction]:
        """One prediction for each question, in order."""
        predictive = self
        if am_i_wrapped():
            guide = self.guide.under_handlers()
            predictive = replace(self, model=guide.model, guide=guide)
            if self._fits_one_batch(split, gold_scenes):  # each site then comes once, with the split's rows
                whole = QuestionBatch.of(split, gold_scenes)
                yield from replace(predictive, draws_at_once=self.draws)._predictions(whole)
                return
        with progress_bar("predicting", split) as progress:
            try:
                for shard in shards(split):
                    yield from predictive.predict_shard(shard, gold_scenes, progress.update)
            except RuntimeError as error:
                if predictive is not self:
                    error.add_note("Sites come once for each batch. A trace needs fewer questions or draws.")
                raise

    def predict_shard(
        self, shard: Split, gold_scenes: bool, advance: Callable[[int], object] = int
    ) -> Iterator[Prediction]:
        """Its questions are answered image by image, and given out as soon as their turn has come."""
        order = [row for rows in rows_by_image(shard) for row in rows]
        ready = dict[int, Prediction]()
        turn = 0
        waiting = iter(order)
        for asked in in_batches(shard[order], gold_scenes, self._batch_size(1)):
            ready |= {next(waiting): prediction for prediction in self._predictions(asked)}
            advance(len(asked.questions))
            while turn in ready:
                yield ready.pop(turn)
                turn += 1

    def trace(self, asked: QuestionBatch, batch: Batch, chunk: int, **options: Any) -> PosteriorTrace:
        """One chunk of the draws. `options` go to the model."""
        keys: dict[str, Sequence] = {
            QUESTIONS: [question.words for question in asked.usable],
            IMAGES: asked.fingerprints,
        }
        seeds = {plate: [(self.seed, chunk, key) for key in rows] for plate, rows in keys.items()}
        weights = {
            weight_site(layer): self.distinct(layer, drawn) for layer, drawn in self.weights(chunk).items()
        }
        noise = KeyedNoise(seeds, self._size(chunk), self.device)
        with seeded(self.device, self.seed, chunk, "unkeyed sites"):
            return replayed(partial(self.model, **options), self.guide, batch, weights, noise)

    def summarize(self, asked: QuestionBatch, batch: Batch) -> list[Prediction]:
        """One for each usable question."""
        counts, draws = self._tally(self.trace(asked, batch, chunk) for chunk in self.chunks)
        return [
            self._prediction(question, draws[row], counts[row], int(counts[row].argmax()), _NO_REASONS)
            for row, question in enumerate(asked.usable)
        ]

    def try_out(self, answered: Sequence[Question], split: Split) -> None:
        """Before it is trained, refuses a model that could not answer."""
        with (
            poutine.block(),
            pyro.get_param_store().scope(),
            first_call("model", "It is called with a Batch, and in prediction with many draws"),
        ):
            self._predictions(QuestionBatch.of(replace(split, questions=answered[:3]), gold_scenes=False))

    def whole_batch(self, split: Split, observe: bool, gold_scenes: bool, programs: bool) -> Batch:
        """For those who run Pyro's own algorithms on the model."""
        return answer_batch(self.model, split, observe)

    def batches(
        self, split: Split, gold_scenes: bool, runs: int, title: str
    ) -> Iterator[tuple[QuestionBatch, Batch]]:
        """Of a split whose questions are all usable, and small enough for so many `runs` of each draw."""
        with progress_bar(title, split) as progress:
            for asked in in_batches(split, gold_scenes, self._batch_size(runs)):
                if asked.faults:
                    raise InputError(next(iter(asked.faults.values())))
                yield asked, self._batch(asked)
                progress.update(len(asked.questions))

    def weight_sizes(self, gold_scenes: bool) -> dict[str, Float[np.ndarray, "draws"]]:
        """By site, the root mean square of each draw that `predict` uses."""
        sizes = defaultdict(list)
        for chunk in self.chunks:
            for layer in self.layers(gold_scenes):
                sizes[weight_site(layer)].append(
                    self.weights(chunk)[layer].flatten(1).square().mean(1).sqrt()
                )
        return {site: torch.cat(parts).cpu().numpy() for site, parts in sizes.items()}

    def layers(self, gold_scenes: bool) -> list[str]:
        """The random layers that have a part in the answers."""
        return list(self.model.priors)

    @property
    def chunks(self) -> Iterable[int]:
        chunks = range(-(-self.draws // self.draws_at_once))
        return tqdm(chunks, "drawing", unit="chunk", delay=2, leave=False) if len(chunks) > 1 else chunks

    def weights(self, chunk: int) -> dict[str, Float[Tensor, "draws 1 outputs inputs"]]:
        """By layer. Seeded by the chunk alone, so that every batch meets the same weights."""
        if chunk not in self._last_weights:
            self._last_weights.clear()
            with seeded(self.device, self.seed, chunk):
                self._last_weights[chunk] = {
                    layer: (self.source or self.guide.sample)(layer, self._size(chunk))[:, None]
                    for layer in self.model.priors
                }
        return self._last_weights[chunk]

    def distinct(
        self, layer: str, weights: Float[Tensor, "draws 1 outputs inputs"]
    ) -> Float[Tensor, "_ 1 outputs inputs"]:
        """Only one of the draws, if all are the same."""
        from_guide = self.source is None or self.model.priors[layer] is flat_prior
        return weights[:1] if layer in self.guide.points and from_guide else weights

    def drawing_from(self, source: Callable[[str, int], Tensor]) -> Self:
        """The same, with weights from `source(layer, draws)` in place of the guide's."""
        return replace(self, source=source)

    @property
    def runs_at_once(self) -> int:
        return _RUNS_AT_ONCE

    def _predictions(self, asked: QuestionBatch) -> list[Prediction]:
        answered = iter(self.summarize(asked, self._batch(asked)) if asked.usable else ())
        unusable = [question.words for question in asked.questions if question.image in asked.faults]
        programs = iter(self._programs_alone(unusable) if unusable else ())
        return [
            _unanswered(question, asked.faults[question.image], next(programs))
            if question.image in asked.faults
            else next(answered)
            for question in asked.questions
        ]

    def _tally(self, traces: Iterable[PosteriorTrace]) -> Tally:
        totals, drawn, answers = 0, [], len(self.model.domain.answers)
        for trace in traces:
            totals = totals + answer_chances(trace, answers).double().sum(0).cpu().numpy()
            drawn.append(trace["answer"].cpu())
        return Tally(
            np.asarray(totals)[:, :answers], torch.cat(drawn).T.numpy().astype(np.min_scalar_type(answers))
        )

    def _programs_alone(self, questions: Sequence[Words]) -> list[Program]:
        return [Program()] * len(questions)

    def _size(self, chunk: int) -> int:
        return min(self.draws - chunk * self.draws_at_once, self.draws_at_once)

    def _batch_size(self, runs: int) -> int:
        return max(self.runs_at_once // max(min(self.draws, DRAWS_AT_ONCE), 50) // runs, 1)

    def _fits_one_batch(self, split: Split, gold_scenes: bool) -> bool:
        few_draws = self.draws <= _WHOLE_UNDER_HANDLERS * DRAWS_AT_ONCE
        few_runs = max(self.draws, 50) * len(split) <= _WHOLE_UNDER_HANDLERS * self.runs_at_once
        return (
            few_draws
            and few_runs
            and (gold_scenes or len({q.image for q in split}) <= most_images(split.domain))
        )

    def _batch(self, asked: QuestionBatch) -> Batch:
        return asked.batch(self.model.domain, self.model.vocabulary).to(self.device)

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
        probabilities = answer_probabilities(counts, self.imaginary_draws).tolist()
        p_valid = round(counts.sum()) / self.draws
        if unresolved := self.model.vocabulary.unresolved(question.words):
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
                for i in np.argsort(-counts, kind="stable")
                if counts[i] > _TRACE or (i == best and counts.any())
            },
            steps=reasons.steps,
            objects=reasons.objects,
            draws=draws,
        )


def answer_chances(trace: PosteriorTrace, answers: int) -> Float[Tensor, "draws questions outcomes"]:
    """The `answer` site's probabilities, whose mean varies less than that of its values."""
    site = trace.sites.get("answer")
    fits = (
        site and isinstance(site["fn"], Categorical) and site["fn"].param_shape[-1] in (answers, answers + 1)
    )
    if not site or not fits or [frame.name for frame in site["cond_indep_stack"]] != [QUESTIONS]:
        came = f"{site['fn']} in the plates {[f.name for f in site['cond_indep_stack']]}" if site else "none"
        raise InputError(
            "the model must draw the site 'answer' in self.questions(batch), from a Categorical over the "
            f"domain's {answers} answers, but it drew {came}"
        )
    chances = site["fn"].probs
    if site["is_observed"]:
        return one_hot(trace["answer"], chances.shape[-1]).to(chances.dtype)
    return chances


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
