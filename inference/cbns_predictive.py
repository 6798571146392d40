"""CBNS's answers: each draw has its own weights, program and scene, and the valid ones vote."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor

from cbns.domains.batch import Batch
from cbns.executors.domain import Grid
from cbns.inference.confidence import LOW_P_VALID, answer_counts
from cbns.inference.evidence import Evidence
from cbns.inference.posterior_predictive import (
    DRAWS_AT_ONCE,
    PosteriorPredictive,
    Programs,
    Weights,
    cell_centres,
)
from cbns.inference.prediction import Prediction
from cbns.inference.reasons import Reasons, Sites, typical_draws
from cbns.models.cbns_model import CBNSModel


class CBNSPredictive(PosteriorPredictive[CBNSModel]):
    _misfit = "the question does not fit the image"

    @torch.no_grad()
    def sites(self, evidence: Evidence, batch: Batch, chunk: int = 0) -> Sites:
        """One chunk of the draws, with the axes (draws, rows, ...)."""
        keys: dict[str, Sequence[object]] = {
            "questions": [question.words for question in evidence.usable],
            "images": evidence.fingerprints(),
        }
        batch = replace(batch, weights=self.weights(chunk))
        with self._draws(batch), self._noise(keys, chunk):
            trace = poutine.trace(self.model).get_trace(batch)
        return {
            name: site["value"].expand(site["fn"].shape())
            for name, site in poutine.util.prune_subsample_sites(trace).nodes.items()
            if site["type"] == "sample"
        }

    @torch.no_grad()
    def outcomes(self, batch: Batch, programs: Programs, weights: Weights) -> Float[Tensor, "... outcomes"]:
        """The scene is summed out by the differentiable executor, as it is in learning from answers."""
        return self._run(batch, programs, weights)["answer"]["fn"].base_dist.probs

    def simulate(self, batch: Batch, programs: Programs, weights: Weights) -> tuple[Tensor, Tensor | None]:
        sites = self._run(batch, programs, weights, draw=True)
        objects = sites["scene.exists"]["value"].sum(-1)[..., batch.image_of].long()
        return sites["answer"]["value"], objects.expand(programs.shape[:-1])

    def _answered(self, evidence: Evidence) -> list[Prediction]:
        domain, questions, batch = self.model.domain, evidence.usable, self._batch(evidence)
        assert batch.image_of is not None
        first = self.sites(evidence, batch)
        outcomes = [
            _outcomes(self.sites(evidence, batch, chunk) if chunk else first) for chunk in self.chunks
        ]
        answers, guesses = torch.cat(outcomes, 1)

        invalid = len(domain.answers)
        draws = answers.T.cpu().numpy().astype(np.min_scalar_type(invalid))
        counts = np.stack([answer_counts(row, invalid) for row in draws])
        # Where no draw ran, or valid draws tie, the failed draws' guesses decide.
        best = (
            counts * (self.draws + 1) + [answer_counts(row, invalid) for row in guesses.T.cpu().numpy()]
        ).argmax(-1)
        to_show = np.where(counts.sum(-1) / self.draws < LOW_P_VALID, invalid, best)
        eligible = answers == torch.from_numpy(to_show).to(self.device)

        reasons: dict[int, Reasons] = {}
        chunk_of = (eligible.byte().argmax(0) // DRAWS_AT_ONCE).tolist()
        for chunk in sorted(set(chunk_of)):
            sites = self.sites(evidence, batch, chunk) if chunk else first
            among = eligible.split(DRAWS_AT_ONCE)[chunk]
            typical = typical_draws(
                domain, sites, batch.image_of, among, self._slot_centres(evidence, batch, sites)
            )
            reasons |= {row: typical[row] for row, own in enumerate(chunk_of) if own == chunk}
        return [
            self._prediction(q, draws[row], counts[row], best[row], reasons[row])
            for row, q in enumerate(questions)
        ]

    def _slot_centres(
        self, evidence: Evidence, batch: Batch, sites: Sites
    ) -> Float[Tensor, "images slots 2"]:
        if batch.objects is not None:
            return batch.objects.centres
        layout = self.model.domain.layout
        if isinstance(layout, Grid):
            seen = cell_centres((layout.rows, layout.columns), layout.image_size)
        else:
            seen = sites["scene.centre"].mean(0).cpu()
        return self._centres(evidence, seen).to(self.device)


def _outcomes(sites: Sites) -> Int[Tensor, "2 draws questions"]:
    """Each draw's answer, and what the program gives if it is made to go on after a failure."""
    return torch.stack([sites["answer"], sites["result"].argmax(-1)]).int()
