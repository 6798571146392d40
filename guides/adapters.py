"""Makes a layer's guide from an autoguide or a user's callable, with parameters that are the layer's own."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import autoguide
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to

from cbns.executors.errors import InputError
from cbns.guides.families import Autoguide, LowRank, MeanField, VariationalDropout
from cbns.models.parameters import mark_unconstrained, private_store
from cbns.models.priors import SCALE_GAIN, Horseshoe, Weight, WeightPrior, for_pyro, look_at

# Of the layer's initial weight, or of the layer's Pyro model.
WeightGuide = Callable[..., Any]

MAX_DENSE_WEIGHTS = 5000
_AUTOMATIC = (autoguide.AutoGuide, autoguide.AutoMessenger)
_MISUSE = (TypeError, ValueError, AttributeError, RuntimeError, AssertionError)
_DENSE = (
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLaplaceApproximation,
    autoguide.AutoIAFNormal,
    autoguide.AutoGaussian,
    autoguide.AutoStructured,
)


def is_autoguide(family: object) -> bool:
    made = family.func if isinstance(family, partial) else family
    return isinstance(made, Autoguide) or (isinstance(made, type) and issubclass(made, _AUTOMATIC))


def layer_guide(family: WeightGuide, prior: WeightPrior, initial: Weight) -> nn.Module:
    """Called with no argument, it gives q(weight) or else draws the site `weight` itself.

    A user's function may be of the weight or of the model. What it makes of a weight tells which.
    """

    def of_the_model() -> nn.Module:
        return PyroGuide(lambda layer: family(_LayerPrior(prior, layer)), initial, of_model=True)

    gaussian = isinstance(family, VariationalDropout | MeanField | LowRank)
    if gaussian and isinstance(prior, Horseshoe) and not prior.centred:
        return NonCentred(
            family(initial / prior.scale), _LogNormalScales(look_at(prior, initial)[1]), prior.scale
        )
    if is_autoguide(family):
        return of_the_model()
    try:
        return _of_the_weight(family, initial) or of_the_model()
    except InputError:
        raise
    except _MISUSE as mistake:
        try:
            return of_the_model()
        except _MISUSE:
            raise mistake from None


def _of_the_weight(family: WeightGuide, initial: Weight) -> nn.Module | None:
    """None if it makes a guide that is still to be called, as a function of the model does."""
    with poutine.block(), pyro.get_param_store().scope() as store:
        made = family(initial)
        if isinstance(made, _AUTOMATIC) or (
            callable(made) and not isinstance(made, nn.Module | Distribution)
        ):
            return None
        if isinstance(made, nn.Module):
            made()
    if not isinstance(made, nn.Module):
        return PyroGuide(lambda layer: lambda: family(layer.initial.clone()), initial)
    return PyroGuide(lambda layer: made, initial) if store["params"] else made


class PyroGuide(nn.Module):
    """Runs a guide in a parameter store of its own, as the global one would couple two models."""

    initial: Tensor

    def __init__(
        self, make: Callable[["PyroGuide"], Callable], initial: Weight, of_model: bool = False
    ) -> None:
        super().__init__()
        self.register_buffer("initial", initial, persistent=False)
        self.of_model, self.starting = of_model, True
        with poutine.block(), pyro.get_param_store().scope() as store:
            self.guide = make(self)
            dense = next((module for module in self.modules() if isinstance(module, _DENSE)), None)
            if dense is not None and initial.numel() > MAX_DENSE_WEIGHTS:
                raise InputError(
                    f"{type(dense).__name__} holds a number for each pair of a layer's {initial.numel():,} "
                    f"weights, and the limit is {MAX_DENSE_WEIGHTS:,} weights; use the guide low-rank"
                )
            self.guide()  # parameters are made in the first call
        self.starting = False
        held = {id(parameter) for parameter in self.parameters()}
        loose = {name: value for name, value in store["params"].items() if id(value) not in held}
        self.constraints = {name: store["constraints"][name] for name in loose}
        self.stored = nn.ParameterList(nn.Parameter(value.detach().clone()) for value in loose.values())

    def forward(self) -> Any:
        with private_store(dict(zip(self.constraints, self.stored, strict=True)), self.constraints):
            drawn = self.guide()
        for parameter in self.parameters():  # an autoguide puts its own in the store
            mark_unconstrained(parameter)
        return drawn


class _LayerPrior:
    """The model that an autoguide sees. Its first call starts the guide from the layer's initial weight."""

    def __init__(self, prior: WeightPrior, layer: PyroGuide) -> None:
        self.prior, self.layer = prior, layer

    def __call__(self) -> Tensor:
        initial = self.layer.initial
        weights = for_pyro(self.prior(initial.new_zeros(()).expand(initial.shape)))
        if not (self.layer.starting and weights.support.check(initial).all()):
            return pyro.sample("weight", weights)
        with autoguide.initialization.InitMessenger(lambda site: initial.clone()):
            return pyro.sample("weight", weights)


