"""Whole data sets as the model would make them: one for each draw of the weights, from guide or prior."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from jaxtyping import Int
from pyro import poutine
from torch import Tensor
from torch.nn.functional import pad

from cbns.domains.data.splits import Split
from cbns.executors.domain import END
from cbns.executors.errors import InputError
from cbns.guides.model_guides import RandomLayers
from cbns.inference.predictive.posterior import PosteriorPredictive, Source
from cbns.inference.predictive.programs import with_programs
from cbns.inference.randomness import seeded
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.priors import (
    LogUniform,
    Posterior,
    Prior,
    Weight,
    WeightPrior,
    flat_prior,
    is_improper,
    look_at,
)
from cbns.models.prob_nmn import ProbNMNModel
from cbns.models.program_model import PARSER, PERCEPTION

_SAMPLED = ", ".join(
    str(family.__struct_config__.tag) for family in get_args(Prior) if family not in (LogUniform, Posterior)
)


class Replicates(NamedTuple):
    answers: Int[np.ndarray, "draws questions"]  # into `Domain.answers`; one past them where invalid
    lengths: Int[np.ndarray, "draws questions"]  # of the programs
    objects: Int[np.ndarray, "draws questions"] | None  # in each question's scene, if the model can say
    programs: Int[np.ndarray, "draws questions steps"] | None = None
    scenes: Int[np.ndarray, "draws questions slots attributes"] | None = None  # -1 in an empty slot


def replicate(
    predictive: PosteriorPredictive, split: Split, gold_scenes: bool, from_prior: bool, whole: bool = False
) -> Replicates:
    """Every question must be usable. Its answer, program and scene labels are never read.

    Only `whole` keeps the programs and the scenes. `predict` shares its noise between equal questions, which
    would make a statistic over many vary too much.
    """
    predictive = with_programs(predictive)
    if from_prior:
        predictive = replace(predictive, source=prior_weights(predictive, gold_scenes))
    columns = []
    for number, (_, batch) in enumerate(predictive.batches(split, gold_scenes, 1, "replicating")):
        assert batch.words is not None
        chunks = []
        for chunk in predictive.chunks:
            model, weights = predictive.model_of(chunk), predictive.weights(chunk)
            with (
                seeded(predictive.device, predictive.seed, "replicate", number, chunk.number),
                torch.no_grad(),
            ):
                if from_prior and _has_program_prior(predictive):
                    programs = model.program_prior().expand((chunk.size, batch.questions)).sample()
                else:
                    programs = SequenceDistribution(model.parser, batch.words, weights[PARSER]).sample()
                made = predictive.simulate(
                    model, predictive.seen(batch, chunk), programs, weights[PERCEPTION]
                )
            lengths = (programs != END).cumprod(-1).sum(-1)
            chunks.append([made.answers, lengths, made.objects, *((programs, made.values) if whole else ())])
        columns.append(joined(chunks, 0))
    arrays: list[Any] = [None if some is None else some.numpy() for some in joined(columns, 1)]
    return Replicates(*arrays)


def joined(rows: Sequence[Sequence[Any]], axis: int) -> list[Tensor | None]:
    """Each column as one small tensor. Gold scenes differ in their slots, and the extra ones are empty."""

    def join(column: Sequence[Tensor]) -> Tensor:
        if column[0].dim() == 4:
            slots = max(some.shape[2] for some in column)
            column = [pad(some, (0, 0, 0, slots - some.shape[2]), value=-1) for some in column]
        return torch.cat([some.short().cpu() for some in column], axis)

    return [None if column[0] is None else join(column) for column in zip(*rows, strict=True)]


def prior_weights(predictive: PosteriorPredictive, gold_scenes: bool) -> Source:
    """Refuses a prior that cannot be sampled, unless its layer has no part in the prior predictive."""
    model, drawn = predictive.model, set(predictive.layers(gold_scenes))
    if _has_program_prior(predictive):  # it needs no parser, and point weights are parameters of its modules
        drawn = {one for one in predictive.guide.layers_of(PERCEPTION) if model.priors[one] is not flat_prior}
    for layer in sorted(drawn):
        with seeded(predictive.device, "look"):
            name = _if_it_cannot_be_sampled(model.priors[layer], model.template(layer))
        if name:
            raise InputError(
                f"the {layer} layer's prior is {name}, which cannot be sampled, so it has no prior "
                f"predictive. These can: {_SAMPLED}"
            )

    def sample(guide: RandomLayers, layer: str, draws: int) -> Tensor:
        if layer not in drawn:
            return guide.sample(layer, draws)
        with poutine.block():  # in turn, as a user's own prior need not broadcast
            return torch.stack([guide.model.draw_weight(layer) for _ in range(draws)]).detach()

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
