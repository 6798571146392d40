"""Coherence and sensitivity: programs from p(z | a, i), by rejection from p(z) p(a | z, i) (appendix, 6)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cbns.domains.data.batch import Batch
from cbns.domains.data.images import Picture
from cbns.executors.programs import Program
from cbns.inference.predictive.prob_nmn import ProbNMNPredictive
from cbns.inference.randomness import seeded
from cbns.inference.scoring.coding import reconstruct
from cbns.models.parsers.program_priors import OwnProgramPrior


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
        draws: How many programs were drawn from the prior.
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
        if not self.matches:
            return f"{self.answer}: none of {self.draws:,} sampled programs gave this answer"
        lines = (f"  {row.probability:7.2%}  {row.question}?\n{'':11}{row.program}" for row in self.programs)
        return "\n".join([f"{self.answer}: from {self.matches:,} of {self.draws:,} sampled programs", *lines])


class Sensitivity(dict[str, Coherence]):
    """A dictionary with a `Coherence` for each answer, all from one set of draws."""

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.values()))


@torch.no_grad()
def sample_programs(
    predictive: ProbNMNPredictive, picture: Picture, answers: Sequence[str], top: int
) -> Sensitivity:
    model, device, draws = predictive.model, predictive.device, predictive.draws
    domain, prior = model.domain, model.program_prior()
    batch = Batch(images=picture.pixels[None], image_of=torch.zeros(1, dtype=torch.long)).to(device)
    programs, outcomes, given = list[Program](), [], []
    with seeded(device, predictive.seed, "coherence"):
        for chunk in predictive.chunks:
            ids, weights = prior.expand((chunk.size, 1)).sample(), predictive.weights(chunk)["perception"]
            outcome = predictive.outcomes(predictive.model_of(chunk), batch, ids, weights)[:, 0]
            programs += map(domain.decode, ids[:, 0].cpu())
            outcomes.append(torch.cat([outcome, prior.log_prob(ids)], -1).double().cpu())
            given += torch.multinomial(outcome, 1)[:, 0].tolist()
    table, times = torch.cat(outcomes), Counter(programs)
    # A user's prior may spread one program over many rows, which differ after END, so its draws are counted.
    if isinstance(model.program_prior, OwnProgramPrior):
        table[:, -1] = torch.tensor([times[program] / draws for program in programs])
    else:
        table[:, -1].exp_()

    found = Sensitivity()
    for answer in answers:
        column = domain.answers.index(answer)
        p_answer: dict[Program, float] = {z: 0.0 for z, a in zip(programs, given, strict=True) if a == column}
        joint = dict(p_answer)
        for program, likelihood, p_program in zip(programs, *table[:, [column, -1]].T.tolist(), strict=True):
            if program in p_answer:
                p_answer[program] += likelihood / times[program]
                joint[program] = p_program * p_answer[program]
        best, evidence = sorted(joint, key=lambda z: -joint[z])[:top], float(table[:, column].mean())
        rows = (
            SampledProgram(str(z), " ".join(words), min(joint[z] / evidence, 1), p_answer[z])
            for z, words in zip(best, reconstruct(model, best), strict=True)
        )
        found[answer] = Coherence(answer, draws, given.count(column), tuple(rows))
    return found
