"""q(weights): factorised Gaussians. A guide is a recipe, which builds a module for each random layer."""

import math

import msgspec
import pyro.distributions as dist
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cbns.executors.errors import InputError
from cbns.models.priors import magnitude

# Adam moves every parameter at about one speed. A log scale has much further to go than a weight, and without
# this gain the noise would be set by the number of steps rather than by the ELBO.
_NOISE_GAIN = 10.0


class _Guide(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if not 0 < value < math.inf:
                raise InputError(f"the guide's {name} must be above 0, not {value}")
            msgspec.structs.force_setattr(self, name, float(value))  # NumPy's numbers cannot be stored


class VariationalDropout(_Guide, frozen=True, tag="variational-dropout"):
    """N(theta, alpha theta²), with the noise ratio alpha learned for each weight.

    The log-uniform prior rewards noise without limit, so alpha is capped, at 1 as in Kingma et al. (2015).
    """

    max_noise_ratio: float = 1.0

    def __call__(self, initial: Float[Tensor, "outputs inputs"]) -> nn.Module:
        return _VariationalDropoutWeights(initial, self.max_noise_ratio)


class MeanField(_Guide, frozen=True, tag="mean-field"):
    """N(loc, scale²), with both learned for each weight."""

    initial_scale: float = 0.01

    def __call__(self, initial: Float[Tensor, "outputs inputs"]) -> nn.Module:
        return _MeanFieldWeights(initial, self.initial_scale)


Guide = VariationalDropout | MeanField


class _VariationalDropoutWeights(nn.Module):
    def __init__(self, initial: Tensor, max_noise_ratio: float) -> None:
        super().__init__()
        self.max_noise_ratio = max_noise_ratio
        self.loc = nn.Parameter(initial.clone())
        self.raw_noise = nn.Parameter(torch.full_like(initial, -2.0 / _NOISE_GAIN))

    def forward(self) -> dist.TorchDistribution:
        noise_ratio = self.max_noise_ratio * (_NOISE_GAIN * self.raw_noise).sigmoid()
        return dist.Normal(self.loc, noise_ratio.sqrt() * magnitude(self.loc)).to_event(2)


class _MeanFieldWeights(nn.Module):
    def __init__(self, initial: Tensor, scale: float) -> None:
        super().__init__()
        self.loc = nn.Parameter(initial.clone())
        self.raw_noise = nn.Parameter(torch.full_like(initial, math.log(scale) / _NOISE_GAIN))

    def forward(self) -> dist.TorchDistribution:
        return dist.Normal(self.loc, (_NOISE_GAIN * self.raw_noise).exp()).to_event(2)


class PointWeights(nn.Module):
    """No posterior at all. Under `flat_prior` it is fitted by maximum likelihood."""

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.loc = nn.Parameter(initial.clone())

    def forward(self) -> dist.TorchDistribution:
        return dist.Delta(self.loc, event_dim=2)
