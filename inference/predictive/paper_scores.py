"""How the paper answers, by the best-ranked program that runs on the likeliest scene, and its own scores.

The scores are Eq. 9, 10 and 12 to 14. They say how steady the draws are, and are no probabilities. All work
in float64 from log probabilities, with the draws on the first axis, and all are finite.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from pyro import poutine
from torch import Tensor
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.text import Words
from cbns.domains.data.usable import UsableImages
from cbns.executors.bitmask import DrawnRuns
from cbns.executors.domain import Domain
from cbns.executors.programs import Program
from cbns.executors.scenes import Scene, one_hot_attributes
from cbns.inference.predictive.beam_search import beam_search, under_each_draw
from cbns.inference.predictive.prediction import Step
from cbns.inference.predictive.programs import Member
from cbns.inference.predictive.reasons import Reasons, typical_draws
from cbns.models.cbns import CBNSModel
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.perception.scenes import SceneNetwork, given_scene

EVEN_SHARE = 0.5
_READERS = ("filter", "query", "alike", "odd", "all_same", "commonest", "kinds")  # of their input's objects
_CONCEPT_EXPONENT = 2.0
_TINY = torch.finfo(torch.float64).tiny
_NEVER = -1e6  # stands for the logarithm of 0

LogProbs = Float[Tensor, "draws *rows"]


def log_moments(log_probs: LogProbs) -> tuple[Float[Tensor, "*rows"], Float[Tensor, "*rows"]]:
    """Of the probabilities' mean, and of their variance with the divisor M, which may be minus infinity."""
    log_probs = log_probs.double().clamp(min=_NEVER)
    top = log_probs.amax(0)
    variance, mean = torch.var_mean((log_probs - top).exp(), 0, correction=0)
    return top + mean.log(), 2 * top + variance.log()


def log_calibrated_probability(log_probs: LogProbs, variance_floor: float) -> Float[Tensor, "*rows"]:
    """Eq. 9, mean / (variance + floor). Where no draws differ, it ranks as the mean does."""
    log_mean, log_variance = log_moments(log_probs)
    return log_mean - log_variance.logaddexp(log_variance.new_tensor(math.log(max(variance_floor, _TINY))))


def steadiness(log_probs: LogProbs, exponent: float) -> Float[Tensor, "*rows"]:
    """Eq. 10 and Eq. 12: (1 - variance / mean) ** exponent."""
    log_mean, log_variance = log_moments(log_probs)
    return (1 - (log_variance - log_mean).exp()).clamp(0, 1) ** exponent


def concept_scores(log_probs: Float[Tensor, "draws *objects values"]) -> Float[Tensor, "*objects values"]:
    """Eq. 12. Their mean over an attribute's values is that attribute's score for the object."""
    return steadiness(log_probs, _CONCEPT_EXPONENT)


