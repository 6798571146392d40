"""Prob-NMN's answers: p(a | x, i) is the mean of p(a | z, i) over programs z that the guide draws."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import avg_pool2d, max_pool2d

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split
from cbns.executors.domain import END, Grid
from cbns.executors.interpreter import distinct_rows
from cbns.executors.operations import FIRST_COUNT
from cbns.executors.programs import OBJECT, SET
from cbns.inference.predictive.batches import QuestionBatch, answer_batch, batch_with_pairs
from cbns.inference.predictive.chunks import Chunk
from cbns.inference.predictive.posterior import answer_chances
from cbns.inference.predictive.prediction import INVALID, Prediction, SeenObject, Step
from cbns.inference.predictive.programs import (
    ProgramPredictive,
    Programs,
    Simulated,
    Weights,
    cell_centres,
    program_keys,
    program_spread,
)
from cbns.inference.predictive.reasons import Reasons
from cbns.inference.predictive.traces import PosteriorTrace
from cbns.models.bayesian import weight_site
from cbns.models.modules.network import ModuleNetwork, run_distinct
from cbns.models.prob_nmn import ProbNMNModel
from cbns.models.program_model import PERCEPTION

Sites = Mapping[str, Tensor]  # values by site name


def attention_reasons(
    network: ModuleNetwork,
    programs: Int[Tensor, "questions steps"],
    sites: Sites,
    centres: Float[Tensor, "questions cells 2"],
) -> list[Reasons]:
    """`sites` are of these programs under draws of the weights. A slot is a cell of the feature map."""
    domain, library = network.domain, network.library
    longest = max(int((programs != END).sum(-1).max()), 1)
    # Feature maps are too large to copy, and only their attention channel is read.
    width = max(library.cells, len(domain.answers))
    values = torch.stack([sites[f"step.{step + 1}"][..., :width] for step in range(longest)], 2).cpu()
    attention, mean = values[..., : library.cells], values.mean(0)
    cells, peak = _attended(network, mean[..., : library.cells]), mean[..., : library.cells].argmax(-1)
    same_cells = (_attended(network, attention) == cells).all(-1).float().mean(0)
    same_peak = (attention.argmax(-1) == peak).float().mean(0)
    final = sites["result"].mean(0).cpu()

    reasons = []
    for row, (ids, invalid_at) in enumerate(
        zip(programs.cpu(), sites["invalid_at"][0].tolist(), strict=True)
    ):
        program, steps, slots = domain.decode(ids), [], set[int]()
        for at, token in enumerate(program[: invalid_at or None]):
            result: tuple[int, ...] | int | str
            if at + 1 == invalid_at:
                result, share = INVALID, 1.0
            elif token.output == SET:
                result, share = tuple(cells[row, at].nonzero()[:, 0].tolist()), float(same_cells[row, at])
                slots.update(result)
            elif token.output == OBJECT:
                result, share = int(peak[row, at]), float(same_peak[row, at])
                slots.add(result)
            elif library.passes_answers or at + 1 == len(program):
                probabilities = final[row] if at + 1 == len(program) else library.answers(mean[row, at])
                result, share = domain.answers[probabilities.argmax()], float(probabilities.max())
            else:
                result, share = "features", 1.0
            steps.append(Step(token.text, result, round(share, 3)))
        places = {slot: centres[row, slot].tolist() for slot in sorted(slots)}
        objects = tuple(SeenObject(slot, {}, (round(x, 1), round(y, 1))) for slot, (x, y) in places.items())
        reasons.append(Reasons(program, tuple(steps), objects))
    return reasons


def _attended(network: ModuleNetwork, attention: Float[Tensor, "... cells"]) -> Bool[Tensor, "... cells"]:
    """Off a grid, one object's attention spreads over its neighbours, and only the peak is named."""
    if isinstance(network.domain.layout, Grid):
        return attention > 0.5
    maps = attention.reshape(-1, *network.features.size)
    around = avg_pool2d(maps, 3, 1, 1, divisor_override=1)
    return ((maps == max_pool2d(maps, 3, 1, 1)) & (around > 0.5)).view(attention.shape)


_NUMBERS_AT_ONCE = 3_000_000  # in one step's results


