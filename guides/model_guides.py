"""The guides to whole models: one for random layers, and Prob-NMN's, which also draws programs."""

from collections.abc import Mapping
from typing import Any, Self

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn
from torch.distributions import Distribution

from cbns.domains.data.batch import Batch
from cbns.executors.errors import InputError
from cbns.guides.adapters import PriorSites, PyroGuide, WeightGuide, layer_guide
from cbns.guides.families import StoredDraws
from cbns.models.bayesian import Model, Prefixed, beside_rows, weight_site
from cbns.models.parameters import module, parameter_sites, with_values
from cbns.models.parser_losses import answered_plate, try_programs
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.priors import for_pyro, look_at
from cbns.models.prob_nmn import ProbNMNModel, weighted
from cbns.models.program_model import PARSER

_MOMENT_DRAWS = 400


class RandomLayers(nn.Module):
    """q of each random layer. CBNS's programs and scenes are observed, summed out or drawn by the model."""

    model: Any

    def __init__(self, model: Model, family: WeightGuide | Mapping[str, WeightGuide]) -> None:
        super().__init__()
        vars(self)["model"] = model  # no submodule, or its parameters would be stored twice
        self.points: set[str] = set()  # the layers whose draws are all the same
        self.mean_field: set[str] = set()  # those that are one site, in the guide and in the prior
        # Drawn first, so that one seed starts every guide from the same weights.
        initials, left_out = {layer: model.random_head(layer).initial_weight() for layer in model.priors}, {}
        for layer, initial in initials.items():
            prior = model.priors[layer]
            posterior = layer_guide(family[layer] if isinstance(family, Mapping) else family, prior, initial)
            self.add_module(layer, posterior)
            drawn = sites_of(posterior, initial.shape)
            sites = {
                name: site for name, site in look_at(prior, initial)[1].items() if site["type"] == "sample"
            }
            self.points |= {layer} if is_point(drawn) else set()
            self.mean_field |= {layer} if not sites and not isinstance(posterior, PyroGuide) else set()
            if sites.keys() - drawn.keys() and not isinstance(posterior, StoredDraws):
                left_out[layer] = PriorSites({name: sites[name] for name in sites if name not in drawn})
        self.prior_sites = nn.ModuleDict(left_out)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {weight_site(layer): self.draw(layer) for layer in self.model.layers_in(batch)}

    def draw(self, layer: str) -> Float[Tensor, "... outputs inputs"]:
        """Under the scale that the model gives this layer's prior."""
        with poutine.scale(scale=self.model.kl_scale(layer)):
            return self.draw_weight(layer)

    def draw_weight(self, layer: str) -> Float[Tensor, "... outputs inputs"]:
        *hyperparameters, posterior = (module(name, part) for name, part in self._parts(layer).items())
        with Prefixed(f"{layer}."):
            for sites in hyperparameters:
                sites()
            return _draw(posterior)

    def layer(self, layer: str) -> nn.Module:
        """All the parameters that stand for one layer's posterior."""
        return nn.ModuleList(reversed(self._parts(layer).values()))

    def under_handlers(self) -> Self:
        """With the parameters, its model's too, that the active handlers give their sites."""
        values = parameter_sites("", self.model)
        for layer in self.model.priors:
            for name, part in self._parts(layer).items():
                values |= parameter_sites(name, part)
        twin = with_values(self, values)
        vars(twin)["model"] = with_values(self.model, values)
        return twin

    @torch.no_grad()
    def sample(self, layer: str, draws: int) -> Float[Tensor, "draws outputs inputs"]:
        """Outside any trace. A guide that draws its own sites need not broadcast, so it is run in turn."""
        posterior = self.get_submodule(layer)
        with poutine.block():
            if isinstance(weights := posterior(), Distribution):
                return (weights.rsample if weights.has_rsample else weights.sample)((draws,)).detach()
            return torch.stack([_draw(posterior) for _ in range(draws)])

    @torch.no_grad()
    def moments(self, layer: str) -> tuple[Float[Tensor, "outputs inputs"], Float[Tensor, "outputs inputs"]]:
        """Each weight's mean and variance: exact where the guide knows them, and otherwise from draws."""
        with poutine.block():
            weights = self.get_submodule(layer)()
        try:
            return weights.mean.detach() + 0, weights.variance.detach()
        except (AttributeError, NotImplementedError):
            variance, mean = torch.var_mean(self.sample(layer, _MOMENT_DRAWS), 0)
            return mean, variance

    def _parts(self, layer: str) -> dict[str, nn.Module]:
        """By the prefix of their parameters' sites."""
        extra = {f"{layer}.prior_sites": self.prior_sites[layer]} if layer in self.prior_sites else {}
        return extra | {weight_site(layer): self.get_submodule(layer)}


class ProbNMNGuide(RandomLayers):
    model: ProbNMNModel

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """q(w) q(v) q(z | x, w). Dropout would differ between drawing a program and scoring it."""
        draws = super().forward(batch)
        if batch.words is not None and batch.programs is None:
            parser, weight = module(PARSER, self.model.parser), beside_rows(draws[weight_site(PARSER)])
            with self.model.questions(batch), weighted(self.model.terms.beta):
                draws["program"] = pyro.sample(
                    "program", SequenceDistribution(parser, batch.words, weight, dropout=False)
                )
        return draws


def policy_guide(guide: RandomLayers, batch: Batch) -> None:
    """q(w), and the programs that REINFORCE tries."""
    weight = guide.draw(PARSER)
    if (asked := batch.answered) and asked.words is not None:
        parses = SequenceDistribution(module(PARSER, guide.model.parser), asked.words, weight)
        with answered_plate(guide.model, asked):
            try_programs(asked, parses)


class _WeightSite(Messenger):
    """Finds the site `weight`, before an outer handler gives it its full name."""

    site: dict[str, Any]

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] == "weight":
            self.site = msg


def _draw(posterior: nn.Module) -> Tensor:
    with _WeightSite() as found:
        if isinstance(weights := posterior(), Distribution):
            pyro.sample("weight", for_pyro(weights))
    return found.site["value"]


def is_point(sites: Mapping[str, Distribution]) -> bool:
    return all(isinstance(distribution, Delta) for distribution in sites.values())


def sites_of(layer: nn.Module, shape: torch.Size) -> dict[str, Distribution]:
    with poutine.block(), poutine.trace() as seen:
        distribution = layer()
    sites = {name: site["fn"] for name, site in prune_subsample_sites(seen.trace).iter_stochastic_nodes()}
    if not isinstance(distribution, Distribution):
        if "weight" not in sites:
            raise InputError("the guide must give a distribution, or draw the site 'weight' itself")
        distribution = sites["weight"]
    if distribution.event_shape != shape or distribution.batch_shape:
        raise InputError(
            f"the guide's event shape must be the weight's, {tuple(shape)}, "
            f"not {tuple(distribution.event_shape)}; use .to_event(2)"
        )
    return sites | {"weight": distribution}
