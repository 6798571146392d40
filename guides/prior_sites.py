"""q of a hierarchical prior's own sites: independent Gaussians, carried to each site's support."""

import math
from collections.abc import Mapping

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.distributions import biject_to

from cbns.guides.weights import NOISE_GAIN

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
