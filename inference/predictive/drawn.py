"""What CBNS's draws gave, and how much each counts in the vote."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cbns.executors.domain import Domain
from cbns.inference.predictive.checking import Checked
from cbns.inference.predictive.traces import PosteriorTrace
from cbns.inference.randomness import category_chances
from cbns.models.perception.scenes import UNKNOWN_KIND

_LOOSE_THE = 0.05  # how likely a speaker is to say "the" where several fit, against where one does
_FAIR_READING = 2.0  # nats, which the rarer reading of an ambiguous wording may leave unexplained
_SHOWN_UNKNOWN = 2 / 3  # of the draws, as in the others the unknown objects are left out

Counts = Float[np.ndarray, "questions answers"]


class Drawn(NamedTuple):
    answers: Int[Tensor, "draws questions"]
    guesses: Int[Tensor, "draws questions"]  # a failed draw has one too
    failed: Bool[Tensor, "draws questions"]
    ambiguous: Bool[Tensor, "draws questions"]
    programs: Int[Tensor, "draws questions steps"]
    having: Float[Tensor, "draws images values"]  # how many objects have each value
    unknown: Bool[Tensor, "draws images"]  # whether it has an object of no known kind

    @classmethod
    def of(cls, trace: PosteriorTrace) -> Self:
        runs, scene = trace.runs, trace.runs.scenes.scene
        exists = scene.exists.expand(trace.count, -1, -1)
        unknown = exists * trace[UNKNOWN_KIND] if UNKNOWN_KIND in trace.sites else 0 * exists
        return cls(
            trace["answer"],
            trace["result"].argmax(-1),
            trace["invalid_at"] > 0,
            runs.ambiguous,
            runs.programs.short().index_select(0, runs.program_of.flatten()).view(*runs.result.shape, -1),
            (scene.attributes * exists[..., None]).sum(-2),
            unknown.bool().any(-1),
        )

    @classmethod
    def joined(cls, chunks: Sequence[Self]) -> Self:
        whole = cls(*map(torch.cat, zip(*chunks, strict=True)))
        longest = int(whole.programs.flatten(0, 1).amax(0).count_nonzero())
        return whole._replace(programs=whole.programs[..., : longest + 1].long())

    def unexpressed(self, domain: Domain) -> Bool[Tensor, "draws questions"]:
        return steps_of(domain, self.programs, ["unexpressed"]).any(-1)

    def votes(
        self, domain: Domain, check: Checked | None
    ) -> tuple[Counts, Counts, Float[np.ndarray, "draws questions"]]:
        """The valid draws' answers, all the draws' guesses, and each draw's weight, whose mean is 1.

        A program loses weight to the others for the words that it leaves unexplained. Among the valid draws,
        those in which "the" fits one object take weight from those in which it fits several.
        """
        valid, weights = (self.answers < len(domain.answers)).cpu().numpy(), np.ones(self.answers.shape)
        if check:
            nats = (check.unexplained.sum(-1)[check.reading_of].astype(float) - _FAIR_READING).clip(min=0)
            weights = _shared_out(weights, -nats, ~self.unexpressed(domain).cpu().numpy())
        weights = _shared_out(weights, np.log(_LOOSE_THE) * self.ambiguous.cpu().numpy(), valid)
        counts, guessed = (
            np.stack(
                [
                    np.bincount(*one, len(domain.answers) + 1)[:-1]
                    for one in zip(given.T.cpu().numpy(), weights.T, strict=True)
                ]
            )
            for given in (self.answers, self.guesses)
        )
        return counts, guessed, weights

    def scene_spread(self) -> list[float]:
        """The square root of the counts' variance over their mean, which no order of the slots changes."""
        variance, mean = torch.var_mean(self.having.double(), 0, correction=0)
        return (variance.sum(-1) / mean.sum(-1).clamp(min=1)).sqrt().tolist()

    def any_unknown(self) -> list[float]:
        """By image, the chance that it has an object of no known kind."""
        return (self.unknown.double().mean(0) / _SHOWN_UNKNOWN).clamp(max=1).tolist()


def steps_of(
    domain: Domain, programs: Int[Tensor, "... steps"], operations: Sequence[str]
) -> Bool[Tensor, "... steps"]:
    """Where the programs run one of these operations."""
    marks = [False, *(token.operation in operations for token in domain.tokens)]
    if not any(marks):
        return torch.zeros_like(programs, dtype=torch.bool)
    return torch.tensor(marks, device=programs.device).take(programs)


def unknown_slots(trace: PosteriorTrace) -> Bool[Tensor, "images slots"] | None:
    return trace[UNKNOWN_KIND].mean(0) > 0.5 if UNKNOWN_KIND in trace.sites else None


def clearest_objects(domain: Domain, trace: PosteriorTrace) -> list[float]:
    """By image, the best chance of any slot that it holds a known object with its likeliest values."""
    exists, unknown = (
        trace.sites[name]["fn"].base_dist.probs.mean(0) for name in ("scene.exists", UNKNOWN_KIND)
    )
    attributes = (
        category_chances(trace.sites[f"scene.{name}"]["fn"].base_dist).mean(0) for name in domain.attributes
    )
    return torch.stack([exists, 1 - unknown, *(one.amax(-1) for one in attributes)]).prod(0).amax(-1).tolist()


def _shared_out(weights: np.ndarray, log_factors: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The draws `among` which weight is moved keep their total."""
    best = np.where(among, log_factors, -np.inf).max(0)
    moved = weights * np.exp(np.where(among, log_factors - best, -np.inf))
    scale = (weights * among).sum(0) / moved.sum(0).clip(min=np.finfo(float).tiny)
    return np.where(among, moved * scale, weights)
