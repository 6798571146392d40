"""The one path of prediction: batch by batch, the guide is replayed through the model, and summarised."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import pyro
import torch
from jaxtyping import Float, Int
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import one_hot
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question, Split, rows_by_image
from cbns.domains.data.text import Words
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, first_call
from cbns.executors.programs import Program
from cbns.guides.mixture import COMPONENT, ParameterNames, draw_component
from cbns.guides.model_guides import RandomLayers
from cbns.guides.side_by_side import Layout, Sites, side_by_side
from cbns.inference.predictive.batches import (
    BATCH_PIXELS,
    Part,
    QuestionBatch,
    answer_batch,
    in_batches,
    in_order,
    most_images,
    progress_bar,
    shards,
)
from cbns.inference.predictive.chunks import DRAWS_AT_ONCE, Chunk, in_rounds
from cbns.inference.predictive.correctness import CORRECTNESS, MOST_UNEXPRESSED, Rule, Signals
from cbns.inference.predictive.prediction import Prediction, answer_probabilities
from cbns.inference.predictive.reasons import Reasons
from cbns.inference.predictive.traces import PosteriorTrace, is_shown, replayed, warn_of_idle_conditions
from cbns.inference.randomness import KeyedNoise, seeded
from cbns.models.bayesian import IMAGES, QUESTIONS, Model, is_head, weight_site
from cbns.models.parameters import with_draws
from cbns.models.parts import IMAGINARY_DRAWS, LOW_P_VALID
from cbns.models.priors import flat_prior

MAX_DRAWS = 100_000
_RUNS_AT_ONCE = 6400  # draws times questions
_WHOLE_UNDER_HANDLERS = 10  # times as many draws and runs as a batch otherwise has
_TRACE = 0.01  # of a draw: an answer with less is not listed
_LIKELY_COUNTS = 4
_NO_REASONS = Reasons(Program(), (), ())

Source = Callable[[RandomLayers, str, int], Tensor]  # so many draws of one component's layer
AnyModel = TypeVar("AnyModel", bound=Model)


class Tally(NamedTuple):
    counts: Float[np.ndarray, "questions answers"]  # how many draws are expected to give each answer
    draws: Int[np.ndarray, "questions draws"]  # the answers that they gave


@dataclass(frozen=True)
class PosteriorPredictive(Generic[AnyModel]):
    """As it stands, for a model without programs: its `answer` site says all that there is to say."""

    guides: Sequence[RandomLayers]  # one for each component
    draws: int = 100
    seed: int = 0
    source: Source | None = field(default=None, kw_only=True)
    rule: Rule = field(default=CORRECTNESS, kw_only=True)
    imaginary_draws: float = field(default=IMAGINARY_DRAWS, kw_only=True)
    least_p_valid: float = field(default=LOW_P_VALID, kw_only=True)
    draws_at_once: int = field(default=DRAWS_AT_ONCE, kw_only=True)
    views: int = field(default=1, kw_only=True)  # of each image, which the chunks take in turn
    _last_weights: dict[Chunk, dict[str, Tensor]] = field(default_factory=dict, init=False, repr=False)
    _misfit: ClassVar[str] = "the model gave no answer"  # what it means that few draws are valid

    def __post_init__(self) -> None:
        if not 1 <= self.draws <= MAX_DRAWS:
            raise InputError(f"draws must be from 1 to {MAX_DRAWS:,}, not {self.draws}")

    @property
    def guide(self) -> RandomLayers:
        """The first component's."""
        return self.guides[0]

    @property
    def model(self) -> AnyModel:
        """The first component's."""
        return self.guide.model

    @property
    def device(self) -> torch.device:
        return self.model.device

    def predict(self, split: Split, gold_scenes: bool) -> Iterator[Prediction]:
        """One prediction for each question, in order."""
        predictive = self
        if am_i_wrapped():
            predictive = self._under_handlers()
            if self._fits_one_batch(split, gold_scenes):  # each site then comes once, with the split's rows
                whole = QuestionBatch.of(split, gold_scenes)
                yield from replace(predictive, draws_at_once=self.draws)._predictions(whole)
                return
        with progress_bar("predicting", split) as progress:
            try:
                for shard in shards(split):
                    yield from in_order(predictive.predict_shard(shard, gold_scenes, progress.update))
            except RuntimeError as error:
                if predictive is not self:
                    error.add_note("Sites come once for each batch. A trace needs fewer questions or draws.")
                raise

    def predict_shard(
        self, shard: Split, gold_scenes: bool, advance: Callable[[int], object] = int, part: Part = (0, 1)
    ) -> Iterator[tuple[int, Prediction]]:
        """Its questions are answered image by image, and so come with their rows."""
        order, (own, parts) = [row for rows in rows_by_image(shard) for row in rows], part
        waiting = iter(order)
        for number, asked in enumerate(in_batches(shard[order], gold_scenes, *self.batch_limits)):
            rows = [next(waiting) for _ in asked.questions]
            if number % parts == own:
                predictions = self._predictions(asked)
                advance(len(rows))
                yield from zip(rows, predictions, strict=True)

    def traces(self, asked: QuestionBatch, batch: Batch) -> Callable[[Chunk], PosteriorTrace]:
        """Makes a chunk's trace when it is asked for, with the others of its round."""

        @lru_cache(1)
        def of_round(number: int) -> dict[Chunk, PosteriorTrace]:
            chunks, sites = self.rounds[number], set(map(weight_site, self.model.priors))
            if len(chunks) > 1 and am_i_wrapped():
                traces = self._side_by_side(asked, batch, chunks, sites)
            else:
                traces = [self._trace(asked, batch, chunk) for chunk in chunks]
            shown = [name for name, site in traces[0].sites.items() if is_shown(site, sites)]
            warn_of_idle_conditions([*shown, COMPONENT])
            return dict(zip(chunks, traces, strict=True))

        return lambda chunk: of_round(chunk.round)[chunk]

    def _trace(self, asked: QuestionBatch, batch: Batch, chunk: Chunk, **options: Any) -> PosteriorTrace:
        """`options` go to the model."""
        keys: dict[str, Sequence] = {
            QUESTIONS: [question.words for question in asked.usable],
            IMAGES: asked.fingerprints,
        }
        seeds = {plate: [(self.seed, chunk.number, key) for key in rows] for plate, rows in keys.items()}
        weights = {
            weight_site(name): self.distinct(name, drawn) for name, drawn in self.weights(chunk).items()
        }
        noise, guide = KeyedNoise(seeds, chunk.size, self.device, asked.drafts), self.guides[chunk.component]
        with seeded(self.device, self.seed, chunk.number, "unkeyed sites"):
            model = partial(guide.model, **options)
            return replayed(model, guide, batch, weights, noise, partial(self.seen, batch, chunk))

    def _side_by_side(
        self, asked: QuestionBatch, batch: Batch, chunks: Sequence[Chunk], weights: set[str]
    ) -> list[PosteriorTrace]:
        """A handler meets each site once, with the draws of all these chunks."""
        traces, sizes = list[PosteriorTrace](), [chunk.size for chunk in chunks]

        def run_all(changes: Sequence[Messenger]) -> list[Sites]:
            traces.clear()
            for chunk, changed in zip(chunks, changes, strict=True):
                with changed:
                    traces.append(self._trace(asked, batch, chunk))
            return [trace.sites for trace in traces]

        layout = Layout(torch.arange(sum(sizes), device=self.device).split(sizes), axes=2)
        side_by_side(run_all, layout, partial(is_shown, weights=weights))
        return traces

    def _under_handlers(self) -> Self:
        """With the parameters that the active handlers give, and the components that they choose."""
        values, met = dict[int, Tensor](), set[int]()

        def is_lent(site: Any) -> bool:
            return site["type"] == "param" and id(site["args"][1]) in met

        with ParameterNames(self.guides), poutine.block(hide_fn=is_lent):
            for guide in self.guides:
                values |= guide.parameter_sites()
                met.update(map(id, (*guide.parameters(), *guide.model.parameters())))
        guides = [guide.with_values(values) for guide in self.guides]
        if len(guides) > 1:
            planned = [chunk.component for chunk in self.chunks for _ in range(chunk.size)]
            usual = torch.tensor(planned, device=self.device)[:, None]
            chosen = draw_component(len(guides), self.device, usual)
            if chosen.shape != usual.shape or not torch.equal(chosen, usual):
                guides = [guides[number] for number in chosen.unique().tolist()]
        return replace(self, guides=guides)

    def summarize(self, asked: QuestionBatch, batch: Batch) -> list[Prediction]:
        """One for each usable question."""
        counts, draws = self._tally(map(self.traces(asked, batch), self.chunks))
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
                each = self.weights(chunk)[layer].flatten(1).square().mean(1).sqrt()
                sizes[weight_site(layer)].append(each.expand(chunk.size))
        return {site: torch.cat(parts).cpu().numpy() for site, parts in sizes.items()}

    def layers(self, gold_scenes: bool) -> list[str]:
        """The random layers that have a part in the answers."""
        return list(self.model.priors)

    def seen(self, batch: Batch, chunk: Chunk, values: Mapping[str, Tensor] | None = None) -> Batch:
        """With what a chunk's networks make of it before their heads. `values` are its weights, by site."""
        return batch

    @cached_property
    def rounds(self) -> list[list[Chunk]]:
        """The draws that are made together."""
        below_heads = any(not is_head(layer) and self._varies(layer) for layer in self.model.priors)
        return in_rounds(self.draws, self.draws_at_once, len(self.guides), below_heads, self.views)

    @property
    def chunks(self) -> Iterator[Chunk]:
        rounds = self.rounds
        for chunks in tqdm(rounds, "drawing", unit="round", delay=2, leave=False) if rounds[1:] else rounds:
            yield from chunks

    def weights(self, chunk: Chunk) -> dict[str, Float[Tensor, "_ 1 outputs inputs"]]:
        """By layer: a head's draws, or any other's one. Every batch meets the same ones."""
        if chunk not in self._last_weights:
            if any(other.round != chunk.round for other in self._last_weights):
                self._last_weights.clear()
            guide, source = self.guides[chunk.component], self.source or RandomLayers.sample
            with seeded(self.device, self.seed, chunk.number):
                self._last_weights[chunk] = {
                    layer: source(guide, layer, chunk.size if is_head(layer) else 1)[:, None]
                    for layer in self.model.priors
                }
        return self._last_weights[chunk]

    def model_of(self, chunk: Chunk, values: Mapping[str, Tensor] | None = None) -> AnyModel:
        """Its component's, with the chunk's draw of each layer below the heads, or those among `values`."""
        model = self.guides[chunk.component].model
        return with_draws(model, lambda mark: (values or self.weights(chunk)).get(mark.layer))

    def only(self, component: int) -> Self:
        return replace(self, guides=[self.guides[component]])

    def _varies(self, layer: str) -> bool:
        from_guide = self.source is None or self.model.priors[layer] is flat_prior
        return not (layer in self.guide.points and from_guide)

    def distinct(
        self, layer: str, weights: Float[Tensor, "draws 1 outputs inputs"]
    ) -> Float[Tensor, "_ 1 outputs inputs"]:
        """Only one of the draws, if all are the same."""
        return weights if self._varies(layer) else weights[:1]

    @property
    def runs_at_once(self) -> int:
        return _RUNS_AT_ONCE

    @property
    def batch_limits(self) -> tuple[int, int]:
        """The most questions and pixels that `predict` takes at once."""
        return self._batch_size(1), BATCH_PIXELS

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
        more: Sequence[str] = (),
        **spreads: float,
    ) -> Prediction:
        """`counts` says how many of the valid draws gave each answer, or are expected to.

        `strange` says what is wrong with the image. `unexpressed` is the share of the draws whose program
        says that no operation fits. Unlike other failures, that leaves the question itself in doubt.
        `more` are the method's further reasons to abstain, and `spreads` its further `Signals`.
        """
        answers, doubts = self.model.domain.answers, [*self._doubts(), *filter(None, [strange])]
        probabilities = answer_probabilities(counts, self.imaginary_draws).tolist()
        p_valid = round(counts.sum()) / self.draws
        unresolved = self.model.vocabulary.unresolved(words := question.words)
        signals = Signals(
            p_valid,
            len(unresolved) / max(len(words), 1),
            unexpressed,
            bool(doubts),
            single_fit=not self.guides[1:],
            unlike_words=self.model.vocabulary.unlikeness(words),
            chance=1 / _alternatives(self.model.domain, answers[best]),
            **spreads,
        )
        if unresolved:
            doubts.append(f"the parser does not know {', '.join(map(reprlib.repr, unresolved))}")
        if unexpressed > MOST_UNEXPRESSED:
            doubts.append("the question asks for something that no operation can express")
        elif p_valid < self.least_p_valid:
            doubts.append(f"{self._misfit} ({reasons.failure()})")
        doubts += more
        listed = {*(counts > _TRACE).nonzero()[0].tolist(), *[int(best)] * bool(counts.any())}
        return Prediction(
            question_index=question.index,
            question=question.text,
            image=question.image,
            answer=answers[best],
            confidence=self.rule(probabilities[best], signals),
            p_valid=p_valid,
            abstain=bool(doubts),
            reason="; ".join(doubts) or None,
            program=str(reasons.program),
            probabilities={
                answers[i]: probabilities[i] for i in sorted(listed, key=lambda i: (-counts[i], i))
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


def _alternatives(domain: Domain, answer: str) -> int:
    """How many answers of its type are likely. Most counts are among the first few."""
    attribute = domain.attribute_of.get(answer)
    return len(domain.attributes[attribute]) if attribute else _LIKELY_COUNTS if answer.isdigit() else 2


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
