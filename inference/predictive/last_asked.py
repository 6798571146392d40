"""What an estimator keeps from one question to the next, for as long as it would be made the same again."""

from collections.abc import Iterator, Sequence
from operator import is_

import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor, nn

from cbns.domains.data.images import LastPicture
from cbns.inference.predictive.posterior import PosteriorPredictive


class LastAsked:
    """The last picture, and the last predictive with its draws of the weights and of that image's scene."""

    def __init__(self) -> None:
        self.picture = LastPicture()
        self._predictive: PosteriorPredictive | None = None
        self._objects: Sequence[object] = ()
        self._settings: Sequence[object] = ()
        self._numbers: Sequence[Tensor] = ()

    def predictive(
        self, new: PosteriorPredictive, networks: nn.Module, *sources: object
    ) -> PosteriorPredictive:
        """The last one if it is as the `new` one, which is made of `networks` and immutable `sources`.

        The weights are compared number by number, as a tensor's version misses a change through `data`.
        """
        if am_i_wrapped():
            return new
        modules = list(networks.modules())
        objects, numbers = [*sources, *modules], list(_tensors(modules))
        settings = [
            *(new.draws, new.seed, len(objects), *map(torch.is_autocast_enabled, ("cpu", "cuda"))),
            *(module.training for module in modules),
            *((one.shape, one.dtype, one.device) for one in numbers),
        ]
        same = settings == self._settings and all(map(is_, objects, self._objects))
        if not (self._predictive and same and all(map(_equal, numbers, self._numbers))):
            self._predictive, self._objects, self._settings = new, objects, settings
            self._numbers = [one.clone() for one in numbers]
        return self._predictive


def _tensors(modules: Sequence[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        yield from (
            one.detach()
            for one in (*module._parameters.values(), *module._buffers.values())
            if one is not None
        )


def _equal(one: Tensor, other: Tensor) -> bool:
    if one.device.type != "cpu" or one.layout != torch.strided or one.dtype != torch.float32:
        return torch.equal(one, other)
    return bool((one.numpy() == other.numpy()).all())  # several times as fast
