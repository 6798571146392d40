"""Coherence and sensitivity: programs from p(z | a, i), which is in proportion to p(z) p(a | z, i).

The appendix draws from p(z) and rejects. A prior seldom draws a query, so here it is held to the programs
that give the answer's kind, each draw is weighted to undo that, and a beam adds the prior's likeliest.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.images import Picture
from cbns.executors.domain import Domain
from cbns.executors.programs import BOOLEAN, INTEGER, Program
from cbns.inference.predictive.beam_search import beam_search
from cbns.inference.predictive.prob_nmn import ProbNMNPredictive
from cbns.inference.randomness import seeded
from cbns.inference.scoring.coding import reconstruct
from cbns.models.parsers.program_priors import OwnProgramPrior
from cbns.models.program_model import PERCEPTION

_CANDIDATES = 256  # from the beam, and as many of the draws
_WEIGHT_DRAWS = 8


class SampledProgram(NamedTuple):
    """One program that gave the answer a for the image i.

    Attributes:
        program: The program z, in its printed form.
        question: The likeliest question for it, under p(x | z).
        probability: p(z | a, i), the chance of this program given the answer.
        p_answer: p(a | z, i), the chance of the answer given this program.
    """

    program: str
    question: str  # the likeliest under p(x | z)
    probability: float  # p(z | a, i)
    p_answer: float  # p(a | z, i)


@dataclass(frozen=True, repr=False)
class Coherence:
    """What the model would ask of an image to get this answer.

    Attributes:
        answer: The answer that was asked for.
        draws: How many programs were drawn from the prior, among those that give this kind of answer.
        matches: How many of them gave the answer.
        programs: The likeliest among those, each as a `SampledProgram`.

    Example:
        ```python
        for row in model.coherence("shapes.png", "yes").programs:
            print(row.question, row.probability)
        ```
    """

    answer: str
    draws: int
    matches: int  # the draws that gave the answer
    programs: tuple[SampledProgram, ...]  # the likeliest among them

    def to_dict(self) -> dict[str, Any]:
        """All of it, ready for JSON.

        Example:
            ```python
            print(json.dumps(model.coherence("shapes.png", "yes").to_dict()))
            ```
        """
        return vars(self) | {"programs": [row._asdict() for row in self.programs]}

    def __repr__(self) -> str:
        if not self.programs:
            return f"{self.answer}: none of {self.draws:,} sampled programs gave this answer"
        lines = (f"  {row.probability:7.2%}  {row.question}?\n{'':11}{row.program}" for row in self.programs)
        return "\n".join([f"{self.answer}: from {self.matches:,} of {self.draws:,} sampled programs", *lines])


class Sensitivity(dict[str, Coherence]):
    """A dictionary with a `Coherence` for each answer, and one set of draws for each kind of answer."""

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.values()))


class _Draws(NamedTuple):
    programs: list[Program]
    answers: list[int]  # that each gave
    evidence: Float[Tensor, "outcomes"]  # p(a | i), for the answers of their kind
    p_program: dict[Program, float]  # of these, and of the beam's


@torch.no_grad()
def sample_programs(
    predictive: ProbNMNPredictive, picture: Picture, answers: Sequence[str], top: int
) -> Sensitivity:
    domain, found = predictive.model.domain, dict[str, Coherence]()
    batch = Batch(images=picture.pixels[None], image_of=torch.zeros(1, dtype=torch.long))
    batch, by_kind = batch.to(predictive.device), defaultdict(list)
    for answer in answers:
        by_kind[_kind(domain, answer)].append(answer)
    for kind, of_kind in by_kind.items():
        with seeded(predictive.device, predictive.seed, "coherence"):
            drawn = _draw(predictive, batch, kind)
        found |= {answer: _likeliest(predictive, batch, drawn, answer, top) for answer in of_kind}
    return Sensitivity({answer: found[answer] for answer in answers})


def _kind(domain: Domain, answer: str) -> str:
    """The type of the programs that can give it."""
    return domain.attribute_of.get(answer, INTEGER if answer.isdecimal() else BOOLEAN)


def _draw(predictive: ProbNMNPredictive, batch: Batch, kind: str) -> _Draws:
    domain = predictive.model.domain
    network: Any = predictive.model.program_prior
    endings = [number for number, token in enumerate(domain.tokens, 1) if token.output == kind]
    own = isinstance(network, OwnProgramPrior)
    held = network if own or not endings else network.writing_by(network.grammar.ending_like(endings))
    prior, proposal, drawn = network(), held(), list[Program]()
    outcomes, log_priors, weighted = [], [], []
    for chunk in predictive.chunks:
        ids, weights = proposal.expand((chunk.size, 1)).sample(), predictive.weights(chunk)[PERCEPTION]
        outcomes.append(predictive.outcomes(predictive.model_of(chunk), batch, ids, weights)[:, 0].double())
        log_priors.append(prior.log_prob(ids).double())
        weighted.append(outcomes[-1] * (log_priors[-1] - proposal.log_prob(ids)).exp())
        drawn += map(domain.decode, ids[:, 0].cpu())
    if own:  # it may spread one program over many rows, which differ after END, so its draws are counted
        p_program = {program: times / len(drawn) for program, times in Counter(drawn).items()}
    else:
        p_program = dict(zip(drawn, torch.cat(log_priors)[:, 0].exp().tolist(), strict=True))
        [beam], [scores] = beam_search(held, proposal.words, network.weight[None], _CANDIDATES)
        beam = beam[scores.isfinite()]
        p_program |= zip(map(domain.decode, beam.cpu()), prior.log_prob(beam).exp().tolist(), strict=True)
    answers = torch.multinomial(torch.cat(outcomes), 1)[:, 0].tolist()
    return _Draws(drawn, answers, torch.cat(weighted).mean(0), p_program)


def _likeliest(
    predictive: ProbNMNPredictive, batch: Batch, drawn: _Draws, answer: str, top: int
) -> Coherence:
    domain = predictive.model.domain
    column, by_prior = (
        domain.answers.index(answer),
        sorted(drawn.p_program, key=lambda z: -drawn.p_program[z]),
    )
    matched = {z for z, given in zip(drawn.programs, drawn.answers, strict=True) if given == column}
    tried = [*by_prior[:_CANDIDATES], *[z for z in by_prior if z in matched][: max(_CANDIDATES, top)]]
    chances = _chances(predictive, batch, domain.encode(tried).to(predictive.device))
    rows = zip(tried, chances[:, column].tolist(), chances.argmax(-1).tolist(), strict=True)
    p_answer = {z: chance for z, chance, likeliest in rows if z in matched or likeliest == column}
    joint = {z: drawn.p_program[z] * chance for z, chance in p_answer.items()}
    best = sorted(joint, key=lambda z: -joint[z])[:top]
    evidence = max(float(drawn.evidence[column]), sum(joint.values()))  # the draws may have missed these
    programs = (
        SampledProgram(str(z), " ".join(words), joint[z] / evidence, p_answer[z])
        for z, words in zip(best, reconstruct(predictive.model, best), strict=True)
    )
    return Coherence(answer, predictive.draws, drawn.answers.count(column), tuple(programs))


def _chances(
    predictive: ProbNMNPredictive, batch: Batch, programs: Int[Tensor, "programs steps"]
) -> Float[Tensor, "programs outcomes"]:
    """p(a | z, i), as the mean over draws of the modules' weights."""
    each = [
        predictive.outcomes(model, batch, programs[:, None, None], weights[:, None]).mean((1, 2))
        for model, weights in predictive.members(PERCEPTION, _WEIGHT_DRAWS, "coherence")
    ]
    return torch.stack(each).mean(0)
