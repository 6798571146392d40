"""NUTS on one layer, in coordinates in which its prior is a standard Gaussian."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer import NUTS as Kernel
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, Independent, Laplace, MixtureSameFamily, Normal, biject_to
from tqdm.auto import tqdm

from cbns.guides.families import NUTS
from cbns.guides.mixture import frozen
from cbns.inference.randomness import seeded
from cbns.inference.refit import FrozenNetwork
from cbns.models.priors import Weight, WeightPrior, for_pyro

_FARTHEST = 7.0  # standard deviations; past that, float64 cannot tell a quantile from 1


def coloured(prior: Distribution, white: Tensor) -> tuple[Tensor, Float[Tensor, ""]]:
    """The prior's value at the quantile that `white` has in N(0, 1), and the log density of `white`.

    A prior without a quantile function is only stretched by its scale.
    """
    each, standard = _elementwise(prior), -white.square().sum() / 2
    if type(each).icdf is Normal.icdf:
        return each.loc + each.scale * white, standard
    if type(each).icdf is Laplace.icdf:  # exact in the tails, and with a gradient at 0
        side = torch.where(white < 0, -1.0, 1.0)
        tail = torch.special.log_ndtr(-side * white) - torch.special.log_ndtr(white.new_zeros(()))
        return each.loc - side * each.scale * tail, standard
    with suppress(NotImplementedError):
        return each.icdf(torch.special.ndtr(white.double().clamp(-_FARTHEST, _FARTHEST))).to(white), standard
    to_support, free = biject_to(prior.support), _unit(each) * white
    value, stretch = to_support(free), _unit(each).log().expand_as(free).sum()
    return value, prior.log_prob(value).sum() + to_support.log_abs_det_jacobian(free, value).sum() + stretch


def whitened(prior: Distribution, value: Tensor) -> Tensor:
    """The reverse of `coloured`."""
    each = _elementwise(prior)
    with suppress(NotImplementedError):
        each.icdf(torch.full_like(value, 0.5))
        return torch.special.ndtri(each.cdf(value.double())).clamp(-_FARTHEST, _FARTHEST).to(value)
    return biject_to(prior.support).inv(value) / _unit(each)


def _elementwise(prior: Any) -> Any:
    return _elementwise(prior.base_dist) if isinstance(prior, Independent) else prior


def _unit(prior: Any) -> Tensor:
    return prior.stddev if isinstance(prior, MixtureSameFamily) else getattr(prior, "scale", torch.ones(()))


class _Coloured(Messenger):
    """Gives each of a prior's sites its value from white noise, and adds up that noise's density."""

    def __init__(self, white: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.white, self.log_density = white, list[Tensor]()

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"]:
            self.log_density.append(msg["fn"].log_prob(msg["value"]).sum())
        elif msg["name"] in self.white:
            msg["value"], density = coloured(msg["fn"], self.white[msg["name"]])
            self.log_density.append(density)


class _Whitened(Messenger):
    """Finds the white noise behind a weight. The prior's other sites start in their middles."""

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.weight, self.white = weight, dict[str, Tensor]()

    def _pyro_sample(self, msg: Any) -> None:
        if not msg["is_observed"] and not poutine.util.site_is_subsample(msg):
            prior = msg["fn"]
            white = self.weight.new_zeros(biject_to(prior.support).inverse_shape(prior.shape()))
            if msg["name"] == "weight" and prior.support.check(self.weight).all():
                white = whitened(prior, self.weight)
            self.white[msg["name"]], msg["value"] = white, coloured(prior, white)[0]


def _drawn(prior: WeightPrior, like: Weight, handler: Messenger) -> Weight:
    with poutine.block(), handler:
        return pyro.sample("weight", for_pyro(prior(like)))


def run_chains(
    network: FrozenNetwork, nuts: NUTS, seed: int
) -> tuple[Float[Tensor, "chains draws outputs inputs"], int]:
    """Gives the draws of its one layer, and how many of their trajectories diverged.

    Each chain starts from its own draw of the network's guide.
    """
    model, batches, [layer] = network.model, network.all_batches(), network.layers
    draw = partial(_drawn, model.prior_of(layer), model.template(layer))

    def potential(white: Mapping[str, Tensor]) -> Float[Tensor, ""]:
        weight = draw(prior := _Coloured(white))
        fit = network.log_likelihood(batches, {layer: weight}) * network.data.examples / model.kl_weight
        return -(fit + torch.stack(prior.log_density).sum())

    chains, divergences = [], 0
    bar = tqdm(desc=f"NUTS on {layer}", total=nuts.chains * (nuts.warmup + nuts.draws), mininterval=1)
    with bar, frozen(model), torch.enable_grad(), pyro.validation_enabled(False):
        for chain in range(nuts.chains):
            with seeded(model.device, seed, layer, network.guide.component, "chain", chain):
                draw(start := _Whitened(network.guide.sample(layer, 1)[0]))
                # A short warm-up cannot estimate thousands of variances, and the prior's are all 1.
                kernel = Kernel(
                    potential_fn=potential,
                    step_size=0.1,
                    adapt_mass_matrix=False,
                    max_tree_depth=nuts.max_tree_depth,
                )
                sampler = MCMC(
                    kernel,
                    nuts.draws,
                    nuts.warmup,
                    initial_params=start.white,
                    hook_fn=lambda *_: bar.update(),
                    disable_progbar=True,
                    disable_validation=True,
                )
                sampler.run()
            white = sampler.get_samples()
            kept = ({name: some[row] for name, some in white.items()} for row in range(nuts.draws))
            chains.append(torch.stack([draw(_Coloured(one)) for one in kept]))
            divergences += len(sampler._diagnostics[0]["divergences"])
    return torch.stack(chains), divergences
