"""Priors over a layer's weights. Each is a function from a tensor like the weight to a distribution."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float
from msgspec.structs import force_setattr
from pyro import poutine
from pyro.distributions import constraints
from pyro.distributions.util import broadcast_shape
from pyro.infer.autoguide.initialization import InitMessenger
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, biject_to, register_kl, transform_to
from torch.distributions.constraints import MixtureSameFamilyConstraint
from torch.nn.functional import softplus

from cbns.executors.errors import InputError
from cbns.models.named import Named
from cbns.models.parameters import private_store

SMALLEST_WEIGHT = 1e-8  # keeps log |w| finite
# Adam moves every parameter at about one speed. A log scale has much further to go than a weight, and without
# this gain it would be set by the number of steps rather than by the ELBO.
SCALE_GAIN = 10.0
FIRST_SCALE = 0.1  # of a prior that learns its own


class LogUniformDistribution(dist.TorchDistribution):
    """The improper density p(w) = 1 / |w| (Kingma et al. 2015).

    It cannot be sampled, but `Predictive` samples a model before it looks at the guide. So `sample` is a
    stand-in, with log |w| uniform from log 1e-4 to 0. Its draws are no prior predictive check.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, batch_shape: tuple[int, ...] = (), device: torch.device | None = None) -> None:
        super().__init__(torch.Size(batch_shape), validate_args=False)
        self.device = device

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "LogUniformDistribution":
        # The inherited method returns another class, and the analytic KL would silently not be found.
        return LogUniformDistribution(batch_shape, self.device)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        signed = torch.rand(self.shape(torch.Size(sample_shape)), device=self.device) * 2 - 1
        return torch.copysign((signed.abs() * math.log(1e-4)).exp(), signed)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = -value.abs().clamp(min=SMALLEST_WEIGHT).log()
        return log_prob.expand(broadcast_shape(value.shape, self.batch_shape))


@register_kl(torch.distributions.Normal, LogUniformDistribution)
def _kl_to_log_uniform(guide: torch.distributions.Normal, prior: LogUniformDistribution) -> Tensor:
    """Molchanov et al. (2017), within 0.01 nats. It depends only on the noise ratio, and is 0 at infinity."""
    log_noise_ratio = 2 * (guide.scale.log() - magnitude(guide.loc).log())
    kl = 0.63576 * torch.sigmoid(-1.87320 - 1.48695 * log_noise_ratio) + 0.5 * softplus(-log_noise_ratio)
    return kl.expand(broadcast_shape(kl.shape, prior.batch_shape))


def magnitude(weight: Tensor) -> Tensor:
    """|w|, smoothed so that it is never 0."""
    return (weight.square() + SMALLEST_WEIGHT**2).sqrt()


Weight = Float[Tensor, "outputs inputs"]
# It may first draw sites of its own, which makes it hierarchical, and it may hold a `pyro.param`.
WeightPrior = Callable[[Weight], dist.TorchDistribution]


class _Prior(Named, frozen=True):
    kind: ClassVar[str] = "prior"


def _scale(given: float | None, like: Weight, first: float = FIRST_SCALE) -> Float[Tensor, ""]:
    """One that is not given is learned with the guide, by empirical Bayes."""
    if given is not None:
        return like.new_tensor(given)
    return torch.exp(SCALE_GAIN * pyro.param("raw_scale", like.new_tensor(math.log(first) / SCALE_GAIN)))


class LogUniform(_Prior, frozen=True, tag="log-uniform"):
    """The CBNS paper's prior, p(w) ∝ 1 / |w|, which favours no scale. Its name is `"log-uniform"`.

    It is improper, so `prior_check` cannot draw from it, and it goes with neither `Point` nor `NUTS`.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.LogUniform())
        ```
    """

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        return LogUniformDistribution(like.shape, like.device).to_event(2)


class Normal(_Prior, frozen=True, tag="normal"):
    """Independent N(0, scale²) weights. Its name is `"normal"`.

    Args:
        scale: The standard deviation of each weight. By default, each layer learns its own.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.Normal(scale=1.0))
        same = cbns.CBNS(data.domain, prior="normal:scale=1")
        ```
    """

    scale: float | None = None

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        return dist.Normal(like.new_zeros(()), _scale(self.scale, like)).expand(like.shape).to_event(2)


