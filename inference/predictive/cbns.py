"""CBNS's answers: each draw has its own weights, program and scene, and the valid ones vote."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import torch
from jaxtyping import Float, Int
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
from cbns.inference.predictive.chunks import Chunk
from cbns.inference.predictive.correctness import MOST_UNEXPRESSED
from cbns.inference.predictive.novelty import NoveltyDetector
from cbns.inference.predictive.paper_scores import (
    Candidate,
    ScoredScenes,
    decide,
    likeliest_scenes,
    ranked_beams,
    rescored,
)
from cbns.inference.predictive.prediction import PaperScores, Prediction, answer_counts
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
from cbns.models.bayesian import weight_site
from cbns.models.cbns import CBNSModel
from cbns.models.program_model import PARSER, PERCEPTION

PAPER_DRAWS = 16  # the paper's M
_PICK_ONE = ("outermost", "nearest", "farthest", "central")
_DIFFERENCE = re.compile(r"\bhow (many|much) (more|fewer|less)\b.* than\b")
_DIGITS = 5  # any more would show the rounding errors that depend on a question's batch


@dataclass(frozen=True)
class CBNSPredictive(ProgramPredictive[CBNSModel]):
    perception_share: float = paper_scores.EVEN_SHARE
    novelty: NoveltyDetector | None = None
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
        runs = []

        def on_bit_masks(domain: Domain, programs: Tensor, scene: Scene, image_of: Tensor) -> Execution:
            runs.append(DrawnRuns.of(domain, programs.expand(chunk.size, len(image_of), -1), scene, image_of))
            return runs[0].execution(domain)

        trace = super()._trace(asked, batch, chunk, executor=on_bit_masks)
        return replace(trace, runs=runs[0])

    def whole_batch(self, split: Split, observe: bool, gold_scenes: bool, programs: bool) -> Batch:
        if not observe:
            return answer_batch(self.model, split, False, gold_scenes)
        if not programs:
            raise InputError("CBNS's guide draws no program, so a batch that observes answers needs programs")
        reads_labels = not self.model.perception.from_answers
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
        domain, questions, trace_of = self.model.domain, asked.usable, self.traces(asked, batch)
        assert batch.image_of is not None and batch.words is not None
        invalid, chunks = len(domain.answers), list(chain(*self.rounds))
        outcomes, census = zip(*(_outcomes(domain, trace_of(chunk)) for chunk in self.chunks), strict=True)
        answers, guesses, failed, lost, programs = torch.cat(outcomes, 1)
        shares = lost.sum(0).cpu().numpy() / self.draws
        unexpressed = np.maximum(shares, _ask_for_differences(domain, questions)).tolist()

        draws = answers.T.cpu().numpy().astype(np.min_scalar_type(invalid))
        counts = np.stack([answer_counts(row, invalid) for row in draws])
        # Where no draw ran, or valid draws tie, the failed draws' guesses decide.
        guessed = np.stack([answer_counts(row, invalid) for row in guesses.T.cpu().numpy()])
        best = (counts * (self.draws + 1) + guessed).argmax(-1)
        to_show = np.where(counts.sum(-1) / self.draws < self.least_p_valid, invalid, best)
        to_show[np.greater(unexpressed, MOST_UNEXPRESSED) & (lost * failed).any(0).cpu().numpy()] = invalid
        eligible = (answers == torch.from_numpy(to_show).to(self.device)).split([c.size for c in chunks])

        # The reasons come from the chunk that most often gave the answer.
        shown_in = torch.stack([some.float().mean(0) for some in eligible]).argmax(0).tolist()
        first, reasons, scenes = trace_of(chunks[0]), dict[int, Reasons](), dict[int, ScoredScenes]()
        parsers = self.paper_draws(PARSER)
        if first.conditioned.keys() & set(map(weight_site, self.guide.layers_of(PARSER))):
            parsers = [self._as_traced(chunk, trace_of(chunk), PARSER) for chunk in self.rounds[0]]
        for number in sorted({0, *shown_in}):
            trace = trace_of(chunks[number])
            centres = self._slot_centres(asked, batch, trace)
            typical = typical_draws(domain, trace.runs, eligible[number], centres)
            reasons |= {row: typical[row] for row, chosen in enumerate(shown_in) if chosen == number}
            scenes[number] = self.scored_scenes(batch, chunks[number], trace)

        # The paper's decision has no site for a program or a scene, so it would ignore a handler's.
        if not self.model.parts.voting and set(first.conditioned) <= set(map(weight_site, self.model.priors)):
            beams = ranked_beams(parsers, [question.words for question in questions])
            centres = self._slot_centres(asked, batch, first)
            best, decided = decide(domain, beams, scenes[0].objects, first.runs, centres)
            for row, why in enumerate(decided):
                if to_show[row] != invalid or why.failed:
                    reasons[row], shown_in[row] = why, 0
        shown = domain.encode(reasons[row].program for row in range(len(questions))).to(self.device)
        candidates, strange = rescored(parsers, batch.words, shown), self._strange(batch, scenes[0])
        slots = {number: scored.scores.tolist() for number, scored in scenes.items()}
        of_programs, of_scenes = (
            program_spread(programs),
            _scene_spread(torch.stack(census).sum(0) / self.draws),
        )
        return [
            self._with_paper_scores(
                self._prediction(
                    *(
                        question,
                        draws[row],
                        counts[row],
                        best[row],
                        reasons[row],
                        strange[row],
                        unexpressed[row],
                    ),
                    program_spread=float(of_programs[row]),
                    scene_spread=of_scenes[image],
                    guessed=float(guessed[row, best[row]]) / self.draws,
                ),
                reasons[row],
                candidates[row].confidence,
                slots[shown_in[row]][image],
            )
            for row, (question, image) in enumerate(zip(questions, batch.image_of.tolist(), strict=True))
        ]

    def _strange(self, batch: Batch, scenes: ScoredScenes) -> list[str | None]:
        """For each question, how its image is unlike those that were learned from."""
        assert batch.image_of is not None
        if self.novelty is None or batch.images is None:
            return [None] * len(batch.image_of)
        by_image = self.novelty.doubts(batch.images, scenes.objects.exists)
        return [by_image[image] for image in batch.image_of.tolist()]

    def _with_paper_scores(
        self, prediction: Prediction, reasons: Reasons, program: float, slots: list[list[float]]
    ) -> Prediction:
        """A program that does not run scores 0."""
        domain, program = self.model.domain, round(program, _DIGITS)
        objects = {
            thing.slot: {
                a: round(score, _DIGITS)
                for a, score in zip(domain.attributes, slots[thing.slot], strict=True)
            }
            for thing in reasons.objects
        }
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


def _ask_for_differences(domain: Domain, questions: Sequence[Question]) -> list[bool]:
    """No operation subtracts, and a parser is apt to read "how many more A than B" as the sum."""
    admits_gaps = "unexpressed" in domain.operations
    return [admits_gaps and bool(_DIFFERENCE.search(" ".join(q.words))) for q in questions]


def scene_values(domain: Domain, site: Callable[[str], Tensor]) -> Int[Tensor, "... slots attributes"]:
    """Each slot's place among each attribute's values, or -1 if it is empty."""
    exists, *values = torch.broadcast_tensors(
        *(site(f"scene.{name}") for name in ("exists", *domain.attributes))
    )
    return torch.stack(values, -1).masked_fill(exists[..., None] == 0, -1)


def _outcomes(
    domain: Domain, trace: PosteriorTrace
) -> tuple[Int[Tensor, "5 draws questions"], Float[Tensor, "2 images values"]]:
    """Each draw's answer, its guess, the step at which it failed, whether its program is unexpressed, and
    that program's key. Then the draws' sum of how many objects have each value, and that of its square."""
    runs, tokens = trace.runs, [None, *(token.operation for token in domain.tokens)]
    marks, picks, tallies = (
        runs.programs.new_tensor([name in some for name in tokens])[runs.programs]
        for some in (("unexpressed",), _PICK_ONE, ("count", "exist"))
    )
    # "How many are on the left?" is not the count of the leftmost, which is 1 in any image.
    lost = marks.amax(-1) | (picks * tallies.roll(-1, -1)).amax(-1)
    by_program = [column[runs.program_of] for column in (lost.long(), program_keys(runs.programs))]
    scene = runs.scenes.scene
    having = (scene.attributes * scene.exists[..., None]).sum(-2).double().expand(trace.count, -1, -1)
    outcomes = torch.stack([trace["answer"], trace["result"].argmax(-1), trace["invalid_at"], *by_program])
    return outcomes, torch.stack([having.sum(0), having.square().sum(0)])


def _scene_spread(moments: Float[Tensor, "2 images values"]) -> list[float]:
    """The square root of the counts' variance over their mean, which no order of the slots changes."""
    mean, square = moments
    return ((square - mean.square()).clamp(min=0).sum(-1) / mean.sum(-1).clamp(min=1)).sqrt().tolist()
