"""CBNS's answers: each draw has its own weights, program and scene, and the valid ones vote."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.text import Words
from cbns.executors.bitmask import DrawnRuns
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError
from cbns.executors.interpreter import Execution
from cbns.executors.scenes import Scene
from cbns.inference.predictive import paper_scores
from cbns.inference.predictive.batches import QuestionBatch, answer_batch, batch_with_labels
from cbns.inference.predictive.checking import Checked, checked
from cbns.inference.predictive.chunks import Chunk
from cbns.inference.predictive.correctness import MOST_UNEXPRESSED
from cbns.inference.predictive.drawn import Drawn, clearest_objects, unknown_slots
from cbns.inference.predictive.narrow_language import asks_for_difference, counts_one
from cbns.inference.predictive.novelty import NoveltyDetector
from cbns.inference.predictive.paper_scores import (
    Candidate,
    ScoredScenes,
    decide,
    likeliest_scenes,
    program_scores,
    ranked_beams,
)
from cbns.inference.predictive.prediction import PaperScores, Prediction
from cbns.inference.predictive.programs import (
    Member,
    ProgramPredictive,
    Programs,
    Simulated,
    Weights,
    cell_centres,
    program_keys,
    program_spread,
)
from cbns.inference.predictive.reasons import Reasons, typical_draws
from cbns.inference.predictive.traces import PosteriorTrace
from cbns.models.bayesian import IMAGES, weight_site
from cbns.models.cbns import CBNSModel
from cbns.models.perception.scenes import UNKNOWN_KIND
from cbns.models.perception.slots import DetectedSlots
from cbns.models.program_model import PARSER, PERCEPTION

PAPER_DRAWS = 16  # the paper's M
_MOST_DISSENT = 0.1  # of the draws, for an answer that does not depend on an unknown object
_CLEAR_OBJECT = 2 / 3  # photographs have none so clear, and even a very blurred scene has one
_UNKNOWN_OBJECT = "the answer depends on an object of no known kind"
_NO_KNOWN_OBJECT = (
    "the image is unlike the model's own: no object in it is clearly of a known kind "
    "(for a photograph, use --model photos)"
)
_DIGITS = 5  # any more would show the rounding errors that depend on a question's batch

SlotScores = Callable[[int], dict[str, float]]  # by attribute


class Vote(NamedTuple):
    counts: Float[np.ndarray, "questions answers"]  # of the valid draws
    guessed: Float[np.ndarray, "questions answers"]  # of all the draws
    weights: Float[np.ndarray, "draws questions"]
    best: Int[np.ndarray, "questions"]
    fails: Bool[np.ndarray, "questions"]  # whether the reasons are to show a draw that failed
    unexpressed: Float[np.ndarray, "questions"]  # the share of the draws whose program says so
    check: Checked | None
    said: Float[np.ndarray, "questions answers"] | None = None  # a speaker's probabilities, if there is one


class Shown(NamedTuple):
    reasons: list[Reasons]
    scores: list[tuple[float, SlotScores]]  # Eq. 10 of the program, and Eq. 12
    first_scenes: ScoredScenes


@dataclass(frozen=True)
class CBNSPredictive(ProgramPredictive[CBNSModel]):
    perception_share: float = paper_scores.EVEN_SHARE
    novelty: NoveltyDetector | None = None
    never_empty: bool = False  # as its training scenes were
    _paper_draws: dict[str, list[Member]] = field(default_factory=dict, init=False, repr=False)
    _misfit = "the question does not fit the image"

    def paper_draws(self, network: str) -> list[Member]:
        """Those behind the paper's scores. They are as many whatever `draws` is."""
        if network not in self._paper_draws:
            varies = any(map(self._varies, self.guide.layers_of(network)))
            self._paper_draws[network] = self.members(network, PAPER_DRAWS if varies else 1, "paper", network)
        return self._paper_draws[network]

    def beams(self, questions: Sequence[Words]) -> list[list[Candidate]]:
        return ranked_beams(self.paper_draws(PARSER), questions)

    def scored_scenes(self, batch: Batch, chunk: Chunk, trace: PosteriorTrace | None = None) -> ScoredScenes:
        """As one chunk's network sees them, whose slots are its own. A gold scene's scores are all 1."""
        if batch.objects is not None:
            return ScoredScenes(batch.objects, torch.ones_like(batch.objects.attributes, dtype=torch.float64))
        weights = torch.cat(
            [one.weights for one in self._components[chunk.component].paper_draws(PERCEPTION)]
        )
        if trace is None:
            return likeliest_scenes(self.model_of(chunk), weights, self.seen(batch, chunk).features)
        model, given = self._as_traced(chunk, trace, PERCEPTION)
        conditioned = weight_site(PERCEPTION) in trace.conditioned
        return likeliest_scenes(model, given if conditioned else weights, trace.batch.features)

    @property
    def batch_limits(self) -> tuple[int, int]:
        """Each batch has a fixed cost, and the built-in detector takes only a few of its images at a time."""
        questions, pixels = super().batch_limits
        small = isinstance(getattr(self.model.perception, "slots", None), DetectedSlots)
        return (
            (2 * questions, 5 * pixels // 2) if small and self.device.type == "cpu" else (questions, pixels)
        )

    @cached_property
    def _components(self) -> list["CBNSPredictive"]:
        return [self.only(number) for number in range(len(self.guides))]

    def _as_traced(self, chunk: Chunk, trace: PosteriorTrace, network: str) -> Member:
        """With the weights that a handler may have set."""
        values = {name: site["value"] for name, site in trace.sites.items()}
        weight = values[weight_site(network)]
        return Member(self.model_of(chunk, values), weight.reshape(-1, *weight.shape[-2:])[:PAPER_DRAWS])

    def _trace(self, asked: QuestionBatch, batch: Batch, chunk: Chunk, **options: Any) -> PosteriorTrace:
        """With the bit-mask executor in the model, and what that executor did."""
        runs, kept = [], self._of_chunk(batch, chunk)
        scenes, sites = kept.get("scenes", (None, {}))

        def on_bit_masks(domain: Domain, programs: Tensor, scene: Scene, image_of: Tensor) -> Execution:
            programs = programs.expand(chunk.size, len(image_of), -1)
            runs.append(DrawnRuns.of(domain, programs, scenes or scene, image_of))
            return runs[0].execution(domain)

        trace = super()._trace(asked, batch, chunk, executor=on_bit_masks, scene=scenes and scenes.scene)
        of_images = {
            name: site
            for name, site in trace.sites.items()
            if any(frame.name == IMAGES for frame in site["cond_indep_stack"])
        }
        kept.setdefault("scenes", (runs[0].scenes, of_images))
        return replace(trace, sites={**trace.sites, **sites}, runs=runs[0])

    def whole_batch(self, split: Split, observe: bool, gold_scenes: bool, programs: bool) -> Batch:
        if not observe:
            return answer_batch(self.model, split, False, gold_scenes)
        if not programs:
            raise InputError("CBNS's guide draws no program, so a batch that observes answers needs programs")
        reads_labels = not getattr(self.model.perception, "from_answers", False)
        return batch_with_labels(self.model, split, gold_scenes, reads_labels, self._programs_alone)

    @torch.no_grad()
    def outcomes(
        self, model: CBNSModel, batch: Batch, programs: Programs, weights: Weights
    ) -> Float[Tensor, "... outcomes"]:
        """The scene is summed out by the differentiable executor, as it is in learning from answers."""
        return self._run(model, batch, programs, weights)["answer"]["fn"].base_dist.probs

    def simulate(self, model: CBNSModel, batch: Batch, programs: Programs, weights: Weights) -> Simulated:
        sites = self._run(model, batch, programs, weights, draw=True)
        values = scene_values(model.domain, lambda name: sites[name]["value"])[..., batch.image_of, :, :]
        values = values.expand(*programs.shape[:-1], -1, -1)
        return Simulated(sites["answer"]["value"], (values[..., 0] >= 0).sum(-1), values)

    def summarize(self, asked: QuestionBatch, batch: Batch) -> list[Prediction]:
        questions, trace_of = asked.usable, self.traces(asked, batch)
        assert batch.image_of is not None and batch.words is not None
        drawn = self._drawn(trace_of)
        vote, shown = self._reasons(asked, batch, trace_of, drawn, self._vote(drawn, batch, questions))
        first = trace_of(self.rounds[0][0])
        draws = drawn.answers.T.cpu().numpy().astype(np.min_scalar_type(len(self.model.domain.answers)))
        of_programs, of_scenes = program_spread(program_keys(drawn.programs)), drawn.scene_spread()
        of_answer = vote.weights * (drawn.guesses.cpu().numpy() == vote.best)
        of_answer /= of_answer.sum(0).clip(min=np.finfo(float).tiny)
        ambiguous = (of_answer * drawn.ambiguous.cpu().numpy()).sum(0)
        if "strange" not in (kept := self._of_chunk(batch, self.rounds[0][0])):
            kept["strange"] = self._strange(batch, shown.first_scenes, first)
        strange, any_unknown = kept["strange"], drawn.any_unknown()
        frames = getattr(first.batch.features, "frames", None)
        predictions = []
        for row, (question, image) in enumerate(zip(questions, batch.image_of.tolist(), strict=True)):
            best, reasons = vote.best[row], shown.reasons[row]
            dissent = 1 - vote.counts[row, best] / self.draws
            depends = any_unknown[image] > 0.5 and dissent > _MOST_DISSENT and not strange[image]
            read = self.model.vocabulary.as_read(question.words) if vote.check else ()
            unexplained, surprise, objection = (
                vote.check.verdict(row, of_answer[:, row], read) if vote.check else (0, 0, None)
            )
            objections = [
                _UNKNOWN_OBJECT if depends else None,
                objection if vote.unexpressed[row] <= MOST_UNEXPRESSED else None,
            ]
            prediction = self._prediction(
                *(question, draws[row], vote.counts[row], best, reasons, strange[image]),
                unexpressed=float(vote.unexpressed[row]),
                more=[*filter(None, objections)],
                program_spread=float(of_programs[row]),
                scene_spread=of_scenes[image],
                guessed=float(vote.guessed[row, best]) / self.draws,
                unexplained=unexplained,
                surprise=surprise,
                ambiguous=float(ambiguous[row]),
                unknown_objects=float(any_unknown[image] * dissent),
                misframed=float(frames.doubt[image]) if frames else 0,
            )
            prediction = self._with_paper_scores(prediction, reasons, *shown.scores[row])
            predictions.append(self._finished(prediction, vote, row, asked, first))
        return predictions

    def _drawn(self, trace_of: Callable[[Chunk], PosteriorTrace]) -> Drawn:
        return Drawn.joined([Drawn.of(trace_of(chunk)) for chunk in self.chunks])

    def _vote(self, drawn: Drawn, batch: Batch, questions: Sequence[Question]) -> Vote:
        assert batch.words is not None
        domain = self.model.domain
        lost = drawn.unexpressed(domain) | counts_one(domain, drawn.programs)
        worded = [asks_for_difference(domain, question.words) for question in questions]
        unexpressed = np.maximum(lost.sum(0).cpu().numpy() / self.draws, worded)
        check = checked(self.model.checker, batch.words, drawn.programs) if self.model.checker else None
        counts, guessed, weights = drawn.votes(domain, check)
        # Where no draw ran, or valid draws tie, the failed draws' guesses decide.
        best = (counts * (self.draws + 1) + guessed).argmax(-1)
        fails = np.greater(unexpressed, MOST_UNEXPRESSED) & (lost & drawn.failed).any(0).cpu().numpy()
        fails |= counts.sum(-1) / self.draws < self.least_p_valid
        return Vote(counts, guessed, weights, best, fails, unexpressed, check)

    def _reasons(
        self,
        asked: QuestionBatch,
        batch: Batch,
        trace_of: Callable[[Chunk], PosteriorTrace],
        drawn: Drawn,
        vote: Vote,
    ) -> tuple[Vote, Shown]:
        """They come from the chunk that most often gave the answer. The paper's decision changes the vote."""
        assert batch.image_of is not None and batch.words is not None
        domain, chunks = self.model.domain, list(chain(*self.rounds))
        to_show = torch.from_numpy(np.where(vote.fails, len(domain.answers), vote.best)).to(self.device)
        wanted = drawn.answers == to_show
        eligible = (wanted | ~wanted.any(0)).split([chunk.size for chunk in chunks])
        shown_in = torch.stack([some.float().mean(0) for some in eligible]).argmax(0).tolist()
        first, reasons, scenes = trace_of(chunks[0]), dict[int, Reasons](), dict[int, ScoredScenes]()
        parses = [trace_of(chunk).sites["program"]["fn"] for chunk in self.rounds[0]]
        parsers = self.paper_draws(PARSER)
        if first.conditioned.keys() & set(map(weight_site, self.guide.layers_of(PARSER))):
            parsers = [self._as_traced(chunk, trace_of(chunk), PARSER) for chunk in self.rounds[0]]
        for number in sorted({0, *shown_in}):
            trace = trace_of(chunks[number])
            centres = self._slot_centres(asked, batch, trace)
            typical = typical_draws(domain, trace.runs, eligible[number], centres, unknown_slots(trace))
            reasons |= {row: typical[row] for row, chosen in enumerate(shown_in) if chosen == number}
            if "scored" not in (kept := self._of_chunk(batch, chunks[number])):
                kept["scored"] = self.scored_scenes(batch, chunks[number], trace)
            scenes[number] = kept["scored"]

        # The paper's decision has no site for a program or a scene, so it would ignore a handler's.
        if not self.model.parts.voting and set(first.conditioned) <= set(map(weight_site, self.model.priors)):
            beams = ranked_beams(parsers, [question.words for question in asked.usable])
            centres = self._slot_centres(asked, batch, first)
            best, decided = decide(domain, beams, scenes[0].objects, first.runs, centres)
            vote = vote._replace(best=np.array(best))
            for row, why in enumerate(decided):
                if not vote.fails[row] or why.failed:
                    reasons[row], shown_in[row] = why, 0
        in_order = [reasons[row] for row in range(len(shown_in))]
        shown = domain.encode(why.program for why in in_order).to(self.device)
        programs = program_scores(parsers, batch.words, shown, parses)
        slots = {number: scene.scores.tolist() for number, scene in scenes.items()}

        @cache
        def of_slot(number: int, image: int, slot: int) -> dict[str, float]:
            scores = zip(domain.attributes, slots[number][image][slot], strict=True)
            return {name: round(score, _DIGITS) for name, score in scores}

        rows = zip(programs, shown_in, batch.image_of.tolist(), strict=True)
        return vote, Shown(in_order, [(one, partial(of_slot, *seen)) for one, *seen in rows], scenes[0])

    def _finished(
        self, prediction: Prediction, vote: Vote, row: int, asked: QuestionBatch, trace: PosteriorTrace
    ) -> Prediction:
        return prediction

    def _strange(self, batch: Batch, scenes: ScoredScenes, trace: PosteriorTrace) -> list[str | None]:
        """For each image, how it is unlike those that were learned from."""
        if batch.images is not None and self.novelty:
            return self.novelty.doubts(batch.images, scenes.objects.exists)
        if UNKNOWN_KIND not in trace.sites or not self.never_empty:
            return [None] * batch.scenes
        clearest = clearest_objects(self.model.domain, trace)
        return [_NO_KNOWN_OBJECT if chance < _CLEAR_OBJECT else None for chance in clearest]

    def _with_paper_scores(
        self, prediction: Prediction, reasons: Reasons, program: float, slots: SlotScores
    ) -> Prediction:
        """A program that does not run scores 0."""
        domain, program = self.model.domain, round(program, _DIGITS)
        objects = {thing.slot: slots(thing.slot) for thing in reasons.objects}
        steps = paper_scores.step_scores(domain, reasons.program, reasons.steps, objects)
        perception = paper_scores.perception_score(steps)
        attributes = paper_scores.image_scores(domain, objects)
        parts = PaperScores(
            program,
            perception,
            tuple(steps),
            tuple(objects.values()),
            attributes,
            math.prod(attributes.values()),
        )
        score = (
            0.0 if reasons.failed else paper_scores.answer_score(perception, program, self.perception_share)
        )
        return msgspec.structs.replace(prediction, paper_score=score, paper_scores=parts)

    def _slot_centres(
        self, asked: QuestionBatch, batch: Batch, trace: PosteriorTrace
    ) -> Float[Tensor, "images slots 2"]:
        if batch.objects is not None:
            return batch.objects.centres
        layout = self.model.domain.layout
        if isinstance(layout, Grid):
            seen = cell_centres((layout.rows, layout.columns), layout.image_size)
        else:
            seen = trace["scene.centre"].mean(0).cpu()
        return self._centres(asked, seen).to(self.device)


def scene_values(domain: Domain, site: Callable[[str], Tensor]) -> Int[Tensor, "... slots attributes"]:
    """Each slot's place among each attribute's values, or -1 if it is empty."""
    exists, *values = torch.broadcast_tensors(
        *(site(f"scene.{name}") for name in ("exists", *domain.attributes))
    )
    return torch.stack(values, -1).masked_fill(exists[..., None] == 0, -1)