class Laplace(_Prior, frozen=True, tag="laplace"):
    """Independent weights with p(w) ∝ exp(-|w| / scale). Its name is `"laplace"`.

    Args:
        scale: The mean size of a weight. By default, each layer learns its own.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.Laplace(scale=1.0))
        ```
    """

    scale: float | None = None

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        return dist.Laplace(like.new_zeros(()), _scale(self.scale, like)).expand(like.shape).to_event(2)


class StudentT(_Prior, frozen=True, tag="student-t"):
    """Independent weights with heavy tails. Its name is `"student-t"`.

    Args:
        scale: The width of the distribution. By default, each layer learns its own.
        df: The degrees of freedom. The fewer they are, the heavier the tails.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior={"perception": cbns.priors.StudentT(df=5)})
        ```
    """

    scale: float | None = None
    df: float = 3.0

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        each = dist.StudentT(self.df, like.new_zeros(()), _scale(self.scale, like))
        return each.expand(like.shape).to_event(2)


class ScaleMixture(_Prior, frozen=True, tag="scale-mixture"):
    """Each weight comes from a wide or a narrow Gaussian (Blundell et al. 2015).

    Its name is `"scale-mixture"`.

    Args:
        scale: The standard deviation of the wide Gaussian. By default, each layer learns its own.
        narrow: That of the narrow one. By default it is a tenth of a learned scale, and otherwise 0.03.
        share: The chance that a weight comes from the wide one, above 0 and below 1.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.ScaleMixture(scale=1.0, share=0.5))
        ```
    """

    scale: float | None = None
    narrow: float | None = None
    share: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share >= 1:
            raise InputError(f"the prior's share must be below 1, not {self.share}")
        if self.scale and not self.narrow:
            force_setattr(self, "narrow", 0.03)

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        which = dist.Categorical(like.new_tensor([self.share, 1 - self.share]))
        wide = _scale(self.scale, like, 3 * FIRST_SCALE)
        narrow = like.new_tensor(self.narrow) if self.narrow else wide / 10
        each = dist.Normal(like.new_zeros(2), torch.stack([wide, narrow]))
        return dist.MixtureSameFamily(which, each).expand(like.shape).to_event(2)


@biject_to.register(MixtureSameFamilyConstraint)
@transform_to.register(MixtureSameFamilyConstraint)
def _to_mixture_support(support: MixtureSameFamilyConstraint) -> Transform:
    """torch has none, and so no autoguide or NUTS could run under a mixture."""
    return biject_to(support.base_constraint)


class Horseshoe(_Prior, frozen=True, tag="horseshoe"):
    """A prior that pulls most weights to 0 and lets a few be large (Carvalho et al. 2009).

    A weight is N(0, (scale · tau · lambda)²). The half-Cauchy tau is the layer's site `global_scale`, and
    lambda, one for each weight, is its site `local_scale`. Its name is `"horseshoe"`.

    Args:
        scale: Multiplies every weight's standard deviation. Each layer learns the rest, through tau.
        centred: Whether a built-in guide describes the weight itself, which fits badly. By default it
            describes the weight divided by its standard deviation, so that a weight shrinks with its scale.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.Horseshoe(), guide="mean-field")
        ```
    """

    scale: float = FIRST_SCALE
    centred: bool = False

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        unit = dist.HalfCauchy(like.new_ones(()))
        layer = pyro.sample("global_scale", unit)
        each = pyro.sample("local_scale", unit.expand(like.shape).to_event(2))
        scale = (self.scale * layer[..., None, None] * each).clamp(min=torch.finfo(like.dtype).eps)
        return dist.Normal(0.0, scale).to_event(2)


class Posterior(_Prior, frozen=True, tag="posterior"):
    """What the model has learned so far: for each weight, a Gaussian with its fitted mean and variance.

    Only `refit` takes it, and it is the default there for new data. Its name is `"posterior"`.

    Example:
        ```python
        adapted = model.refit(data["test"], prior=cbns.priors.Posterior())
        ```
    """

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        loc, scale = pyro.param("loc", torch.zeros_like(like)), pyro.param("scale", torch.ones_like(like))
        return dist.Normal(loc, scale).to_event(2)


