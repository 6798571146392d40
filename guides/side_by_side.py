"""Shows Pyro's handlers several runs, each of some of the draws, as one run of them all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from jaxtyping import Int
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import apply_stack
from torch import Tensor

Sites = Mapping[str, dict[str, Any]]


class Layout(NamedTuple):
    """The draws lie along the first of the batch axes, and the plates along the others."""

    draws_of: Sequence[Int[Tensor, "_"]]  # each run
    axes: int

    def joined(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """`shape` is that of one draw."""
        whole = [part.expand(len(draws), *shape) for part, draws in zip(parts, self.draws_of, strict=True)]
        return torch.cat(whole)[torch.cat(list(self.draws_of)).argsort()]

    def split(self, value: Tensor, axes_of_one: int) -> list[Tensor]:
        """A value without an axis of draws holds for them all."""
        has_draws = value.dim() > axes_of_one and len(value) == sum(map(len, self.draws_of))
        return [value[draws] if has_draws else value for draws in self.draws_of]


class Joined(dist.TorchDistribution):
    """One site's distributions in all the runs."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, parts: Sequence[Any], layout: Layout, plates: Sequence[int]) -> None:
        self.parts, self.layout, self.has_rsample = parts, layout, parts[0].has_rsample
        batch_shape = torch.Size([sum(map(len, layout.draws_of)), *plates])
        super().__init__(batch_shape, parts[0].event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.parts[0].support

    @property
    def probs(self) -> Tensor:
        each = [part.probs for part in self.parts]
        return self.layout.joined(each, (*self.batch_shape[1:], each[0].shape[-1]))

    @property
    def mean(self) -> Tensor:
        return self.layout.joined([part.mean for part in self.parts], self.shape()[1:])

    @property
    def variance(self) -> Tensor:
        return self.layout.joined([part.variance for part in self.parts], self.shape()[1:])

    def log_prob(self, value: Tensor) -> Tensor:
        if value.dim() == self.event_dim + 1 and self.batch_shape[1:].numel() == 1:
            value = value.view(len(value), *self.shape()[1:])  # a parallel `Predictive` leaves those axes out
        values = self.layout.split(value, len(self.shape()) - 1)
        each = [part.log_prob(some) for part, some in zip(self.parts, values, strict=True)]
        return self.layout.joined(each, self.batch_shape[1:])


def side_by_side(
    run_all: Callable[[Sequence[Messenger]], Sequence[Sites]],
    layout: Layout,
    shown: Callable[[dict[str, Any]], bool],
) -> dict[str, Tensor]:
    """Gives each site's value. When a handler changes one, the runs are made again with it.

    `run_all` makes each run inside its messenger. It must repeat its random numbers.
    """
    changed, values = [_Changed() for _ in layout.draws_of], dict[str, Any]()
    with poutine.block(hide_types=["sample", "observe"]):
        runs = run_all(changed)
    for name in [name for name, site in runs[0].items() if shown(site) and all(name in run for run in runs)]:
        sites, frames = [run[name] for run in runs], runs[0][name]["cond_indep_stack"]
        sizes = {frame.dim: frame.size for frame in frames}
        fn = Joined(
            [site["fn"] for site in sites], layout, [sizes.get(d, 1) for d in range(1 - layout.axes, 0)]
        )
        value, *others = (site["value"] for site in sites)
        if value.dim() == len(fn.shape()) or not all(torch.equal(value, other) for other in others):
            value = layout.joined([value, *others], fn.shape()[1:])
        message = sites[0] | {"fn": fn, "value": value, "done": False, "stop": False}
        apply_stack(message)
        values[name] = message["value"]
        if values[name] is not value:
            value = values[name]
            if not frames and value.numel() == fn.shape().numel():
                value = value.reshape(fn.shape())  # a parallel `Predictive` leaves out the plates' axes
            for given, some in zip(changed, layout.split(value, fn.event_dim + len(frames)), strict=True):
                given.sites[name] = {"value": some, "is_observed": message["is_observed"]}
            with poutine.block(hide_types=["sample", "observe"]):
                runs = run_all(changed)
    return values


class _Changed(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, dict[str, Any]] = {}

    def _pyro_sample(self, msg: Any) -> None:
        msg.update(self.sites.get(msg["name"], {}))
