"""CBNS's answers: each draw has its own weights, program and scene, and the valid ones vote."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question
from cbns.domains.data.text import Words
from cbns.executors.bitmask import DrawnRuns, Sites, scene_at, site_values
from cbns.executors.domain import Domain, Grid
from cbns.inference.predictive import paper_scores
from cbns.inference.predictive.batches import QuestionBatch
from cbns.inference.predictive.novelty import NoveltyDetector
from cbns.inference.predictive.paper_decision import (
    Candidate,
    Draws,
    ScoredScenes,
    decide,
    likeliest_scenes,
    ranked_beams,
    rescored,
)
from cbns.inference.predictive.posterior import (
    DRAWS_AT_ONCE,
    MOST_UNEXPRESSED,
    PosteriorPredictive,
    Programs,
    Weights,
    cell_centres,
)
from cbns.inference.predictive.prediction import PaperScores, Prediction, answer_counts
from cbns.inference.predictive.reasons import Reasons, typical_draws
from cbns.inference.randomness import seeded
from cbns.models.cbns import CBNSModel

PAPER_DRAWS = 16  # the paper's M
_PICK_ONE = ("outermost", "nearest", "farthest", "central")
_DIFFERENCE = re.compile(r"\bhow (many|much) (more|fewer|less)\b.* than\b")
_DIGITS = 5  # any more would show the rounding errors that depend on a question's batch


@dataclass(frozen=True)
class CBNSPredictive(PosteriorPredictive[CBNSModel]):
    perception_share: float = paper_scores.EVEN_SHARE
    familiarity: NoveltyDetector | None = None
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

    @torch.no_grad()
    def seen(self, batch: Batch) -> Batch:
        """With its images' slots, so that the convolutions run only once."""
        return batch if batch.images is None else replace(batch, features=self.model.perception.slots(batch))

    @torch.no_grad()
    def drawn(self, evidence: QuestionBatch, batch: Batch, chunk: int = 0) -> tuple[DrawnRuns, Sites]:
        """One chunk of the model's draws of programs and scenes, and the scenes' sites."""
        domain, words, image_of, weights = self.model.domain, batch.words, batch.image_of, self.weights(chunk)
        assert words is not None and image_of is not None
        asked, batch = (
            [question.words for question in evidence.usable],
            replace(batch, words=None, weights=weights),
        )
        row_of = {own: row for row, own in enumerate(asked)}  # each distinct question is parsed once
        place_of = {own: place for place, own in enumerate(row_of)}
        with (
            self._draws(batch),
            self._noise({"questions": list(row_of), "images": evidence.fingerprints}, chunk),
        ):
            programs = self._sites(Batch(words=words[list(row_of.values())], weights=weights))["program"]
            sites = self._sites(batch) if batch.objects is None else None
        sites = sites or self._sites(Batch(objects=batch.objects))  # a gold scene is the same in every draw
        return DrawnRuns.of(
            domain, programs[:, [place_of[own] for own in asked]], scene_at(domain, sites), image_of
        ), sites

    def _sites(self, batch: Batch) -> Sites:
        return site_values(poutine.trace(self.model).get_trace(batch))

    @torch.no_grad()
    def outcomes(self, batch: Batch, programs: Programs, weights: Weights) -> Float[Tensor, "... outcomes"]:
        """The scene is summed out by the differentiable executor, as it is in learning from answers."""
        return self._run(batch, programs, weights)["answer"]["fn"].base_dist.probs

    def simulate(self, batch: Batch, programs: Programs, weights: Weights) -> tuple[Tensor, Tensor | None]:
        sites = self._run(batch, programs, weights, draw=True)
        objects = sites["scene.exists"]["value"].sum(-1)[..., batch.image_of].long()
        return sites["answer"]["value"], objects.expand(programs.shape[:-1])

    def _answered(self, evidence: QuestionBatch) -> list[Prediction]:
        domain, questions, batch = self.model.domain, evidence.usable, self.seen(self._batch(evidence))
        assert batch.image_of is not None and batch.words is not None
        first, sites = self.drawn(evidence, batch)
        centres, invalid = self._slot_centres(evidence, batch, sites), len(domain.answers)
        runs = (self.drawn(evidence, batch, chunk)[0] if chunk else first for chunk in self.chunks)
        guesses, failed, lost = torch.cat([_outcomes(domain, own) for own in runs], 1)
        shares = lost.sum(0).cpu().numpy() / self.draws
        unexpressed = np.maximum(shares, _ask_for_differences(domain, questions)).tolist()
        answers = guesses.masked_fill(failed > 0, invalid)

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
        chunk_of = (eligible.byte().argmax(0) // DRAWS_AT_ONCE).tolist()
        for chunk in sorted(set(chunk_of)):
            drawn = self.drawn(evidence, batch, chunk)[0] if chunk else first
            typical = typical_draws(domain, drawn, eligible.split(DRAWS_AT_ONCE)[chunk], centres)
            reasons |= {row: typical[row] for row, own in enumerate(chunk_of) if own == chunk}

        scenes = self.scored_scenes(batch)
        strange = self._strange(batch, scenes)
        if not self.model.parts.voting:
            beams = self.beams([question.words for question in questions])
            best, decided = decide(domain, beams, scenes.objects, first, centres)
            reasons |= {row: own for row, own in enumerate(decided) if to_show[row] != invalid or own.failed}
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
        if self.familiarity is None or batch.images is None:
            return [None] * len(batch.image_of)
        by_image = self.familiarity.doubts(batch.images, scenes.objects.exists)
        return [by_image[image] for image in batch.image_of.tolist()]

    def _with_paper_scores(
        self, prediction: Prediction, reasons: Reasons, program: float, slots: list[list[float]]
    ) -> Prediction:
        """A program that does not run scores 0."""
        domain, program = self.model.domain, round(program, _DIGITS)
        objects = {
            thing.slot: {
                a: round(own, _DIGITS) for a, own in zip(domain.attributes, slots[thing.slot], strict=True)
            }
            for thing in reasons.objects
        }
        steps = paper_scores.step_scores(domain, reasons.program, reasons.steps, objects)
        perception, attributes = (
            paper_scores.perception_score(steps),
            paper_scores.image_scores(domain, objects),
        )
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
        self, evidence: QuestionBatch, batch: Batch, sites: Sites
    ) -> Float[Tensor, "images slots 2"]:
        if batch.objects is not None:
            return batch.objects.centres
        layout = self.model.domain.layout
        if isinstance(layout, Grid):
            seen = cell_centres((layout.rows, layout.columns), layout.image_size)
        else:
            seen = sites["scene.centre"].mean(0).cpu()
        return self._centres(evidence, seen).to(self.device)


def _ask_for_differences(domain: Domain, questions: Sequence[Question]) -> list[bool]:
    """No operation subtracts, and a parser is apt to read "how many more A than B" as the sum."""
    admits_gaps = "unexpressed" in domain.operations
    return [admits_gaps and bool(_DIFFERENCE.search(" ".join(own.words))) for own in questions]


def _outcomes(domain: Domain, runs: DrawnRuns) -> Int[Tensor, "3 draws questions"]:
    """Each draw's answer or guess, the step at which it failed, and whether its program is unexpressed."""
    tokens = [None, *(token.operation for token in domain.tokens)]
    marks, picks, tallies = (
        runs.programs.new_tensor([own in some for own in tokens])[runs.programs]
        for some in (("unexpressed",), _PICK_ONE, ("count", "exist"))
    )
    # "How many are on the left?" is not the count of the leftmost, which is 1 in any image.
    lost = marks.amax(-1) | (picks * tallies.roll(-1, -1)).amax(-1)
    return torch.stack([runs.result, runs.invalid_at, lost.int()[runs.program_of]])
