"""What each draw of the weights predicts, with its programs and scenes summed out."""

from collections.abc import Iterator

import numpy as np
import pyro
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split
from cbns.executors.errors import InputError
from cbns.executors.interpreter import distinct_rows
from cbns.inference.predictive.chunks import Chunk
from cbns.inference.predictive.programs import ProgramPredictive, beam_log_probs, shared_beam
from cbns.inference.randomness import seeded
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.program_model import PARSER, PERCEPTION

PROGRAMS = 8  # in a beam, or drawn under each draw of the weights
LIKELIHOOD_FLOOR = 1e-12  # for an answer that no program of the beam can give
SOURCES = ("parser_epistemic", "parser_aleatoric", "perception_epistemic", "perception_aleatoric")
_BEAM_DRAWS = 16

Outcomes = Float[Tensor, "programs draws questions outcomes"]


@torch.no_grad()
def log_likelihood(
    predictive: ProgramPredictive, split: Split, gold_scenes: bool
) -> Float[np.ndarray, "draws questions"]:
    """log p(answer | question, image, weights), given that the program is in one beam that all draws share.

    Every question must be usable, and have a known answer.
    """
    columns, parsers = [], predictive.members(PARSER, _BEAM_DRAWS, "beam")
    for asked, batch in predictive.batches(split, gold_scenes, PROGRAMS, "likelihood"):
        assert batch.words is not None
        answers = torch.tensor([split.domain.answers.index(q.answer or "") for q in asked.usable])
        first, same = distinct_rows(batch.words)
        beam, scores = shared_beam(parsers, words := batch.words[first], PROGRAMS)
        if not (found := scores.isfinite())[:, 0].all():
            raise _not_a_number("a program's probability")
        programs, chunks = torch.where(found[..., None], beam, beam[:, :1])[same].transpose(0, 1)[:, None], []
        for chunk in predictive.chunks:
            model, weights = predictive.model_of(chunk), predictive.weights(chunk)
            shares = beam_log_probs(model, weights[PARSER][:, 0], words, beam, found).softmax(-1)[:, same]
            with pyro.validation_enabled(False):
                outcomes = predictive.outcomes(
                    model, predictive.seen(batch, chunk), programs, weights[PERCEPTION]
                )
            right = outcomes[..., torch.arange(len(answers)), answers].permute(1, 2, 0)
            chunks.append((shares * right).sum(-1).cpu())
        columns.append(torch.cat(chunks))
    if (chances := torch.cat(columns, 1)).isnan().any():
        raise _not_a_number(
            f"the likelihood of {int(chances.isnan().any(0).sum()):,} of {len(split):,} answers"
        )
    return chances.clamp(LIKELIHOOD_FLOOR, 1).log().numpy()


def _not_a_number(what: str) -> InputError:
    return InputError(
        f"{what} is not a number, as some draws of the weights overflow; see their sizes in layers()"
    )


@torch.no_grad()
def uncertainty(
    predictive: ProgramPredictive, split: Split, gold_scenes: bool
) -> Float[np.ndarray, "questions sources"]:
    """The chance that two draws disagree, shared among `SOURCES`. Every question must be usable."""
    rows, chunks = [], predictive.rounds[0]
    for _, batch in predictive.batches(split, gold_scenes, PROGRAMS, "uncertainty"):
        programs = torch.cat(list(_programs(predictive, batch, chunks)), 1)
        # Each program meets its own draw's perception, and then that of another draw picked at random.
        order = torch.from_numpy(np.random.default_rng(0).permutation(programs.shape[1])).to(programs.device)
        other = order.roll(1)[order.argsort()]
        first = _outcomes(predictive, batch, chunks, programs)
        second = _outcomes(predictive, batch, chunks, programs[:, other])[:, other.argsort()]
        rows.append(split_variance(first.double(), second.double()).cpu())
    shares = torch.cat(rows).numpy()
    if not chunks[1:] and PARSER in predictive.guide.points:  # what was found there is noise in the programs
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
    predictive: ProgramPredictive, batch: Batch, chunks: list[Chunk]
) -> Iterator[Int[Tensor, "programs _ questions steps"]]:
    assert batch.words is not None
    first, same = distinct_rows(batch.words)
    words = batch.words[first].repeat(PROGRAMS, 1)
    for chunk in chunks:
        parses = SequenceDistribution(
            predictive.model_of(chunk).parser, words, predictive.weights(chunk)[PARSER]
        )
        with seeded(predictive.device, predictive.seed, chunk.number, "programs", words.tolist()):
            drawn = parses.sample()
        yield drawn.unflatten(1, (PROGRAMS, -1)).transpose(0, 1)[:, :, same]


def _outcomes(
    predictive: ProgramPredictive,
    batch: Batch,
    chunks: list[Chunk],
    programs: Int[Tensor, "programs draws questions steps"],
) -> Outcomes:
    each = [
        predictive.outcomes(
            predictive.model_of(chunk),
            predictive.seen(batch, chunk),
            some,
            predictive.weights(chunk)[PERCEPTION],
        )
        for chunk, some in zip(chunks, programs.split([chunk.size for chunk in chunks], 1), strict=True)
    ]
    return torch.cat(each, 1)