_FIRST_SCALE = 0.1
_WIDEST_LOG = 2.0  # the logarithm of a half-Cauchy variable has a standard deviation of 1.57


class PriorSites(nn.Module):
    def __init__(self, sites: Mapping[str, dict]) -> None:
        super().__init__()
        self.transforms = {name: biject_to(site["fn"].support) for name, site in sites.items()}
        zeros = [
            site["value"].new_zeros(self.transforms[name].inverse_shape(site["value"].shape))
            for name, site in sites.items()
        ]
        self.raw_locs = nn.ParameterList(zeros)
        self.raw_noises = nn.ParameterList(zero + math.log(_FIRST_SCALE) / SCALE_GAIN for zero in zeros)

    def forward(self) -> list[Tensor]:
        return [
            pyro.sample(name, dist.TransformedDistribution(free.to_event(), transform))
            for (name, transform), free in zip(self.transforms.items(), self.unconstrained(), strict=True)
        ]

    def unconstrained(self) -> list[dist.Normal]:
        return [
            dist.Normal(SCALE_GAIN * loc, torch.exp(SCALE_GAIN * noise))
            for loc, noise in zip(self.raw_locs, self.raw_noises, strict=True)
        ]


class _LogNormalScales(PriorSites):
    """Among thousands, some would overshoot in training until a draw overflows."""

    def unconstrained(self) -> list[dist.Normal]:
        free = super().unconstrained()
        return [dist.Normal(one.loc, _WIDEST_LOG * (one.scale / _WIDEST_LOG).tanh()) for one in free]


class NonCentred(nn.Module):
    """Under the horseshoe: the weight is its two log-normal scales times a Gaussian of its own."""

    def __init__(self, standard: nn.Module, scales: PriorSites, unit: float) -> None:
        super().__init__()
        self.standard, self.scales, self.unit = standard, scales, unit

    def forward(self) -> None:
        (of_layer, of_each), standard = self.scales(), self.standard()
        scale = (self.unit * of_layer[..., None, None] * of_each).clamp(min=torch.finfo(of_each.dtype).eps)
        if isinstance(standard, dist.Independent):  # which keeps the KL in closed form
            pyro.sample("weight", dist.Normal(scale * standard.mean, scale * standard.stddev).to_event(2))
        else:
            stretch = dist.transforms.AffineTransform(0.0, scale, event_dim=2, cache_size=1)
            pyro.sample("weight", dist.TransformedDistribution(standard, stretch))

    def moments(self) -> tuple[Weight, Weight]:
        (of_layer, of_each), standard = self.scales.unconstrained(), self.standard()
        scale = dist.LogNormal(of_layer.loc + of_each.loc, of_layer.scale.hypot(of_each.scale))
        variance = scale.variance * standard.mean**2 + (scale.variance + scale.mean**2) * standard.variance
        return self.unit * scale.mean * standard.mean, self.unit**2 * variance
