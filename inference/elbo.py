"""The ELBOs for which none of Pyro's own will do.

`TraceMeanField_ELBO` is right for a mean-field guide. But it loses the Jacobian in an autoguide's sites,
refuses latent programs, and makes the host wait for a GPU at each step. `Trace_ELBO` finds no analytic KL,
has no baseline, and adds the weights' log density to every program's reward.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.infer import ELBO, TraceMeanField_ELBO
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import kl_divergence

from cbns.executors.domain import END
from cbns.guides.model_guides import RandomLayers
from cbns.inference.distributed import ALONE, ProcessGroup
from cbns.models.parsers.sequences import OverSequences

Baseline = Literal["leave-one-out", "moving-average"]
Site = dict[str, Any]

_APPENDIX_DECAY = 0.01  # Prob-NMN's appendix has b += 0.99 (R - b)


def elbo_for(guide: RandomLayers, *networks: str) -> ELBO:
    """For a model in which only these networks' layers are latent."""
    stock = guide.mean_field.issuperset(guide.layers_of(*networks)) and guide.model.device.type == "cpu"
    return TraceMeanField_ELBO() if stock else WeightELBO()


class WeightELBO(ELBO):
    """For a model in which only the weights and their priors' sites are latent, under any guide."""

    def differentiable_loss(
        self, model: Callable, guide: Callable, *args: Any, **kwargs: Any
    ) -> Float[Tensor, ""]:
        modelled, guided = self._get_trace(model, guide, args, kwargs)
        observed = (site for site in _counted(modelled) if site["is_observed"])
        return _weights_kl(guided, modelled) - sum(_log_prob(site).sum() for site in observed)

    def loss(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> "_Unread":
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        loss.backward()
        return _Unread(loss.detach())

    def _get_trace(
        self, model: Callable, guide: Callable, args: tuple, kwargs: dict
    ) -> tuple[poutine.Trace, poutine.Trace]:
        guided = poutine.trace(guide).get_trace(*args, **kwargs)
        modelled = poutine.trace(poutine.replay(model, trace=guided)).get_trace(*args, **kwargs)
        return prune_subsample_sites(modelled), prune_subsample_sites(guided)


class ScoreFunctionELBO(WeightELBO):
    """Also for a latent program, whose reward is all that the model has in its plate.

    A batch holds each question `samples` times in a row, so each gets that many programs.
    """

    def __init__(
        self,
        baseline: Baseline,
        samples: int,
        length_normalised: bool,
        average: Float[Tensor, ""] | None = None,
        decay: float = _APPENDIX_DECAY,
    ) -> None:
        """`length_normalised` averages each sequence's log probability over its tokens. That is no ELBO.

        `average` is where the moving average of the rewards is kept, and `decay` the share that a step keeps.
        """
        super().__init__()
        self.baseline, self.samples, self.length_normalised = baseline, samples, length_normalised
        self.average, self.decay = torch.zeros(()) if average is None else average, decay

    def differentiable_loss(
        self, model: Callable, guide: Callable, *args: Any, **kwargs: Any
    ) -> Float[Tensor, ""]:
        """Its value estimates minus the objective, and its gradient that value's gradient."""
        modelled, guided = self._get_trace(model, guide, args, kwargs)
        drawn = next((site for _, site in guided.iter_stochastic_nodes() if not site["fn"].has_rsample), None)
        reward = torch.zeros_like(self.average)
        objective = reward - _weights_kl(guided, modelled)
        for site in _counted(modelled):
            if drawn and _plates(site) >= _plates(drawn):
                reward = reward + self._term(site, site["fn"].log_prob(site["value"]))
            elif site["is_observed"]:
                objective = objective + self._term(site, site["fn"].log_prob(site["value"])).sum()

        if drawn:
            log_q = drawn["fn"].log_prob(drawn["value"])
            # The gradient of log q itself has mean 0, unless it is divided by a length that depends on z.
            reward = reward - self._term(drawn, log_q if self.length_normalised else log_q.detach())
            score = (self._advantage(reward.detach(), ProcessGroup(size=args[0].processes)) * log_q).sum()
            objective = objective + score - score.detach()
        return -(objective + reward.sum())

    def _term(self, site: Site, log_prob: Float[Tensor, "rows"]) -> Float[Tensor, "rows"]:
        if self.length_normalised and isinstance(site["fn"], OverSequences):
            log_prob = log_prob / ((site["value"] != END).sum(-1) + 1).clamp(max=site["value"].shape[-1])
        return scale_and_mask(log_prob, site["scale"], site["mask"])

    def _advantage(
        self, reward: Float[Tensor, "rows"], processes: ProcessGroup = ALONE
    ) -> Float[Tensor, "rows"]:
        """Neither baseline depends on the program that it is subtracted from, so neither adds bias."""
        if self.baseline == "leave-one-out":
            by_question = reward.view(-1, self.samples)
            centred = by_question - by_question.mean(-1, keepdim=True)
            return (centred * self.samples / (self.samples - 1)).flatten()
        advantage = reward - self.average
        self.average += (1 - self.decay) * processes.mean(advantage.mean()).nan_to_num(0, 0, 0)
        return advantage


@dataclass(frozen=True)
class _Unread:
    """`SVI.step` asks the loss for its item. This one stays on the device, so that the host need not wait."""

    loss: Float[Tensor, ""]

    def item(self) -> Float[Tensor, ""]:
        return self.loss


def _log_prob(site: Site) -> Tensor:
    return scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])


def _plates(site: Site) -> set[str]:
    return {frame.name for frame in site["cond_indep_stack"]}


def _counted(trace: poutine.Trace) -> Iterator[Site]:
    for site in trace.nodes.values():
        if site["type"] == "sample" and site["mask"] is not False and not site["infer"].get("_deterministic"):
            yield site


def _weights_kl(guided: poutine.Trace, modelled: poutine.Trace) -> Any:
    """Over the guide's continuous sites: the weights, their priors' sites, and its auxiliary ones."""
    sites = {site["name"]: site for site in _counted(guided) if site["fn"].has_rsample}
    in_guide, in_model = list(sites), [name for name in modelled.nodes if name in sites]
    total: Any = 0.0
    for name, site in sites.items():
        if (prior := modelled.nodes.get(name)) is None:
            total = total + _log_prob(site).sum()
            continue
        # A closed form averages over the site, which is right only if its prior's parents are drawn by now.
        layer = site["infer"].get("layer")
        parents = {
            one for one in in_model[: in_model.index(name)] if sites[one]["infer"].get("layer") == layer
        }
        if parents.issubset(in_guide[: in_guide.index(name)]) and not isinstance(site["fn"], Delta):
            with suppress(NotImplementedError):
                total = total + prior["scale"] * kl_divergence(site["fn"], prior["fn"]).sum()
                continue
        total = total + _log_prob(site).sum() - _log_prob(prior).sum()
    return total
