"""Priors over a layer's weights."""

import math
from typing import Any

import msgspec
import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import register_kl
from torch.nn.functional import softplus

from cbns.executors.errors import InputError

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
        return log_prob.expand(torch.broadcast_shapes(value.shape, self.batch_shape))


@register_kl(torch.distributions.Normal, LogUniformDistribution)
def _kl_to_log_uniform(guide: torch.distributions.Normal, prior: LogUniformDistribution) -> Tensor:
    """Molchanov et al. (2017), within 0.01 nats. It depends only on the noise ratio, and is 0 at infinity."""
    log_noise_ratio = 2 * (guide.scale.log() - magnitude(guide.loc).log())
    kl = 0.63576 * torch.sigmoid(-1.87320 - 1.48695 * log_noise_ratio) + 0.5 * softplus(-log_noise_ratio)
    return kl.expand(torch.broadcast_shapes(kl.shape, prior.batch_shape))


def magnitude(weight: Tensor) -> Tensor:
    """|w|, smoothed so that it is never 0."""
    return (weight.square() + SMALLEST_WEIGHT**2).sqrt()


class _Prior(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    pass


class LogUniform(_Prior, frozen=True, tag="log-uniform"):
    """The paper's scale-invariant prior."""

    def __call__(self, like: Float[Tensor, "outputs inputs"]) -> dist.TorchDistribution:
        return LogUniformDistribution(like.shape, like.device).to_event(2)


class Normal(_Prior, frozen=True, tag="normal"):
    """Independent N(0, scale²) weights."""

    scale: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise InputError(f"the prior's scale must be above 0, not {self.scale}")
        msgspec.structs.force_setattr(self, "scale", float(self.scale))  # NumPy's numbers cannot be stored

    def __call__(self, like: Float[Tensor, "outputs inputs"]) -> dist.TorchDistribution:
        return dist.Normal(like.new_zeros(()), self.scale).expand(like.shape).to_event(2)


Prior = LogUniform | Normal


def flat_prior(like: Float[Tensor, "outputs inputs"]) -> dist.TorchDistribution:
    """For point estimates. Its density is constant; its samples are a stand-in."""
    return Normal()(like).mask(False)
