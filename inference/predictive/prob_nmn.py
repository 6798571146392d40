"""Prob-NMN's answers: p(a | x, i) is the mean of p(a | z, i) over programs z that the guide draws."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.distributions import Categorical

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split
from cbns.executors.bitmask import Sites
from cbns.executors.interpreter import distinct_rows
from cbns.executors.operations import FIRST_COUNT
from cbns.inference.predictive.attention_reasons import attention_reasons
from cbns.inference.predictive.batches import QuestionBatch
from cbns.inference.predictive.posterior import PosteriorPredictive, Programs, Weights, cell_centres
from cbns.inference.predictive.prediction import Prediction
from cbns.inference.randomness import seed_of, stratified
from cbns.models.parsers.sequences import pick_category
from cbns.models.priors import flat_prior
from cbns.models.prob_nmn import ProbNMNModel

_NUMBERS_AT_ONCE = 3_000_000  # in one step's results


@dataclass(frozen=True)
class ModularPredictive(PosteriorPredictive[ProbNMNModel]):
    point_weights: bool = True
    modules_trained: bool = True
    _misfit = "the parser found no well-typed program"

    @property
    def runs_at_once(self) -> int:
        return min(super().runs_at_once, _NUMBERS_AT_ONCE // self.model.perception.library.width)

    @torch.no_grad()
    def outcomes(self, batch: Batch, programs: Programs, weights: Weights) -> Float[Tensor, "... outcomes"]:
        """Point weights repeat no run."""
        assert batch.image_of is not None
        if not self.point_weights:
            return _outcomes(self._sites(batch, programs, weights))
        rows, image_of = programs.flatten(0, -2), batch.image_of.expand(programs.shape[:-1]).flatten()
        first, same = distinct_rows(torch.cat([image_of[:, None], rows], -1))
        sites = self._sites(replace(batch, image_of=image_of[first]), rows[first][None], weights)
        return _outcomes(sites)[0, same].unflatten(0, programs.shape[:-1])

    def simulate(self, batch: Batch, programs: Programs, weights: Weights) -> tuple[Tensor, Tensor | None]:
        """There is no scene, so the modules are asked to count its objects."""
        domain, answers = self.model.domain, Categorical(self.outcomes(batch, programs, weights)).sample()
        if not {"scene", "count"} <= set(domain.operations):
            return answers, None
        counting = domain.encode(["scene.count"]).to(self.device).expand_as(programs)
        counts = self.outcomes(batch, counting, weights)[
            ..., FIRST_COUNT : FIRST_COUNT + domain.layout.slots + 1
        ]
        return answers, Categorical(counts + 1e-12).sample()

    def drawing_from(self, source: Callable[[str, int], Tensor]) -> Self:
        fixed = self.point_weights and self.model.priors["perception"] is flat_prior
        return replace(self, source=source, point_weights=fixed)

    @torch.no_grad()
    def attention(self, asked: Split, program: str) -> list[Float[np.ndarray, "rows columns"] | None]:
        """On one question's image, the mean map of each step that gives a set or an object."""
        [(_, batch)] = self.batches(asked, False, 1, "attending")
        network, steps = self.model.perception, self.model.domain.program(program)
        programs = self.model.domain.encode([steps]).to(self.device)
        sites = self._sites(batch, programs[None], self.weights(0)["perception"])
        maps = (sites[f"step.{number + 1}"][:, 0, : network.library.cells] for number in range(len(steps)))
        return [
            None if token.is_answer else drawn.mean(0).view(network.features.size).cpu().numpy()
            for token, drawn in zip(steps, maps, strict=True)
        ]

    def _sites(self, batch: Batch, programs: Programs, weights: Weights) -> Sites:
        sites = self._run(batch, programs, weights[:1] if self.point_weights else weights)
        return {name: site["value"] for name, site in sites.items()}

    @torch.no_grad()
    def _answered(self, evidence: QuestionBatch) -> list[Prediction]:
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
        to_show = np.where(counts.sum(-1) / self.draws < self.least_p_valid, invalid, best)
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
