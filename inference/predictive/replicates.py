"""Whole data sets as the model would make them: one for each draw of the weights, from guide or prior."""

from collections.abc import Callable
from typing import NamedTuple, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor

from cbns.domains.data.splits import Split
from cbns.executors.domain import END
from cbns.executors.errors import InputError
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.programs import with_programs
from cbns.inference.randomness import seeded
from cbns.models.priors import LogUniform, Prior, Weight, WeightPrior, flat_prior, is_improper, look_at
from cbns.models.prob_nmn import ProbNMNModel

_SAMPLED = ", ".join(
    str(family.__struct_config__.tag) for family in get_args(Prior) if family is not LogUniform
)


class Replicates(NamedTuple):
    answers: Int[np.ndarray, "draws questions"]  # into `Domain.answers`; one past them where invalid
    lengths: Int[np.ndarray, "draws questions"]  # of the programs
    objects: Int[np.ndarray, "draws questions"] | None  # in each question's scene, if the model can say


def replicate(
    predictive: PosteriorPredictive, split: Split, gold_scenes: bool, from_prior: bool
) -> Replicates:
    """Every question must be usable. Its answer, program and scene labels are never read.

    `predict` shares its noise between equal questions, which would make a statistic over many vary too much.
    """
    predictive = with_programs(predictive)
    model, device = predictive.model, predictive.device
    if from_prior:
        predictive = predictive.drawing_from(prior_weights(predictive, gold_scenes))
    columns = []
    for number, (_, batch) in enumerate(predictive.batches(split, gold_scenes, 1, "replicating")):
        assert batch.words is not None
        chunks = []
        for chunk in predictive.chunks:
            weights = predictive.weights(chunk)
            with seeded(device, predictive.seed, "replicate", number, chunk), torch.no_grad():
                if from_prior and _has_program_prior(predictive):
                    programs = (
                        model.program_prior().expand((len(weights["parser"]), batch.questions)).sample()
                    )
                else:
                    programs = predictive.parses(batch.words, weights["parser"]).sample()
                answers, objects = predictive.simulate(batch, programs, weights["perception"])
            lengths = (programs != END).cumprod(-1).sum(-1)
            chunks.append(torch.stack([answers, lengths, *([] if objects is None else [objects])]).cpu())
        columns.append(torch.cat(chunks, 1).short())
    answers, lengths, *counted = torch.cat(columns, 2).numpy()
    return Replicates(answers, lengths, counted[0] if counted else None)


def prior_weights(
    predictive: PosteriorPredictive, gold_scenes: bool
) -> Callable[[str, int], Float[Tensor, "draws outputs inputs"]]:
    """Refuses a prior that cannot be sampled, unless its layer has no part in the prior predictive."""
    model, drawn = predictive.model, set(predictive.layers(gold_scenes))
    if _has_program_prior(predictive):  # it needs no parser, and point weights are parameters of its modules
        drawn = set() if model.priors["perception"] is flat_prior else {"perception"}
    for part in sorted(drawn):
        with seeded(predictive.device, "look"):
            name = _if_it_cannot_be_sampled(model.priors[part], model.random_head(part).weight_template())
        if name:
            raise InputError(
                f"the {part} layer's prior is {name}, which cannot be sampled, so it has no prior "
                f"predictive. These can: {_SAMPLED}"
            )

    def sample(part: str, draws: int) -> Tensor:
        if part not in drawn:
            return predictive.guide.sample(part, draws)
        with poutine.block():  # in turn, as a user's own prior need not broadcast
            return torch.stack([model.draw_weight(part) for _ in range(draws)]).detach()

    return sample


def _has_program_prior(predictive: PosteriorPredictive) -> bool:
    return isinstance(predictive.model, ProbNMNModel) and predictive.model.reconstructor is not None


def _if_it_cannot_be_sampled(prior: WeightPrior, like: Weight) -> str | None:
    """What to call it."""
    try:
        weights = look_at(prior, like)[0]
        weights.sample()
    except NotImplementedError:
        return "a density alone"
    return "flat" if prior is flat_prior else "log-uniform" if is_improper(weights) else None
