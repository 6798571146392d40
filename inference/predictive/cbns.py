"""CBNS's answers: each draw has its own weights, program and scene, and the valid ones vote."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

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
from cbns.inference.predictive.novelty import NoveltyDetector
from cbns.inference.predictive.paper_scores import (
    Candidate,
    Draws,
    ScoredScenes,
    decide,
    likeliest_scenes,
    ranked_beams,
    rescored,
)
from cbns.inference.predictive.posterior import MOST_UNEXPRESSED
from cbns.inference.predictive.prediction import PaperScores, Prediction, answer_counts
from cbns.inference.predictive.programs import ProgramPredictive, Programs, Weights, cell_centres
from cbns.inference.predictive.reasons import Reasons, typical_draws
from cbns.inference.predictive.traces import PosteriorTrace
from cbns.inference.randomness import seeded
from cbns.models.bayesian import weight_site
from cbns.models.cbns import CBNSModel
from cbns.models.program_model import PROGRAM_LAYERS

PAPER_DRAWS = 16  # the paper's M
_PICK_ONE = ("outermost", "nearest", "farthest", "central")
_DIFFERENCE = re.compile(r"\bhow (many|much) (more|fewer|less)\b.* than\b")
_DIGITS = 5  # any more would show the rounding errors that depend on a question's batch


@dataclass(frozen=True)
class CBNSPredictive(ProgramPredictive[CBNSModel]):
    perception_share: float = paper_scores.EVEN_SHARE
    novelty: NoveltyDetector | None = None
    _paper_weights: dict[str, Draws] = field(default_factory=dict, init=False, repr=False)
    _misfit = "the question does not fit the image"

    def paper_weights(self, part: str) -> Draws:
        """The draws behind the paper's scores. They are as many whatever `draws` is."""
        if part not in self._paper_weights:
            with seeded(self.device, self.seed, "paper", part):
                self._paper_weights[part] = self.guide.sample(
                    part, 1 if part in self.guide.points else PAPER_DRAWS
                )
        return self._paper_weights[part]

    def beams(self, questions: Sequence[Words]) -> list[list[Candidate]]:
        return ranked_beams(self.model, self.paper_weights("parser"), questions)

    def scored_scenes(self, batch: Batch) -> ScoredScenes:
        """A gold scene is its own, and all its scores are 1."""
        if batch.objects is not None:
            return ScoredScenes(batch.objects, torch.ones_like(batch.objects.attributes, dtype=torch.float64))
        return likeliest_scenes(self.model, self.paper_weights("perception"), batch.features)

    def drawn(self, asked: QuestionBatch, batch: Batch, chunk: int = 0) -> tuple[DrawnRuns, PosteriorTrace]:
        """One chunk of the draws, with the bit-mask executor in the model, and what that executor did."""
        runs = []

        def on_bit_masks(domain: Domain, programs: Tensor, scene: Scene, image_of: Tensor) -> Execution:
            runs.append(
                DrawnRuns.of(domain, programs.expand(self._size(chunk), len(image_of), -1), scene, image_of)
            )
            return runs[0].execution(domain)

        trace = self.trace(asked, batch, chunk, executor=on_bit_masks)
        return runs[0], trace

    def whole_batch(self, split: Split, observe: bool, gold_scenes: bool, programs: bool) -> Batch:
        if not observe:
            return answer_batch(self.model, split, False, gold_scenes)
        if not programs:
            raise InputError("CBNS's guide draws no program, so a batch that observes answers needs programs")
        reads_labels = not self.model.perception.from_answers
        return batch_with_labels(self.model, split, gold_scenes, reads_labels, self._programs_alone)

    @torch.no_grad()
    def outcomes(self, batch: Batch, programs: Programs, weights: Weights) -> Float[Tensor, "... outcomes"]:
        """The scene is summed out by the differentiable executor, as it is in learning from answers."""
        return self._run(batch, programs, weights)["answer"]["fn"].base_dist.probs

    def simulate(self, batch: Batch, programs: Programs, weights: Weights) -> tuple[Tensor, Tensor | None]:
        sites = self._run(batch, programs, weights, draw=True)
        objects = sites["scene.exists"]["value"].sum(-1)[..., batch.image_of].long()
        return sites["answer"]["value"], objects.expand(programs.shape[:-1])

    def summarize(self, asked: QuestionBatch, batch: Batch) -> list[Prediction]:
        domain, questions, batch = self.model.domain, asked.usable, self.seen(batch)
        assert batch.image_of is not None and batch.words is not None
        first, trace = self.drawn(asked, batch)
        centres = self._slot_centres(asked, batch, trace)
        invalid = len(domain.answers)
        conditioned = trace.conditioned
        self._paper_weights.update(
            (layer, weight.reshape(-1, *weight.shape[-2:])[:PAPER_DRAWS])
            for layer in PROGRAM_LAYERS
            if (weight := conditioned.get(weight_site(layer))) is not None
        )
        chunks = (self.drawn(asked, batch, chunk) if chunk else (first, trace) for chunk in self.chunks)
        answers, guesses, failed, lost = torch.cat([_outcomes(domain, *chunk) for chunk in chunks], 1)
        shares = lost.sum(0).cpu().numpy() / self.draws
        unexpressed = np.maximum(shares, _ask_for_differences(domain, questions)).tolist()

        draws = answers.T.cpu().numpy().astype(np.min_scalar_type(invalid))
        counts = np.stack([answer_counts(row, invalid) for row in draws])
        # Where no draw ran, or valid draws tie, the failed draws' guesses decide.
        best = (
            counts * (self.draws + 1) + [answer_counts(row, invalid) for row in guesses.T.cpu().numpy()]
        ).argmax(-1)
        to_show = np.where(counts.sum(-1) / self.draws < self.least_p_valid, invalid, best)
        to_show[np.greater(unexpressed, MOST_UNEXPRESSED) & (lost * failed).any(0).cpu().numpy()] = invalid
        eligible = answers == torch.from_numpy(to_show).to(self.device)

        reasons: dict[int, Reasons] = {}
        chunk_of = (eligible.byte().argmax(0) // self.draws_at_once).tolist()
        for chunk in sorted(set(chunk_of)):
            drawn = self.drawn(asked, batch, chunk)[0] if chunk else first
            typical = typical_draws(domain, drawn, eligible.split(self.draws_at_once)[chunk], centres)
            reasons |= {row: typical[row] for row, shown_in in enumerate(chunk_of) if shown_in == chunk}

        scenes = self.scored_scenes(batch)
        strange = self._strange(batch, scenes)
        # The paper's decision has no site for a program or a scene, so it would ignore a handler's.
        if not self.model.parts.voting and set(conditioned) <= set(map(weight_site, PROGRAM_LAYERS)):
            beams = self.beams([question.words for question in questions])
            best, decided = decide(domain, beams, scenes.objects, first, centres)
            reasons |= {row: why for row, why in enumerate(decided) if to_show[row] != invalid or why.failed}
        shown = domain.encode(reasons[row].program for row in range(len(questions))).to(self.device)
        programs = rescored(self.model, self.paper_weights("parser"), batch.words, shown)
        return [
            self._with_paper_scores(
                self._prediction(
                    question, draws[row], counts[row], best[row], reasons[row], strange[row], unexpressed[row]
                ),
                reasons[row],
                programs[row].confidence,
                slots,
            )
            for row, (question, slots) in enumerate(
                zip(questions, scenes.scores[batch.image_of].tolist(), strict=True)
            )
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


def _outcomes(domain: Domain, runs: DrawnRuns, trace: PosteriorTrace) -> Int[Tensor, "4 draws questions"]:
    """Each draw's answer, its guess, the step at which it failed, and whether its program is unexpressed."""
    tokens = [None, *(token.operation for token in domain.tokens)]
    marks, picks, tallies = (
        runs.programs.new_tensor([name in some for name in tokens])[runs.programs]
        for some in (("unexpressed",), _PICK_ONE, ("count", "exist"))
    )
    # "How many are on the left?" is not the count of the leftmost, which is 1 in any image.
    lost = marks.amax(-1) | (picks * tallies.roll(-1, -1)).amax(-1)
    return torch.stack(
        [trace["answer"], trace["result"].argmax(-1), trace["invalid_at"], lost.long()[runs.program_of]]
    )
