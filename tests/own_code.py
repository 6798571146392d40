"""A prior and a guide as a user would write them."""

import pyro
import pyro.distributions as dist
import torch


def learned_scale(like):
    scale = pyro.sample("scale", dist.HalfNormal(like.new_ones(())))
    return dist.Normal(torch.zeros_like(like), scale[..., None, None]).to_event(2)


def shared_noise(initial):
    scale = pyro.param("scale", initial.new_tensor(0.01), constraint=dist.constraints.positive)
    return dist.Normal(pyro.param("loc", initial), scale).to_event(2)
