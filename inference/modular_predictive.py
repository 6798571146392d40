"""Prob-NMN's answers: p(a | x, i) is the mean of p(a | z, i) over programs z that the guide draws."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor

from cbns.domains.batch import Batch
from cbns.domains.dataset import UNLABELLED
from cbns.inference.attention_reasons import attention_reasons
from cbns.inference.confidence import LOW_P_VALID
from cbns.inference.evidence import Evidence
from cbns.inference.posterior_predictive import PosteriorPredictive, cell_centres
from cbns.inference.prediction import Prediction
from cbns.inference.randomness import seed_of, stratified
from cbns.inference.reasons import Sites
from cbns.models.prob_nmn_model import ProbNMNModel
from cbns.models.sequences import distinct_rows, pick_category

_NUMBERS_AT_ONCE = 3_000_000  # in one step's results

Programs = Int[Tensor, "draws questions steps"]
Weights = Float[Tensor, "draws 1 hidden inputs"]


@dataclass(frozen=True)
class ModularPredictive(PosteriorPredictive[ProbNMNModel]):
    point_weights: bool = True
    modules_trained: bool = True
    _misfit = "the parser found no well-typed program"

    @property
    def runs_at_once(self) -> int:
        return min(super().runs_at_once, _NUMBERS_AT_ONCE // self.model.perception.library.width)

    @torch.no_grad()
    def outcomes(
        self, batch: Batch, programs: Programs, weights: Weights
    ) -> Float[Tensor, "draws questions outcomes"]:
        """p(a | z, i), and last the chance that z does not run. Point weights repeat no run."""
        assert batch.image_of is not None
        if not self.point_weights:
            return _outcomes(self._sites(batch, programs, weights))
        rows, image_of = programs.flatten(0, 1), batch.image_of.repeat(len(programs))
        first, same = distinct_rows(torch.cat([image_of[:, None], rows], -1))
        sites = self._sites(replace(batch, image_of=image_of[first]), rows[first][None], weights)
        return _outcomes(sites)[0, same].unflatten(0, programs.shape[:2])

    def _sites(self, batch: Batch, programs: Programs, weights: Weights) -> Sites:
        given = {"perception": weights[:1] if self.point_weights else weights}
        model = poutine.condition(self.model, {"program": programs})
        # Only the answer's probabilities are wanted. Observing none keeps the site from drawing one.
        unknown = torch.full_like(programs[0, :, 0], UNLABELLED)
        trace = poutine.trace(model).get_trace(
            replace(batch, words=None, programs=programs[0], answers=unknown, weights=given)
        )
        return {name: site["value"] for name, site in trace.nodes.items() if site["type"] == "sample"}

    @torch.no_grad()
    def _answered(self, evidence: Evidence) -> list[Prediction]:
        questions, batch = evidence.usable, self._batch(evidence)
        totals, answers, shown = 0, [], None
        for chunk in self.chunks:
            batch = replace(batch, weights=self.weights(chunk))
            with self._draws(batch), self._noise({"questions": [q.words for q in questions]}, chunk):
                drawn = self.guide(batch)
            outcomes = self.outcomes(batch, drawn["program"], drawn["perception.weight"])
            totals = totals + outcomes.double().sum(0).cpu().numpy()
            noise = [stratified(seed_of(self.seed, chunk, q.words), outcomes.shape[:1]) for q in questions]
            answers.append(pick_category(outcomes.cpu(), torch.from_numpy(np.stack(noise, 1))))
            shown = shown or (drawn, outcomes)
        assert shown is not None and isinstance(totals, np.ndarray) and batch.image_of is not None

        counts, invalid = totals[:, :-1], len(self.model.domain.answers)
        best = counts.argmax(-1)
        to_show = np.where(counts.sum(-1) / self.draws < LOW_P_VALID, invalid, best)
        drawn, outcomes = shown
        programs = _chief_programs(drawn["program"], outcomes, torch.from_numpy(to_show).to(self.device))
        sites = self._sites(batch, programs[None], drawn["perception.weight"])
        network = self.model.perception
        centres = self._centres(
            evidence, cell_centres(network.features.size, network.domain.layout.image_size)
        )
        reasons = attention_reasons(network, programs, sites, centres[batch.image_of.cpu()])
        draws = torch.cat(answers).T.numpy().astype(np.min_scalar_type(invalid))
        return [
            self._prediction(q, draws[i], counts[i], best[i], reasons[i]) for i, q in enumerate(questions)
        ]

    def _doubts(self) -> list[str]:
        return [] if self.modules_trained else ["the modules have not been trained"]


def _outcomes(sites: Sites) -> Float[Tensor, "draws questions outcomes"]:
    failed = sites["invalid_at"][..., None] > 0
    return torch.cat([sites["result"] * ~failed, failed], -1)


def _chief_programs(
    programs: Programs, outcomes: Float[Tensor, "draws questions outcomes"], outcome: Int[Tensor, "questions"]
) -> Int[Tensor, "questions steps"]:
    """For each question, the program whose draws add most to the probability of its outcome."""
    question = torch.arange(len(outcome), device=outcome.device)
    kind = distinct_rows(programs.flatten(0, 1))[1].view(len(programs), -1)
    support = ((kind[:, None] == kind) * outcomes[:, question, outcome]).sum(1)
    return programs[support.argmax(0), question]
