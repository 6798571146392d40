"""The ELBO of a model with a latent program, with score-function gradients of low variance.

Stock `Trace_ELBO` has the same expectation. But it has no baseline, adds the weights' log density to every
program's reward, and finds no analytic KL.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor, nn
from torch.distributions import kl_divergence

from cbns.domains.batch import Batch
from cbns.executors.domain import END
from cbns.models.sequences import SequenceDistribution

Baseline = Literal["leave-one-out", "moving-average"]
Site = dict[str, Any]

_UPDATE = 0.99  # the appendix's D, in b += D (R - b)
_SEQUENCES = ("program", "question", "parse")


class ScoreFunctionELBO(nn.Module):
    """A batch holds each question `samples` times in a row, so each gets that many programs."""

    average: Float[Tensor, ""]

    def __init__(self, baseline: Baseline, samples: int, length_normalised: bool) -> None:
        """`length_normalised` averages each sequence's log probability over its tokens. That is no ELBO."""
        super().__init__()
        self.baseline, self.samples, self.length_normalised = baseline, samples, length_normalised
        self.register_buffer("average", torch.zeros(()))

    def forward(self, model: Callable, guide: Callable, batch: Batch) -> Float[Tensor, ""]:
        """Its value estimates minus the objective, and its gradient that value's gradient."""
        guided = poutine.trace(guide).get_trace(batch)
        modelled = poutine.trace(poutine.replay(model, trace=guided)).get_trace(batch)
        objective, reward = torch.zeros_like(self.average), torch.zeros_like(self.average)
        for site in _counted(modelled):
            if not site["cond_indep_stack"]:
                objective = objective - _weight_kl(guided.nodes[site["name"]], site)
            elif site["cond_indep_stack"][0].name == "questions":
                reward = reward + self._term(site, site["fn"].log_prob(site["value"]))
            else:
                objective = objective + self._term(site, site["fn"].log_prob(site["value"])).sum()

        if drawn := guided.nodes.get("program"):
            assert isinstance(drawn["fn"], SequenceDistribution)
            log_q = drawn["fn"].log_prob(drawn["value"])
            # The gradient of log q itself has mean 0, unless it is divided by a length that depends on z.
            reward = reward - self._term(drawn, log_q if self.length_normalised else log_q.detach())
            score = (self._advantage(reward.detach()) * log_q).sum()
            objective = objective + score - score.detach()
        return -(objective + reward.sum())

    def _term(self, site: Site, log_prob: Float[Tensor, "rows"]) -> Float[Tensor, "rows"]:
        if self.length_normalised and site["name"].endswith(_SEQUENCES):
            log_prob = log_prob / ((site["value"] != END).sum(-1) + 1).clamp(max=site["value"].shape[-1])
        return scale_and_mask(log_prob, site["scale"], site["mask"])

    def _advantage(self, reward: Float[Tensor, "rows"]) -> Float[Tensor, "rows"]:
        """Neither baseline depends on the program that it is subtracted from, so neither adds bias."""
        if self.baseline == "leave-one-out":
            own = reward.view(-1, self.samples)
            return ((own - own.mean(-1, keepdim=True)) * self.samples / (self.samples - 1)).flatten()
        advantage = reward - self.average
        self.average += _UPDATE * advantage.mean()
        return advantage


def _counted(trace: poutine.Trace) -> Iterator[Site]:
    for site in poutine.util.prune_subsample_sites(trace).nodes.values():
        if site["type"] == "sample" and site["mask"] is not False and not site["infer"].get("_deterministic"):
            yield site


def _weight_kl(guided: Site, modelled: Site) -> Float[Tensor, ""]:
    try:
        kl = kl_divergence(guided["fn"], modelled["fn"])
    except NotImplementedError:
        kl = guided["fn"].log_prob(guided["value"]) - modelled["fn"].log_prob(guided["value"])
    return modelled["scale"] * kl
