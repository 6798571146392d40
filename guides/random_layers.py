"""The guide to a model's random layers, which is all the guide that CBNS needs."""

from collections.abc import Callable

import pyro
from jaxtyping import Float
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.batch import Batch
from cbns.models.parameters import declare_parameters
from cbns.models.question_answering import QuestionAnswering, random_parts

# From a layer's initial weight to a module that, called with no argument, gives q(weight).
WeightGuide = Callable[[Float[Tensor, "outputs inputs"]], nn.Module]


class RandomLayers(nn.Module):
    """q(w) q(v). CBNS's programs and scenes are observed, summed out or drawn by the model."""

    def __init__(self, model: QuestionAnswering, family: WeightGuide) -> None:
        super().__init__()
        self.kl_weights = model.kl_weights
        self.parser = family(model.head("parser").initial_weight())
        self.perception = family(model.head("perception").initial_weight())

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.draw_weights(batch)

    def draw_weights(self, batch: Batch) -> dict[str, Tensor]:
        weights = {}
        for part in random_parts(batch):
            site, posterior = f"{part}.weight", self.get_submodule(part)
            declare_parameters(site, posterior)
            with poutine.scale(scale=self.kl_weights[part]):
                weights[site] = pyro.sample(site, posterior())
        return weights
