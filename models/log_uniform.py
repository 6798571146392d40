"""The log-uniform density, and its KL from a Gaussian."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.distributions.util import broadcast_shape
from torch import Tensor
from torch.distributions import register_kl
from torch.nn.functional import softplus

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