Prior = LogUniform | Normal | Laplace | StudentT | ScaleMixture | Horseshoe | Posterior


class LearnedPrior(nn.Module):
    """A prior with what it has in `pyro.param` for one layer, which the global store would give to all."""

    prior: WeightPrior

    def __init__(self, prior: WeightPrior, like: Weight) -> None:
        super().__init__()
        vars(self)["prior"] = prior
        with torch.random.fork_rng([]), poutine.block(), pyro.get_param_store().scope() as store:
            prior(like)
        self.supports = dict(store["constraints"])
        self.stored = nn.ParameterList(nn.Parameter(one.detach().clone()) for one in store["params"].values())
        self.requires_grad_(not isinstance(prior, Posterior))

    def forward(self, like: Weight) -> dist.TorchDistribution:
        with private_store(dict(zip(self.supports, self.stored, strict=True)), self.supports):
            return self.prior(like)


class FixedPrior:
    """A user's distribution over one weight, over a row of them, or over the whole layer."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        moved = _moved(self.distribution, like.device)
        rows = like.dim() - len(moved.event_shape)
        try:
            if rows < 0 or moved.event_shape != like.shape[rows:]:
                raise ValueError
            torch.empty(moved.batch_shape, device="meta").expand(like.shape[:rows])
        except (ValueError, RuntimeError):
            shape = tuple(moved.batch_shape + moved.event_shape)
            raise InputError(
                f"a prior of the shape {shape} does not fit weights of the shape {tuple(like.shape)}"
            ) from None
        return dist.Independent(moved.expand(like.shape[:rows]), rows)


def _moved(value: Any, device: torch.device) -> Any:
    """Distributions have no `to`."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, list):
        return [_moved(part, device) for part in value]
    if isinstance(value, Distribution | Transform):
        value = copy.copy(value)
        vars(value).update({name: _moved(part, device) for name, part in vars(value).items()})
    return value


def flat_prior(like: Weight) -> dist.TorchDistribution:
    """For point estimates. Its density is constant; its samples are a stand-in."""
    return Normal(FIRST_SCALE)(like).mask(False)


def for_pyro(distribution: Distribution) -> dist.TorchDistribution:
    """A site cannot take one of torch's own distributions."""
    if callable(distribution):
        return distribution
    if isinstance(distribution, torch.distributions.Independent):
        return dist.Independent(distribution.base_dist, distribution.reinterpreted_batch_ndims)
    return dist.Independent(distribution, 0)


@torch.no_grad()
def fingerprint(prior: WeightPrior, like: Weight) -> float:
    """The mean log density at one fixed point. It tells apart two priors of one name."""

    def fixed(site: dict) -> Tensor:
        to_support, shape = biject_to(site["fn"].support), site["fn"].shape()
        free = to_support.inverse_shape(shape)
        return to_support(torch.linspace(-0.3, 0.4, math.prod(free), device=like.device).view(free))

    with poutine.block(), pyro.get_param_store().scope(), poutine.trace() as seen, InitMessenger(fixed):
        pyro.sample("weight", for_pyro(prior(like)))
    sites = poutine.util.prune_subsample_sites(seen.trace).iter_stochastic_nodes()
    return float(
        sum(site["fn"].log_prob(site["value"]).mean() / site["fn"].event_shape.numel() for _, site in sites)
    )


def look_at(prior: WeightPrior, like: Weight) -> tuple[dist.TorchDistribution, dict[str, dict]]:
    """The weight's distribution given one draw of the prior's own sites, and those sites."""
    with poutine.block(), pyro.get_param_store().scope():
        trace = poutine.util.prune_subsample_sites(poutine.trace(prior).get_trace(like))
    return trace.nodes["_RETURN"]["value"], dict(trace.iter_stochastic_nodes())


def is_improper(distribution: Distribution) -> bool:
    """Whether it is flat or log-uniform, so that its samples mean nothing."""
    if isinstance(distribution, dist.MaskedDistribution | dist.ImproperUniform):
        return True
    inner = getattr(distribution, "base_dist", None)
    return isinstance(distribution, LogUniformDistribution) or (inner is not None and is_improper(inner))
