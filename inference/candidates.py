"""The paper's parse of a question: a beam of programs, each scored under every draw of the weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from cbns.domains.text import Words
from cbns.executors.programs import Program
from cbns.inference.beam_search import beam_search
from cbns.inference.paper_scores import log_calibrated_probability, log_moments, steadiness
from cbns.models.cbns_model import CBNSModel
from cbns.models.sequences import Reading, SequenceDistribution

_ROWS_AT_ONCE = 384

Draws = Float[Tensor, "draws hidden inputs"]


class Candidate(NamedTuple):
    program: Program
    probability: float  # the mean over the draws
    log_calibrated: float  # Eq. 9
    confidence: float  # Eq. 10
    agreement_loss: float  # Eq. 5


@torch.no_grad()
def ranked_beams(model: CBNSModel, weights: Draws, questions: Sequence[Words]) -> list[list[Candidate]]:
    """Each question's candidates, best first."""
    distinct, size = sorted(dict.fromkeys(questions), key=len), max(_ROWS_AT_ONCE // model.parts.beam, 1)
    found: dict[Words, list[Candidate]] = {}
    for start in tqdm(range(0, len(distinct), size), "parsing", unit="batch", delay=2):
        some = distinct[start : start + size]
        found |= dict(zip(some, _beams(model, weights, some), strict=True))
    return [found[question] for question in questions]


@torch.no_grad()
def rescored(
    model: CBNSModel, weights: Draws, words: Int[Tensor, "rows words"], programs: Int[Tensor, "rows steps"]
) -> list[Candidate]:
    reading, parts = SequenceDistribution(model.parser, words, weights[0]).read(programs), model.parts
    log_probs = _under_each_draw(model, weights, reading)
    columns = (
        log_moments(log_probs)[0].exp(),
        log_calibrated_probability(log_probs, parts.variance_floor),
        steadiness(log_probs, parts.program_confidence),
        reading.agreement_loss().double(),
    )
    rows = zip(programs.cpu(), torch.stack(columns, -1).tolist(), strict=True)
    return [Candidate(model.domain.decode(ids), *scores) for ids, scores in rows]


def _beams(model: CBNSModel, weights: Draws, questions: Sequence[Words]) -> Iterator[list[Candidate]]:
    parts, words = model.parts, model.parser.vocabulary.encode(questions).to(weights.device)
    searched = weights if parts.averaging else weights.mean(0, keepdim=True)
    programs, scores = beam_search(model.parser, words, searched, parts.beam, mean_logits=True)
    found = scores.isfinite()
    candidates = iter(rescored(model, weights, words[found.nonzero()[:, 0]], programs[found]))
    for count in found.sum(-1).tolist():
        beam = [next(candidates) for _ in range(count)]
        yield sorted(beam, key=lambda own: -own.log_calibrated) if parts.calibrated_ranking else beam


def _under_each_draw(model: CBNSModel, weights: Draws, reading: Reading) -> Float[Tensor, "draws rows"]:
    """In float64, as a float32 softmax is exactly 1 long before the draws agree."""
    running = reading.running
    logits = model.parser.head(reading.features[running], weights[:, None]).double()
    log_probs = logits.masked_fill_(~reading.allowed[running], -torch.inf).log_softmax(-1)
    chosen = log_probs.take_along_dim(reading.tokens[running][None, :, None], -1)[..., 0]
    return chosen.new_zeros(len(weights), *running.shape).masked_scatter_(running, chosen).sum(-1)
