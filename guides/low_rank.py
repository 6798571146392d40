"""A Gaussian over a weight matrix, whose covariance is a diagonal plus a few directions."""

import copy
from typing import Any, Self

import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Independent, kl_divergence, register_kl


class LowRankNormal(dist.TorchDistribution):
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(
        self,
        loc: Float[Tensor, "outputs inputs"],
        scale: Float[Tensor, "outputs inputs"],
        directions: Float[Tensor, "outputs inputs rank"],
    ) -> None:
        super().__init__(torch.Size(), loc.shape, validate_args=False)
        self.flat = dist.LowRankMultivariateNormal(
            loc.flatten(), directions.flatten(0, 1), scale.flatten().square(), validate_args=False
        )

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    @property
    def mean(self) -> Float[Tensor, "outputs inputs"]:
        return self.flat.mean.view(self.event_shape)

    @property
    def variance(self) -> Float[Tensor, "outputs inputs"]:
        return self.flat.variance.view(self.event_shape)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Float[Tensor, "... outputs inputs"]:
        return self.flat.rsample((*sample_shape, *self.batch_shape)).unflatten(-1, self.event_shape)

    def log_prob(self, value: Float[Tensor, "... outputs inputs"]) -> Float[Tensor, "..."]:
        return self.flat.log_prob(value.flatten(-2)) + value.new_zeros(self.batch_shape)


@register_kl(LowRankNormal, Independent)
def _kl_to_independent_weights(guide: LowRankNormal, prior: Independent) -> Tensor:
    """That of the marginals, plus the entropy that the correlations take away."""
    marginals = dist.Normal(guide.mean, guide.stddev).to_event(2)
    correlation = marginals.entropy() - guide.flat.entropy()
    return kl_divergence(marginals, prior) + correlation
