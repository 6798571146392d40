"""From an object's place in the image to its place on the ground, where relations are decided."""

import torch
from jaxtyping import Float
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn

from cbns.executors.domain import Domain

_HIDDEN = 32
_SMALLEST_SCALE = 1e-3


class Placement(nn.Module):
    """Starts as the image plane, and learns perspective and objects' heights from labelled relations."""

    unit: Float[Tensor, "2"]

    def __init__(self, domain: Domain) -> None:
        super().__init__()
        self.register_buffer("unit", torch.tensor(domain.layout.image_size) / 2, persistent=False)
        last = nn.Linear(_HIDDEN, 2, bias=False)
        nn.init.zeros_(last.weight)
        self.correction = nn.Sequential(nn.Linear(2 + len(domain.values), _HIDDEN), nn.Tanh(), last)
        self.log_scale = nn.Parameter(torch.full((2,), -3.0))

    def forward(
        self, centre: Float[Tensor, "... slots 2"], attributes: Float[Tensor, "... slots values"]
    ) -> tuple[Float[Tensor, "... slots 2"], Float[Tensor, "... slots 2"]]:
        """The mean and standard deviation of (right, away from the viewer)."""
        shape = broadcast_shape(centre.shape[:-1], attributes.shape[:-1])
        plane = (centre / self.unit - 1).expand(*shape, -1) * centre.new_tensor([1, -1])
        loc = plane + self.correction(torch.cat([2 * plane, 0.2 * attributes.expand(*shape, -1)], -1))
        return loc, (self.log_scale.exp() + _SMALLEST_SCALE).expand_as(loc)
