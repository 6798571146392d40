"""What each draw of the weights predicts, with its programs and scenes summed out."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split
from cbns.executors.interpreter import distinct_rows
from cbns.inference.predictive.programs import ProgramPredictive
from cbns.inference.randomness import seeded

PROGRAMS = 8  # drawn under each draw of the weights
LIKELIHOOD_FLOOR = 1e-3  # so few programs cannot tell a smaller probability from 0
SOURCES = ("parser_epistemic", "parser_aleatoric", "perception_epistemic", "perception_aleatoric")

Outcomes = Float[Tensor, "programs draws questions outcomes"]


def log_likelihood(
    predictive: ProgramPredictive, split: Split, gold_scenes: bool
) -> Float[np.ndarray, "draws questions"]:
    """log p(answer | question, image, weights). Every question must be usable, and have a known answer."""
    columns = []
    for asked, batch in predictive.batches(split, gold_scenes, PROGRAMS, "likelihood"):
        answers = torch.tensor([split.domain.answers.index(q.answer or "") for q in asked.usable])
        chunks = [
            predictive.outcomes(batch, programs, weights)
            .mean(0)
            .cpu()[:, torch.arange(len(answers)), answers]
            for programs, weights in _programs(predictive, batch)
        ]
        columns.append(torch.cat(chunks))
    return torch.cat(columns, 1).double().clamp(LIKELIHOOD_FLOOR, 1).log().numpy()


def uncertainty(
    predictive: ProgramPredictive, split: Split, gold_scenes: bool
) -> Float[np.ndarray, "questions sources"]:
    """The chance that two draws disagree, shared among `SOURCES`. Every question must be usable."""
    rows = []
    for _, batch in predictive.batches(split, gold_scenes, PROGRAMS, "uncertainty"):
        programs, weights = next(_programs(predictive, batch))
        first, second = (
            predictive.outcomes(batch, programs, drawn) for drawn in (weights, weights.roll(1, 0))
        )
        rows.append(split_variance(first.double(), second.double()).cpu())
    shares = torch.cat(rows).numpy()
    if "parser" in predictive.guide.points:  # what was found there is noise in the draws of programs
        shares[:, 0], shares[:, 1] = 0, shares[:, :2].sum(-1)
    return shares


def split_variance(first: Outcomes, second: Outcomes) -> Float[Tensor, "questions sources"]:
    """The law of total variance, in the order that the model draws its variables.

    `second` has the same programs as `first`, under other weights in perception. Each term is how much
    oftener two answers agree when they share one more variable.
    """
    same_weights = first.square().sum(-1).mean((0, 1))
    same_program = (first * second).sum(-1).mean((0, 1))
    same_parser = _between_others(first, second).mean(0)
    nothing_shared = _between_others(first.mean(0), second.mean(0))
    agreement = torch.stack(
        [nothing_shared, same_parser, same_program, same_weights, same_weights * 0 + 1], -1
    )
    # Noise may put the estimates out of order.
    return agreement.clamp(max=1).cummax(-1).values.diff(dim=-1)


def _between_others(first: Tensor, second: Tensor) -> Tensor:
    """The mean product over pairs that differ along the first axis."""
    pairs = (first.sum(0) * second.sum(0)).sum(-1) - (first * second).sum((0, -1))
    return pairs / (len(first) * (len(first) - 1))


def _programs(
    predictive: ProgramPredictive, batch: Batch
) -> Iterator[tuple[Int[Tensor, "programs draws questions steps"], Float[Tensor, "draws 1 outputs inputs"]]]:
    """For each chunk of the draws, with perception's weights."""
    assert batch.words is not None
    first, same = distinct_rows(batch.words)
    words = batch.words[first].repeat(PROGRAMS, 1)
    for chunk in predictive.chunks:
        weights = predictive.weights(chunk)
        with seeded(predictive.device, predictive.seed, chunk, "programs", words.tolist()):
            drawn = predictive.parses(words, weights["parser"]).sample()
        yield drawn.unflatten(1, (PROGRAMS, -1)).transpose(0, 1)[:, :, same], weights["perception"]
