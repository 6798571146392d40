"""What every model shares: a parser and perception with one random layer each, and the answer's site."""

from collections.abc import Callable, Mapping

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
from cbns.models.parser import Parser
from cbns.models.random_head import RandomHead

WeightPrior = Callable[[Float[Tensor, "outputs inputs"]], dist.TorchDistribution]


class QuestionAnswering(nn.Module):
    parser: Parser

    def __init__(self, domain: Domain, prior: WeightPrior, kl_weights: Mapping[str, float]) -> None:
        super().__init__()
        self.domain, self.prior, self.kl_weights = domain, prior, kl_weights

    def head(self, part: str) -> RandomHead:
        return getattr(self, part).head

    def draw_weights(self, batch: Batch) -> dict[str, Tensor]:
        weights = {}
        for part in random_parts(batch):
            declare_parameters(part, self.get_submodule(part))
            with poutine.scale(scale=self.kl_weights[part]):
                weight = pyro.sample(f"{part}.weight", self.prior(self.head(part).weight_template()))
            weights[part] = beside_rows(weight)
        return weights

    def plate(self, name: str, rows: int, total: int | None) -> pyro.plate:
        """Only the number of rows matters, as no parameter is indexed by row."""
        subsample = torch.arange(rows, device=self.parser.head.bias.device)
        return pyro.plate(name, total or rows, subsample=subsample, dim=-1)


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
