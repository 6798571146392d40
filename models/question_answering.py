"""What every model shares: a parser and perception with one random layer each, and the answer's site."""

from collections.abc import Mapping
from typing import TypeVar

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.batch import Batch
from cbns.domains.dataset import UNLABELLED
from cbns.executors.domain import Domain
from cbns.executors.walk import Walk
from cbns.models.parameters import declare_parameters
from cbns.models.parser import PaperParser, Parser
from cbns.models.prefix import Prefixed
from cbns.models.priors import WeightPrior, for_pyro
from cbns.models.random_head import RandomHead

PARTS = ("parser", "perception")
Priors = WeightPrior | Mapping[str, WeightPrior]
Choice = TypeVar("Choice")


class QuestionAnswering(nn.Module):
    parser: Parser | PaperParser

    def __init__(self, domain: Domain, prior: Priors, kl_weights: Mapping[str, float]) -> None:
        super().__init__()
        self.domain, self.priors, self.kl_weights = domain, by_part(prior), kl_weights

    def head(self, part: str) -> RandomHead:
        return getattr(self, part).head

    def draw_weights(self, batch: Batch) -> dict[str, Tensor]:
        weights = {}
        for part in random_parts(batch):
            declare_parameters(part, self.get_submodule(part))
            with poutine.scale(scale=self.kl_weights[part]):
                weights[part] = beside_rows(batch.weights[part] if batch.weights else self.draw_weight(part))
        return weights

    def draw_weight(self, part: str) -> Float[Tensor, "... outputs inputs"]:
        with Prefixed(f"{part}."):
            return pyro.sample("weight", for_pyro(self.priors[part](self.head(part).weight_template())))

    def plate(self, name: str, rows: int, total: float | None) -> pyro.plate:
        """Only the number of rows matters, as no parameter is indexed by row."""
        subsample = torch.arange(rows, device=self.parser.head.bias.device)
        return pyro.plate(name, total or rows, subsample=subsample, dim=-1)


def by_part(choice: Choice | Mapping[str, Choice]) -> dict[str, Choice]:
    return dict(choice) if isinstance(choice, Mapping) else dict.fromkeys(PARTS, choice)


def random_parts(batch: Batch) -> list[str]:
    """The networks that a batch passes through."""
    batches = [batch, batch.pairs or batch]
    inputs = {"parser": [own.words for own in batches], "perception": [own.images for own in batches]}
    return [part for part, given in inputs.items() if any(tensor is not None for tensor in given)]


def beside_rows(weight: Float[Tensor, "... outputs inputs"]) -> Float[Tensor, "*draws outputs inputs"]:
    """A parallel `Predictive` leaves out the axis that a plate of rows takes."""
    return weight[:, None] if weight.dim() == 3 else weight


def observe_answer(walk: Walk, observed: Int[Tensor, "questions"] | None) -> None:
    """The category after the domain's answers means that the program did not run."""
    pyro.deterministic("invalid_at", walk.invalid_at, 0)
    result, valid = pyro.deterministic("result", walk.result, 1), walk.p_valid[..., None]
    answers = dist.Categorical(torch.cat([result * valid, 1 - valid], -1).clamp(min=0))
    if observed is None:
        pyro.sample("answer", answers)
    else:
        pyro.sample("answer", answers.mask(observed != UNLABELLED), obs=observed.clamp(min=0))
