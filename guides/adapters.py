"""Makes a layer's guide from an autoguide or a user's callable, with parameters that are the layer's own."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import autoguide
from torch import Tensor, nn
from torch.distributions import biject_to

from cbns.executors.errors import InputError
from cbns.guides.families import NOISE_GAIN
from cbns.models.priors import Weight, WeightPrior, for_pyro

# Of the layer's initial weight or, if its first argument is named `model`, of the layer's Pyro model.
WeightGuide = Callable[..., Any]

MAX_DENSE_WEIGHTS = 5000
_DENSE = (
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLaplaceApproximation,
    autoguide.AutoIAFNormal,
    autoguide.AutoGaussian,
    autoguide.AutoStructured,
)


def takes_model(family: WeightGuide) -> bool:
    # AutoGaussian's metaclass hides its signature.
    if isinstance(family, type) and issubclass(family, autoguide.AutoGuide | autoguide.AutoMessenger):
        return True
    try:
        return next(iter(inspect.signature(family).parameters), None) == "model"
    except ValueError:
        return False


def layer_guide(family: WeightGuide, prior: WeightPrior, initial: Weight) -> nn.Module:
    """Called with no argument, it gives q(weight) or else draws the site `weight` itself."""
    if takes_model(family):
        return PyroGuide(lambda layer: family(_LayerPrior(prior, layer)), initial)
    with poutine.block(), pyro.get_param_store().scope() as store:
        if isinstance(made := family(initial), nn.Module):
            made()
    if not isinstance(made, nn.Module):
        return PyroGuide(lambda layer: lambda: family(layer.initial.clone()), initial)
    return PyroGuide(lambda layer: made, initial) if store["params"] else made


class PyroGuide(nn.Module):
    """Runs a guide in a parameter store of its own, as the global one would couple two models."""

    initial: Tensor

    def __init__(self, make: Callable[["PyroGuide"], Callable], initial: Weight) -> None:
        super().__init__()
        self.register_buffer("initial", initial, persistent=False)
        self.starting = True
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
        with self._own_store():
            return self.guide()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Formats 1 and 2 hold the parameters of a user's `PyroModule` one level higher."""
        for name in [name for name in state if name.startswith(prefix)]:
            if not name.startswith((f"{prefix}guide.", f"{prefix}stored.")):
                state[f"{prefix}guide.{name.removeprefix(prefix)}"] = state.pop(name)
        super()._load_from_state_dict(state, prefix, *args)

    @contextmanager
    def _own_store(self) -> Iterator[None]:
        parameters = dict(zip(self.constraints, self.stored, strict=True))
        store = pyro.get_param_store().scope({"params": parameters, "constraints": dict(self.constraints)})
        with poutine.block(hide_types=["param"]), store:
            yield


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


class PriorSites(nn.Module):
    def __init__(self, sites: Mapping[str, dict]) -> None:
        super().__init__()
        self.transforms = {name: biject_to(site["fn"].support) for name, site in sites.items()}
        zeros = [
            site["value"].new_zeros(self.transforms[name].inverse_shape(site["value"].shape))
            for name, site in sites.items()
        ]
        self.raw_locs = nn.ParameterList(zeros)
        self.raw_noises = nn.ParameterList(zero + math.log(_FIRST_SCALE) / NOISE_GAIN for zero in zeros)

    def forward(self) -> None:
        for (name, transform), loc, noise in zip(
            self.transforms.items(), self.raw_locs, self.raw_noises, strict=True
        ):
            free = dist.Normal(NOISE_GAIN * loc, torch.exp(NOISE_GAIN * noise)).to_event()
            pyro.sample(name, dist.TransformedDistribution(free, transform))