@dataclass(frozen=True)
class ProbNMNPredictive(ProgramPredictive[ProbNMNModel]):
    modules_trained: bool = True
    _misfit = "the parser found no well-typed program"

    @property
    def runs_at_once(self) -> int:
        return min(super().runs_at_once, _NUMBERS_AT_ONCE // self.model.perception.library.width)

    @torch.no_grad()
    def seen(self, batch: Batch, chunk: Chunk, values: Sites | None = None) -> Batch:
        """An answer that changes with where the cells fall on the objects is in doubt."""
        if batch.images is None or not (view := chunk.number % self.views):
            return super().seen(batch, chunk, values)
        return replace(batch, features=self.model_of(chunk, values).perception.features(batch.images, view))

    @torch.no_grad()
    def outcomes(
        self, model: ProbNMNModel, batch: Batch, programs: Programs, weights: Weights
    ) -> Float[Tensor, "... outcomes"]:
        execution = run_distinct(model.perception, self.distinct(PERCEPTION, weights), programs, batch)
        failed = execution.invalid_at[..., None] > 0
        return torch.cat([execution.result * ~failed, failed], -1)

    def simulate(self, model: ProbNMNModel, batch: Batch, programs: Programs, weights: Weights) -> Simulated:
        """There is no scene, so the modules are asked to count its objects."""
        domain, answers = (
            self.model.domain,
            Categorical(self.outcomes(model, batch, programs, weights)).sample(),
        )
        if not {"scene", "count"} <= set(domain.operations):
            return Simulated(answers, None)
        counting = domain.encode(["scene.count"]).to(self.device).expand_as(programs)
        counts = self.outcomes(model, batch, counting, weights)[
            ..., FIRST_COUNT : FIRST_COUNT + domain.layout.slots + 1
        ]
        return Simulated(answers, Categorical(counts + 1e-12).sample())

    @torch.no_grad()
    def attention(self, asked: Split, program: str) -> list[Float[np.ndarray, "rows columns"] | None]:
        """On one question's image, the mean map of each step that gives a set or an object."""
        [(_, batch)] = self.batches(asked, False, 1, "attending")
        network, steps = self.model.perception, self.model.domain.program(program)
        programs = self.model.domain.encode([steps]).to(self.device)
        chunk = self.rounds[0][0]
        sites = self._sites(self.model_of(chunk), batch, programs[None], self.weights(chunk)[PERCEPTION])
        maps = (sites[f"step.{number + 1}"][:, 0, : network.library.cells] for number in range(len(steps)))
        return [
            None if token.is_answer else drawn.mean(0).view(network.features.size).cpu().numpy()
            for token, drawn in zip(steps, maps, strict=True)
        ]

    def whole_batch(self, split: Split, observe: bool, gold_scenes: bool, programs: bool) -> Batch:
        return (
            batch_with_pairs(self.model, split)
            if observe and programs
            else answer_batch(self.model, split, observe)
        )

    def _sites(self, model: ProbNMNModel, batch: Batch, programs: Programs, weights: Weights) -> Sites:
        sites = self._run(model, batch, programs, self.distinct(PERCEPTION, weights))
        return {name: site["value"] for name, site in sites.items()}

    def _trace(self, asked: QuestionBatch, batch: Batch, chunk: Chunk, **options: Any) -> PosteriorTrace:
        return super()._trace(asked, batch, chunk, executor=run_distinct)

    @torch.no_grad()
    def summarize(self, asked: QuestionBatch, batch: Batch) -> list[Prediction]:
        trace_of, network, invalid = (
            self.traces(asked, batch),
            self.model.perception,
            len(self.model.domain.answers),
        )
        assert batch.image_of is not None
        first, keys = [trace_of(chunk) for chunk in self.rounds[0]], list[Tensor]()

        def traces() -> Iterator[PosteriorTrace]:
            for trace in map(trace_of, self.chunks):
                keys.append(program_keys(trace["program"]))
                yield trace

        counts, draws = self._tally(traces())
        best, spread = counts.argmax(-1), program_spread(torch.cat(keys)).tolist()
        seldom_valid = counts.sum(-1) / self.draws < self.least_p_valid
        to_show = torch.from_numpy(np.where(seldom_valid, invalid, best)).to(self.device)
        centres = self._centres(asked, cell_centres(network.features.size, network.domain.layout.image_size))

        # The reasons come from the chunk that gives the answer the highest probability.
        chances, reasons = [answer_chances(trace, invalid) for trace in first], {}
        support = torch.stack([some.mean(0).take_along_dim(to_show[:, None], -1)[:, 0] for some in chances])
        for number in set(shown_in := support.argmax(0).tolist()):
            trace, chunk = first[number], self.rounds[0][number]
            values = {name: site["value"] for name, site in trace.sites.items()}
            programs, weight = (
                _chief_programs(trace["program"], chances[number], to_show),
                values[weight_site(PERCEPTION)],
            )
            weights = weight.reshape(-1, 1, *weight.shape[-2:])
            sites = self._sites(self.model_of(chunk, values), trace.batch, programs[None], weights)
            reasons[number] = attention_reasons(network, programs, sites, centres[batch.image_of.cpu()])
        return [
            self._prediction(
                q, draws[i], counts[i], best[i], reasons[shown_in[i]][i], program_spread=spread[i]
            )
            for i, q in enumerate(asked.usable)
        ]

    def _doubts(self) -> list[str]:
        return [] if self.modules_trained else ["the modules have not been trained"]


def _chief_programs(
    programs: Programs, outcomes: Float[Tensor, "draws questions outcomes"], outcome: Int[Tensor, "questions"]
) -> Int[Tensor, "questions steps"]:
    """For each question, the program whose draws add most to the probability of its outcome."""
    question = torch.arange(len(outcome), device=outcome.device)
    kind = distinct_rows(programs.flatten(0, 1))[1].view(len(programs), -1)
    support = ((kind[:, None] == kind) * outcomes[:, question, outcome]).sum(1)
    return programs[support.argmax(0), question]
