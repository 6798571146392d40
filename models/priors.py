"""Priors over a layer's weights. Each is a function from a tensor like the weight to a distribution."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions import constraints
from pyro.distributions.util import broadcast_shape
from pyro.infer.autoguide.initialization import InitMessenger
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, register_kl, transform_to
from torch.distributions.constraints import MixtureSameFamilyConstraint
from torch.nn.functional import softplus

from cbns.executors.errors import InputError
from cbns.models.named import Named

SMALLEST_WEIGHT = 1e-8  # keeps log |w| finite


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
# It may draw sites of its own first, which makes it hierarchical.
WeightPrior = Callable[[Weight], dist.TorchDistribution]


class _Prior(Named, frozen=True):
    kind: ClassVar[str] = "prior"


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
        scale: The standard deviation of each weight.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.Normal(scale=1.0))
        same = cbns.CBNS(data.domain, prior="normal:scale=1")
        ```
    """

    scale: float = 0.1

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        return dist.Normal(like.new_zeros(()), self.scale).expand(like.shape).to_event(2)


class Laplace(_Prior, frozen=True, tag="laplace"):
    """Independent weights with p(w) ∝ exp(-|w| / scale). Its name is `"laplace"`.

    Args:
        scale: The mean size of a weight.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.Laplace(scale=1.0))
        ```
    """

    scale: float = 0.1

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        return dist.Laplace(like.new_zeros(()), self.scale).expand(like.shape).to_event(2)


class StudentT(_Prior, frozen=True, tag="student-t"):
    """Independent weights with heavy tails. Its name is `"student-t"`.

    Args:
        scale: The width of the distribution.
        df: The degrees of freedom. The fewer they are, the heavier the tails.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior={"perception": cbns.priors.StudentT(df=5)})
        ```
    """

    scale: float = 0.1
    df: float = 3.0

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        return dist.StudentT(self.df, like.new_zeros(()), self.scale).expand(like.shape).to_event(2)


class ScaleMixture(_Prior, frozen=True, tag="scale-mixture"):
    """Each weight comes from a wide or a narrow Gaussian (Blundell et al. 2015).

    Its name is `"scale-mixture"`.

    Args:
        scale: The standard deviation of the wide Gaussian.
        narrow: The standard deviation of the narrow one.
        share: The chance that a weight comes from the wide one, above 0 and below 1.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.ScaleMixture(scale=1.0, share=0.5))
        ```
    """

    scale: float = 0.3
    narrow: float = 0.03
    share: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share >= 1:
            raise InputError(f"the prior's share must be below 1, not {self.share}")

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        which = dist.Categorical(like.new_tensor([self.share, 1 - self.share]))
        each = dist.Normal(like.new_zeros(2), like.new_tensor([self.scale, self.narrow]))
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
        scale: Multiplies every weight's standard deviation.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior=cbns.priors.Horseshoe(), guide="mean-field")
        ```
    """

    scale: float = 0.1

    def __call__(self, like: Weight) -> dist.TorchDistribution:
        unit = dist.HalfCauchy(like.new_ones(()))
        layer = pyro.sample("global_scale", unit)
        each = pyro.sample("local_scale", unit.expand(like.shape).to_event(2))
        scale = (self.scale * layer[..., None, None] * each).clamp(min=torch.finfo(like.dtype).eps)
        return dist.Normal(0.0, scale).to_event(2)


Prior = LogUniform | Normal | Laplace | StudentT | ScaleMixture | Horseshoe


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
    return Normal()(like).mask(False)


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

    with poutine.block(), poutine.trace() as seen, InitMessenger(fixed):
        pyro.sample("weight", for_pyro(prior(like)))
    sites = poutine.util.prune_subsample_sites(seen.trace).iter_stochastic_nodes()
    return float(
        sum(site["fn"].log_prob(site["value"]).mean() / site["fn"].event_shape.numel() for _, site in sites)
    )


def look_at(prior: WeightPrior, like: Weight) -> tuple[dist.TorchDistribution, dict[str, dict]]:
    """The weight's distribution given one draw of the prior's own sites, and those sites."""
    with poutine.block():
        trace = poutine.util.prune_subsample_sites(poutine.trace(prior).get_trace(like))
    sites = {name: site for name, site in trace.nodes.items() if site["type"] in ("sample", "param")}
    return trace.nodes["_RETURN"]["value"], {n: s for n, s in sites.items() if not s["is_observed"]}


def is_improper(distribution: Distribution) -> bool:
    """Whether it is flat or log-uniform, so that its samples mean nothing."""
    if isinstance(distribution, dist.MaskedDistribution):
        return True
    inner = getattr(distribution, "base_dist", None)
    return isinstance(distribution, LogUniformDistribution) or (inner is not None and is_improper(inner))
