"""What every model shares: a parser and perception with one random layer each, and the answer's site."""

import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float, Int
from pyro import poutine
from pyro.distributions import constraints
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED
from cbns.executors.domain import Domain
from cbns.executors.interpreter import Execution
from cbns.models.priors import WeightPrior, for_pyro


class RandomHead(nn.Module):
    """W_O ReLU(w x + b), as in the paper's decoder. The weight w is an argument, drawn by the model."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.weight_shape = (hidden, inputs)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.output = nn.Linear(hidden, outputs)

    def initial_weight(self) -> Float[Tensor, "hidden inputs"]:
        return nn.init.xavier_uniform_(self.bias.new_empty(self.weight_shape))

    def weight_template(self) -> Float[Tensor, "hidden inputs"]:
        """Has the weight's shape, type and device."""
        return self.bias.new_zeros(()).expand(self.weight_shape)

    def forward(
        self, features: Float[Tensor, "rows ... inputs"], weight: Float[Tensor, "*draws hidden inputs"]
    ) -> Float[Tensor, "... outputs"]:
        """Every draw on all features, with draws first. Under a plate, `draws` ends in a 1 for the rows."""
        hidden = torch.einsum("dhi,ni->dnh", weight.reshape(-1, *self.weight_shape), features.flatten(0, -2))
        return self._finish(hidden).view(*weight.shape[:-3], *features.shape[:-1], -1)

    def paired(
        self, features: Float[Tensor, "draws rows inputs"], weight: Float[Tensor, "draws hidden inputs"]
    ) -> Float[Tensor, "draws rows outputs"]:
        """Each draw on features of its own."""
        return self._finish(features @ weight.mT)

    def _finish(self, hidden: Tensor) -> Tensor:
        return self.output(hidden.add_(self.bias).relu_())


@effectful(type="param")
def _own_param(name: str, /, parameter: nn.Parameter, **site: Any) -> nn.Parameter:
    return parameter


def declare_parameters(prefix: str, module: nn.Module) -> None:
    """Like `pyro.module`: one `param` site for each, so that stock `SVI` finds and updates them."""
    for name, parameter in module.named_parameters(prefix):
        parameter.unconstrained = weakref.ref(parameter)  # type: ignore[attr-defined]
        _own_param(name, parameter, constraint=constraints.real, event_dim=None, name=name)


class Prefixed(Messenger):
    """Pyro's own `scope` gives a repeated name a number, and joins with a slash."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def _pyro_sample(self, msg: Any) -> None:
        msg["name"] = self.prefix + msg["name"]


PARTS = ("parser", "perception")
Priors = WeightPrior | Mapping[str, WeightPrior]
Choice = TypeVar("Choice")


class QuestionAnswering(nn.Module):
    parser: Any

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
    inputs = {"parser": [some.words for some in batches], "perception": [some.images for some in batches]}
    return [part for part, given in inputs.items() if any(tensor is not None for tensor in given)]


def beside_rows(weight: Float[Tensor, "... outputs inputs"]) -> Float[Tensor, "*draws outputs inputs"]:
    """A parallel `Predictive` leaves out the axis that a plate of rows takes."""
    return weight[:, None] if weight.dim() == 3 else weight


def observe_answer(walk: Execution, observed: Int[Tensor, "questions"] | None) -> None:
    """The category after the domain's answers means that the program did not run."""
    pyro.deterministic("invalid_at", walk.invalid_at, 0)
    result, valid = pyro.deterministic("result", walk.result, 1), walk.p_valid[..., None]
    answers = dist.Categorical(torch.cat([result * valid, 1 - valid], -1).clamp(min=0))
    if observed is None:
        pyro.sample("answer", answers)
    else:
        pyro.sample("answer", answers.mask(observed != UNLABELLED), obs=observed.clamp(min=0))
