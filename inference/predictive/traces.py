"""One pass of prediction: the guide is run, and replayed through the whole model to the answer."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.inference.randomness import KeyedNoise


@dataclass(frozen=True)
class PosteriorTrace:
    """The sample sites of one pass. Those of the weights and of the guide's programs are the guide's."""

    sites: Mapping[str, dict[str, Any]]
    count: int
    batch: Batch  # as the model had it, with its images' features
    runs: Any = None  # what the executor did, if the method keeps that

    def __getitem__(self, name: str) -> Tensor:
        """With a first axis of draws, however a handler has shaped it. Not for the weights."""
        site = self.sites[name]
        return site["value"].expand(self.count, site["cond_indep_stack"][0].size, *site["fn"].event_shape)

    @property
    def conditioned(self) -> dict[str, Tensor]:
        """The values that a user's handler has set, in a model that observes nothing else."""
        return {
            name: site["value"]
            for name, site in self.sites.items()
            if site["is_observed"] and not site["infer"].get("_deterministic")
        }


@torch.no_grad()
def replayed(
    model: Callable[[Batch], object],
    guide: Callable[[Batch], object],
    batch: Batch,
    weights: Mapping[str, Tensor],
    noise: KeyedNoise,
    prepare: Callable[[Mapping[str, Tensor]], Batch],
) -> PosteriorTrace:
    """`weights` are the guide's draws by site, made beforehand so that every batch meets the same ones.

    `prepare` makes the model's batch from the guide's values. A user's handler sees each site once: the
    weights, and then all that is in a plate. It has met the parameters before.
    """

    def run(function: Callable, batch: Batch, given: Mapping[str, Tensor], seen: Collection[str]) -> dict:
        def hidden(site: Any) -> bool:
            return site["type"] != "sample" or site["name"] in seen or not is_shown(site, weights)

        with poutine.block(hide_fn=hidden), poutine.trace() as record, noise, _Given(given):
            function(batch)
        return {name: site for name, site in record.trace.nodes.items() if site["type"] == "sample"}

    guided = run(guide, batch, weights, ())
    values = {name: site["value"] for name, site in guided.items()}
    modelled = run(model, batch := prepare(values), values, guided)
    # In the order in which they were drawn.
    return PosteriorTrace(guided | modelled | guided, noise.draws, batch)


def is_shown(site: Mapping[str, Any], weights: Collection[str]) -> bool:
    return site["name"] in weights or bool(site["cond_indep_stack"])


def warn_of_idle_conditions(sites: Collection[str]) -> None:
    """Pyro passes over a name that is no site, and prediction has fewer sites than the model."""
    for handler in _PYRO_STACK:
        if isinstance(handler, ConditionMessenger) and isinstance(handler.data, Mapping):
            for name in handler.data.keys() - sites:
                warnings.warn(
                    f"prediction has no site {name!r}, so its condition has no effect", stacklevel=1
                )


class _Given(Messenger):
    """`poutine.replay` refuses a site that a user has conditioned."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]
