"""The guides to whole models: one for random layers, and Prob-NMN's, which also draws programs."""

from collections.abc import Collection, Iterable, Mapping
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
from cbns.guides.adapters import NonCentred, PriorSites, PyroGuide, WeightGuide, layer_guide
from cbns.guides.families import StoredDraws
from cbns.models.bayesian import LayerScope, Model, beside_rows, is_head, module_key, network_of, weight_site
from cbns.models.parameters import Values, module, parameter_sites, sharing_copy, with_draws, with_values
from cbns.models.parser_losses import answered_plate, try_programs
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.priors import LearnedPrior, Weight, for_pyro, look_at
from cbns.models.prob_nmn import ProbNMNModel, weighted
from cbns.models.program_model import PARSER

_MOMENT_DRAWS = 400


class RandomLayers(nn.Module):
    """q of each random layer. CBNS's programs and scenes are observed, summed out or drawn by the model."""

    model: Any

    def __init__(
        self,
        model: Model,
        family: WeightGuide | Mapping[str, WeightGuide],
        starts: Mapping[str, Weight] | None = None,
        component: int = 0,
    ) -> None:
        """`starts` replace the layers' initial weights. `component` is its place in a mixture."""
        super().__init__()
        vars(self)["model"] = model  # no submodule, or its parameters would be stored twice
        self.component = component
        self.points: set[str] = set()  # the layers whose draws are all the same
        self.mean_field: set[str] = set()  # those that are one site, in the guide and in the prior
        # Drawn first, so that one seed starts every guide from the same weights.
        initials, left_out = {layer: model.initial_weight(layer) for layer in model.priors}, {}
        for layer, initial in initials.items():
            prior, initial = model.prior_of(layer), (starts or initials)[layer].to(initial)
            posterior = layer_guide(family[layer] if isinstance(family, Mapping) else family, prior, initial)
            self.add_module(module_key(layer), posterior)
            drawn, sites = sites_of(posterior, initial.shape), look_at(prior, initial)[1]
            self.points |= {layer} if is_point(drawn) else set()
            self.mean_field |= {layer} if not sites and not isinstance(posterior, PyroGuide) else set()
            if sites.keys() - drawn.keys() and not isinstance(posterior, StoredDraws):
                missing = {name: site for name, site in sites.items() if name not in drawn}
                left_out[module_key(layer)] = PriorSites(missing)
            if layer in self.points and isinstance(prior, LearnedPrior):
                prior.requires_grad_(False)  # or the scale and the point would shrink together without end
        self.prior_sites = nn.ModuleDict(left_out)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.draw(self.model.layers_in(batch))

    def draw(self, layers: Collection[str]) -> dict[str, Float[Tensor, "... outputs inputs"]]:
        """By site, under the scales and in the order that the model has: each head after its network."""
        networks, draws = [*dict.fromkeys(map(network_of, layers))], {}
        for layer in sorted(layers, key=lambda name: (networks.index(network_of(name)), is_head(name))):
            with poutine.scale(scale=self.model.kl_scale(layer)):
                draws[weight_site(layer)] = self.draw_weight(layer)
        return draws

    def draw_weight(self, layer: str) -> Float[Tensor, "... outputs inputs"]:
        *hyperparameters, posterior = (module(name, part) for name, part in self._parts(layer).items())
        with LayerScope(layer):
            for sites in hyperparameters:
                sites()
            return _draw(posterior)

    def layers_of(self, *networks: str) -> list[str]:
        return [layer for layer in self.model.priors if network_of(layer) in networks]

    def posterior(self, layer: str) -> Any:
        """The module that the layer's family made."""
        return self.get_submodule(module_key(layer))

    def fitted_for(self, layers: Iterable[str]) -> nn.Module:
        """All the parameters of these layers' posteriors and priors."""
        parts = (part for one in layers for part in (*reversed(self._parts(one).values()), self._prior(one)))
        return nn.ModuleList(part for part in parts if part is not None)

    def layer(self, *networks: str) -> nn.Module:
        """As `fitted_for`, of every random layer in these networks."""
        return self.fitted_for(self.layers_of(*networks))

    def borrow(self, network: str, owner: "RandomLayers") -> None:
        """From now on, the two components have one such network, with one posterior."""
        setattr(self.model, network, getattr(owner.model, network))
        for key in map(module_key, self.layers_of(network)):
            holders = ((one, one.prior_sites, one.model.learned_priors) for one in (self, owner))
            for ours, theirs in zip(*holders, strict=True):
                if hasattr(theirs, key):
                    setattr(ours, key, getattr(theirs, key))

    def parameter_sites(self) -> Values:
        """Its model's too. Gives the values that the active handlers put in their place."""
        values = parameter_sites("", self.model)
        for layer in self.model.priors:
            for name, part in self._parts(layer).items():
                values |= parameter_sites(name, part)
        return values

    def with_values(self, values: Values) -> Self:
        twin = sharing_copy(with_values(self, values))
        vars(twin)["model"] = with_values(self.model, values)
        return twin

    @torch.no_grad()
    def sample(self, layer: str, draws: int) -> Float[Tensor, "draws outputs inputs"]:
        """Outside any trace. A guide that draws its own sites need not broadcast, so it is run in turn."""
        posterior = self.posterior(layer)
        with poutine.block():
            if isinstance(weights := posterior(), Distribution):
                return (weights.rsample if weights.has_rsample else weights.sample)((draws,)).detach()
            return torch.stack([_draw(posterior) for _ in range(draws)])

    @torch.no_grad()
    def moments(self, layer: str) -> tuple[Weight, Weight]:
        """Each weight's mean and variance: exact where the guide knows them, and otherwise from draws."""
        if isinstance(posterior := self.posterior(layer), NonCentred):
            return posterior.moments()
        with poutine.block():
            weights = posterior()
        try:
            return weights.mean.detach() + 0, weights.variance.detach()
        except (AttributeError, NotImplementedError):
            variance, mean = torch.var_mean(self.sample(layer, _MOMENT_DRAWS), 0)
            return mean, variance

    @torch.no_grad()
    def prior_scale(self, layer: str) -> float:
        """The prior's mean scale, given a draw of its own sites from the guide. NaN if it has none."""
        with poutine.block():
            drawn = poutine.trace(self.draw_weight).get_trace(layer)
            trace = poutine.trace(poutine.replay(self.model.draw_weight, trace=drawn)).get_trace(layer)
        prior = trace.nodes[weight_site(layer)]["fn"]
        while isinstance(prior, torch.distributions.Independent):
            prior = prior.base_dist
        if isinstance(prior, torch.distributions.MixtureSameFamily):
            return float(prior.stddev.mean())
        return float(getattr(prior, "scale", torch.tensor(torch.nan)).mean())

    def at_means(self, network: str) -> tuple[Any, Weight]:
        """The model with this network's random layers at their means, and the mean of its head."""
        means = {layer: self.moments(layer)[0] for layer in self.layers_of(network)}
        return self.model.with_weights(means), means[network]

    def _parts(self, layer: str) -> dict[str, nn.Module]:
        """By the prefix of their parameters' sites."""
        key = module_key(layer)
        extra = {f"{layer}.prior_sites": self.prior_sites[key]} if key in self.prior_sites else {}
        return extra | {weight_site(layer): self.posterior(layer)}

    def _prior(self, layer: str) -> nn.Module | None:
        return prior if isinstance(prior := self.model.prior_of(layer), LearnedPrior) else None


class ProbNMNGuide(RandomLayers):
    model: ProbNMNModel

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """q(w) q(v) q(z | x, w). Dropout would differ between drawing a program and scoring it."""
        draws = super().forward(batch)
        if batch.words is not None and batch.programs is None:
            parses = _parses(self, batch.words, draws, dropout=False)
            with self.model.questions(batch), weighted(self.model.terms.beta):
                draws["program"] = pyro.sample("program", parses)
        return draws


def policy_guide(guide: RandomLayers, batch: Batch) -> None:
    """q(w), and the programs that REINFORCE tries."""
    draws = guide.draw(guide.layers_of(PARSER))
    if (asked := batch.answered) and asked.words is not None:
        parses = _parses(guide, asked.words, draws)
        with answered_plate(guide.model, asked):
            try_programs(asked, parses)


def _parses(
    guide: RandomLayers, words: Tensor, draws: Mapping[str, Tensor], dropout: bool = True
) -> SequenceDistribution:
    parser = module(PARSER, with_draws(guide.model.parser, lambda mark: draws[weight_site(mark.layer)]))
    return SequenceDistribution(parser, words, beside_rows(draws[weight_site(PARSER)]), dropout)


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
