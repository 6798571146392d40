"""The guide to a model's random layers, which is all the guide that CBNS needs."""

from collections.abc import Mapping

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn
from torch.distributions import Distribution

from cbns.domains.data.batch import Batch
from cbns.executors.errors import InputError
from cbns.guides.adapters import PriorSites, WeightGuide, layer_guide
from cbns.guides.families import StoredDraws
from cbns.models.bayesian import (
    PARTS,
    Prefixed,
    QuestionAnswering,
    beside_rows,
    by_part,
    declare_parameters,
    random_parts,
)
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.priors import for_pyro, look_at
from cbns.models.prob_nmn import ProbNMNModel, weighted

_MOMENT_DRAWS = 400


class RandomLayers(nn.Module):
    """q(w) q(v). CBNS's programs and scenes are observed, summed out or drawn by the model."""

    parser: nn.Module
    perception: nn.Module

    def __init__(self, model: QuestionAnswering, family: WeightGuide | Mapping[str, WeightGuide]) -> None:
        super().__init__()
        self.kl_weights, left_out = model.kl_weights, {}
        self.points: set[str] = set()  # the layers whose draws are all the same
        # Drawn first, so that one seed starts every guide from the same weights.
        initials = {part: model.head(part).initial_weight() for part in PARTS}
        for part, initial in initials.items():
            prior = model.priors[part]
            layer = layer_guide(by_part(family)[part], prior, initial)
            self.add_module(part, layer)
            drawn = sites_of(layer, initial.shape)
            self.points |= {part} if is_point(drawn) else set()
            sites = {n: s for n, s in look_at(prior, initial)[1].items() if s["type"] == "sample"}
            if sites.keys() - drawn.keys() and not isinstance(layer, StoredDraws):
                left_out[part] = PriorSites({name: sites[name] for name in sites if name not in drawn})
        self.prior_sites = nn.ModuleDict(left_out)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.draw_weights(batch)

    def draw_weights(self, batch: Batch) -> dict[str, Tensor]:
        if batch.weights is not None:
            return {f"{part}.weight": weight for part, weight in batch.weights.items()}
        weights = {}
        for part in random_parts(batch):
            with poutine.scale(scale=self.kl_weights[part]):
                weights[f"{part}.weight"] = self.draw_weight(part)
        return weights

    def draw_weight(self, part: str) -> Float[Tensor, "... outputs inputs"]:
        with Prefixed(f"{part}."):
            if part in self.prior_sites:
                self.prior_sites[part]()
                declare_parameters(f"{part}.prior_sites", self.prior_sites[part])
            weight = _draw(self.get_submodule(part))
        declare_parameters(f"{part}.weight", self.get_submodule(part))
        return weight

    def layer(self, part: str) -> nn.Module:
        """All the parameters that stand for one layer's posterior."""
        extra = [self.prior_sites[part]] if part in self.prior_sites else []
        return nn.ModuleList([self.get_submodule(part), *extra])

    @torch.no_grad()
    def sample(self, part: str, draws: int) -> Float[Tensor, "draws outputs inputs"]:
        """Outside any trace. A guide that draws its own sites need not broadcast, so it is run in turn."""
        layer = self.get_submodule(part)
        with poutine.block():
            if isinstance(own := layer(), Distribution):
                return (own.rsample if own.has_rsample else own.sample)((draws,)).detach()
            return torch.stack([_draw(layer) for _ in range(draws)])

    @torch.no_grad()
    def moments(self, part: str) -> tuple[Float[Tensor, "outputs inputs"], Float[Tensor, "outputs inputs"]]:
        """Each weight's mean and variance: exact where the guide knows them, and otherwise from draws."""
        with poutine.block():
            own = self.get_submodule(part)()
        try:
            return own.mean.detach() + 0, own.variance.detach()
        except (AttributeError, NotImplementedError):
            variance, mean = torch.var_mean(self.sample(part, _MOMENT_DRAWS), 0)
            return mean, variance


def _draw(layer: nn.Module) -> Tensor:
    with poutine.trace() as seen:
        own = layer()
    if isinstance(own, Distribution):
        return pyro.sample("weight", for_pyro(own))
    # An outer handler has given the site its full name by now.
    drawn = {name.rpartition(".")[2]: site for name, site in seen.trace.iter_stochastic_nodes()}
    return drawn["weight"]["value"]


def is_point(sites: Mapping[str, Distribution]) -> bool:
    return all(isinstance(own, Delta) for own in sites.values())


def sites_of(layer: nn.Module, shape: torch.Size) -> dict[str, Distribution]:
    with poutine.block(), poutine.trace() as seen:
        own = layer()
    sites = {name: site["fn"] for name, site in prune_subsample_sites(seen.trace).iter_stochastic_nodes()}
    if not isinstance(own, Distribution):
        if "weight" not in sites:
            raise InputError("the guide must give a distribution, or draw the site 'weight' itself")
        own = sites["weight"]
    if own.event_shape != shape or own.batch_shape:
        raise InputError(
            f"the guide's event shape must be the weight's, {tuple(shape)}, not {tuple(own.event_shape)}; "
            "use .to_event(2)"
        )
    return sites | {"weight": own}


class ProbNMNGuide(RandomLayers):
    def __init__(self, model: ProbNMNModel, family: WeightGuide | Mapping[str, WeightGuide]) -> None:
        super().__init__(model, family)
        self._borrowed = (model,)  # in a tuple, so that its parameters are not stored twice

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """q(w) q(v) q(z | x, w)."""
        [model], draws = self._borrowed, self.draw_weights(batch)
        if batch.words is not None and batch.programs is None:
            declare_parameters("parser", model.parser)
            parses = SequenceDistribution(model.parser, batch.words, beside_rows(draws["parser.weight"]))
            with model.plate("questions", batch.questions, batch.total_questions), weighted(model.terms.beta):
                draws["program"] = pyro.sample("program", parses)
        return draws