def image_scores(domain: Domain, objects: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
    """Each attribute's least score among the objects, or 1 if there are none."""
    return {name: min(map(itemgetter(name), objects.values()), default=1.0) for name in domain.attributes}


def step_scores(
    domain: Domain, program: Program, steps: Sequence[Step], objects: Mapping[int, Mapping[str, float]]
) -> list[float | None]:
    """Eq. 13, over the objects that a step looks at. None if it reads no attribute, or has no object."""
    scores: list[float | None] = []
    for step, token in enumerate(program[: len(steps)]):
        attribute = domain.attribute_of.get(token.argument or "", token.argument or "")
        given = steps[step - 1].result if token.operation in _READERS and step else ()
        if token.operation in ("find", "same"):
            given = tuple(objects)
        slots = (given,) if isinstance(given, int) else () if isinstance(given, str) else given
        read = [objects[slot][attribute] for slot in slots if slot in objects]
        scores.append(min(read) if read else None)
    return scores


def perception_score(steps: Sequence[float | None]) -> float:
    """The geometric mean in Eq. 14. It is 1 if no step has a score, as nothing was misread."""
    scores = [score for score in steps if score is not None]
    return math.prod(score ** (1 / len(scores)) for score in scores) if scores else 1.0


def answer_score(perception: float, program: float, perception_share: float) -> float:
    """Eq. 14, whose alpha is `perception_share`."""
    return perception**perception_share * program ** (1 - perception_share)


def tuned_share(
    perception: Float[np.ndarray, "questions"],
    program: Float[np.ndarray, "questions"],
    correct: Bool[np.ndarray, "questions"],
) -> float:
    """The share with the largest AUROC. Among equals, and without errors to go by, the nearest to even."""
    from sklearn.metrics import roc_auc_score  # slow to import

    if correct.all() or not correct.any():
        return EVEN_SHARE
    # Neither score is dropped: a model may make no error of one kind on the data that it was fitted on.
    shares = sorted((tenths / 10 for tenths in range(1, 10)), key=lambda share: abs(share - EVEN_SHARE))
    return max(shares, key=lambda a: round(roc_auc_score(correct, perception**a * program ** (1 - a)), 12))


_ROWS_AT_ONCE = 384


class Candidate(NamedTuple):
    program: Program
    probability: float  # the mean over the draws
    log_calibrated: float  # Eq. 9
    confidence: float  # Eq. 10
    agreement_loss: float  # Eq. 5


@torch.no_grad()
def ranked_beams(parsers: Sequence[Member], questions: Sequence[Words]) -> list[list[Candidate]]:
    """Each question's candidates, best first. The first parser finds them, and all of them score them."""
    model = parsers[0].model
    distinct, size = sorted(dict.fromkeys(questions), key=len), max(_ROWS_AT_ONCE // model.parts.beam, 1)
    found: dict[Words, list[Candidate]] = {}
    for start in tqdm(range(0, len(distinct), size), "parsing", unit="batch", delay=2):
        some = distinct[start : start + size]
        found |= dict(zip(some, _beams(parsers, some), strict=True))
    return [found[question] for question in questions]


@torch.no_grad()
def rescored(
    parsers: Sequence[Member], words: Int[Tensor, "rows words"], programs: Int[Tensor, "rows steps"]
) -> list[Candidate]:
    each, disagreement = [], []
    for model, weights in parsers:
        reading = SequenceDistribution(model.parser, words, weights[0]).read(programs)
        each.append(under_each_draw(model.parser, weights, reading.written(), len(words)))
        disagreement.append(reading.agreement_loss().double())
    log_probs, parts = torch.cat(each), model.parts
    columns = (
        log_moments(log_probs)[0].exp(),
        log_calibrated_probability(log_probs, parts.variance_floor),
        steadiness(log_probs, parts.program_confidence),
        torch.stack(disagreement).mean(0),
    )
    rows = zip(programs.cpu(), torch.stack(columns, -1).tolist(), strict=True)
    return [Candidate(model.domain.decode(ids), *scores) for ids, scores in rows]


@torch.no_grad()
def program_scores(
    parsers: Sequence[Member],
    words: Int[Tensor, "rows words"],
    programs: Int[Tensor, "rows steps"],
    drawn_from: Sequence[object],
) -> list[float]:
    """Eq. 10 alone, in float32. A distribution that they were `drawn_from` has read most programs."""
    known, each = {one.network: one for one in drawn_from if isinstance(one, SequenceDistribution)}, []
    for model, weights in parsers:
        parses = known.get(model.parser) or SequenceDistribution(model.parser, words, weights[0])
        written = parses.of(words).written(programs)
        each.append(under_each_draw(model.parser, weights, written, len(words), torch.float32))
    return steadiness(torch.cat(each), parsers[0].model.parts.program_confidence).tolist()


def _beams(parsers: Sequence[Member], questions: Sequence[Words]) -> Iterator[list[Candidate]]:
    model, weights = parsers[0]
    parts, words = model.parts, model.vocabulary.encode(questions).to(weights.device)
    searched = weights if parts.averaging else weights.mean(0, keepdim=True)
    programs, scores = beam_search(model.parser, words, searched, parts.beam, mean_logits=True)
    found = scores.isfinite()
    candidates = iter(rescored(parsers, words[found.nonzero()[:, 0]], programs[found]))
    for count in found.sum(-1).tolist():
        beam = [next(candidates) for _ in range(count)]
        yield (
            sorted(beam, key=lambda candidate: -candidate.log_calibrated)
            if parts.calibrated_ranking
            else beam
        )


_PIXELS_AT_ONCE = 1_000_000


class ScoredScenes(NamedTuple):
    objects: Objects
    scores: Float[Tensor, "images slots attributes"]  # of Eq. 12


@torch.no_grad()
def likeliest_scenes(
    model: CBNSModel, weights: Float[Tensor, "draws hidden inputs"], slots: Any
) -> ScoredScenes:
    domain, perception = model.domain, model.perception
    presence, embeddings, place = perception.read(slots, weights[:, None])
    choices, scores = [], []
    for concepts, embedding in zip(perception.concepts, embeddings, strict=True):
        each = concepts(embedding).double().log_softmax(-1)
        steady, at_mean = concept_scores(each), concepts(embedding.mean(0)).softmax(-1)
        choices.append((steady * at_mean if model.parts.concept_confidence else at_mean).argmax(-1))
        scores.append(steady.mean(-1))
    exists = presence.sigmoid().mean(0) > 0.5
    centres, relations = perception.likeliest_places(slots, place, one_hot_attributes(domain, choices))
    objects = Objects(exists, torch.stack(choices, -1), centres, relations)
    return ScoredScenes(objects, torch.stack(scores, -1))


@torch.no_grad()
def perceived_scenes(
    model: CBNSModel,
    weights: Float[Tensor, "draws hidden inputs"],
    images: UsableImages,
    names: Sequence[str],
) -> Objects:
    (width, height), look = model.domain.layout.image_size, cast(SceneNetwork, model.perception).slots
    size, found = min(max(_PIXELS_AT_ONCE // (width * height), 1), 256), []
    for start in tqdm(range(0, len(names), size), "perceiving", unit="batch", delay=2):
        batch = Batch(images=torch.stack([images.pixels(name) for name in names[start : start + size]]))
        found.append(likeliest_scenes(model, weights, look(batch.to(weights.device), views=False)).objects)
    return Objects(*map(torch.cat, zip(*found, strict=True)))


@torch.no_grad()
def decide(
    domain: Domain,
    beams: list[list[Candidate]],
    likeliest: Objects,
    drawn: DrawnRuns,
    centres: Float[Tensor, "images slots 2"],
) -> tuple[list[int], list[Reasons]]:
    """Each question's answer and its reasons. A step's agreement is among the scenes that were `drawn`."""
    width, image_of = max(map(len, beams)), drawn.image_of
    filled = [beam[min(rank, len(beam) - 1)].program for rank in range(width) for beam in beams]
    candidates = domain.encode(filled).to(image_of.device).unflatten(0, (width, -1))
    with poutine.block():
        scene = given_scene(domain, likeliest)
    rank = (
        (DrawnRuns.of(domain, candidates, scene, image_of).invalid_at == 0).byte().argmax(0)
    )  # or the first
    programs = candidates[rank, torch.arange(len(beams), device=rank.device)]

    fields = zip(vars(scene).values(), vars(drawn.scenes.scene).values(), strict=True)
    stacked: list[Any] = [None if one is None else torch.cat([one[None], others]) for one, others in fields]
    scenes = Scene(*stacked)
    draws = len(scenes.exists)
    runs = DrawnRuns.of(domain, programs.expand(draws, -1, -1), scenes, image_of)
    first = (torch.arange(draws, device=rank.device) == 0)[:, None].expand(-1, len(beams))
    return runs.result[0].tolist(), typical_draws(domain, runs, first, centres)
