"""The guide to `CBNSModel`."""

from collections.abc import Callable

import pyro
from jaxtyping import Float
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.batch import Batch
from cbns.models.cbns_model import CBNSModel, random_parts
from cbns.models.parameters import declare_parameters

# From a layer's initial weight to a module that, called with no argument, gives q(weight).
WeightGuide = Callable[[Float[Tensor, "outputs inputs"]], nn.Module]


class CBNSGuide(nn.Module):
    """q(w) q(v). Programs and scenes need no guide: they are observed, summed out or drawn by the model."""

    def __init__(self, model: CBNSModel, family: WeightGuide) -> None:
        super().__init__()
        self.kl_weight = model.kl_weight
        self.parser = family(model.parser.head.initial_weight())
        self.perception = family(model.perception.head.initial_weight())

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        weights = {}
        for part in random_parts(batch):
            site, posterior = f"{part}.weight", self.get_submodule(part)
            declare_parameters(site, posterior)
            with poutine.scale(scale=self.kl_weight):
                weights[site] = pyro.sample(site, posterior())
        return weights
