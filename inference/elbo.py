"""The ELBO, with an analytic KL on the weights where there is one, and a baseline for latent programs.

Stock `Trace_ELBO` has the same expectation. But it has no baseline, adds the weights' log density to every
program's reward, and finds no analytic KL. `TraceMeanField_ELBO` loses the Jacobian in an autoguide's sites.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from torch import Tensor, nn
from torch.distributions import kl_divergence

from cbns.domains.data.batch import Batch
from cbns.executors.domain import END
from cbns.inference.distributed import ProcessGroup
from cbns.models.parsers.sequences import SequenceDistribution

Baseline = Literal["leave-one-out", "moving-average"]
Site = dict[str, Any]

_UPDATE = 0.99  # the appendix's D, in b += D (R - b)
_SEQUENCES = ("program", "question", "parse")


def negative_elbo(model: Callable, guide: Callable, *arguments: Any) -> Float[Tensor, ""]:
    """For a model in which only the weights, and their priors' sites, are latent."""
    guided, modelled = _traces(model, guide, *arguments)
    observed = (site for site in _counted(modelled) if site["is_observed"])
    return _weights_kl(guided, modelled) - sum(_log_prob(site).sum() for site in observed)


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
        guided, modelled = _traces(model, guide, batch)
        reward = torch.zeros_like(self.average)
        objective = reward - _weights_kl(guided, modelled)
        for site in _counted(modelled):
            if any(frame.name == "questions" for frame in site["cond_indep_stack"]):
                reward = reward + self._term(site, site["fn"].log_prob(site["value"]))
            elif site["is_observed"]:
                objective = objective + self._term(site, site["fn"].log_prob(site["value"])).sum()

        if drawn := guided.nodes.get("program"):
            assert isinstance(drawn["fn"], SequenceDistribution)
            log_q = drawn["fn"].log_prob(drawn["value"])
            # The gradient of log q itself has mean 0, unless it is divided by a length that depends on z.
            reward = reward - self._term(drawn, log_q if self.length_normalised else log_q.detach())
            score = (self._advantage(reward.detach(), ProcessGroup(size=batch.processes)) * log_q).sum()
            objective = objective + score - score.detach()
        return -(objective + reward.sum())

    def _term(self, site: Site, log_prob: Float[Tensor, "rows"]) -> Float[Tensor, "rows"]:
        if self.length_normalised and site["name"].endswith(_SEQUENCES):
            log_prob = log_prob / ((site["value"] != END).sum(-1) + 1).clamp(max=site["value"].shape[-1])
        return scale_and_mask(log_prob, site["scale"], site["mask"])

    def _advantage(
        self, reward: Float[Tensor, "rows"], processes: ProcessGroup = ProcessGroup()
    ) -> Float[Tensor, "rows"]:  # noqa: B008
        """Neither baseline depends on the program that it is subtracted from, so neither adds bias."""
        if self.baseline == "leave-one-out":
            by_question = reward.view(-1, self.samples)
            return (
                (by_question - by_question.mean(-1, keepdim=True)) * self.samples / (self.samples - 1)
            ).flatten()
        advantage = reward - self.average
        self.average += _UPDATE * processes.mean(advantage.mean()).nan_to_num(0, 0, 0)
        return advantage


def _traces(model: Callable, guide: Callable, *arguments: Any) -> tuple[poutine.Trace, poutine.Trace]:
    guided = poutine.trace(guide).get_trace(*arguments)
    return guided, poutine.trace(poutine.replay(model, trace=guided)).get_trace(*arguments)


def _log_prob(site: Site) -> Tensor:
    return scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])


def _counted(trace: poutine.Trace) -> Iterator[Site]:
    for site in poutine.util.prune_subsample_sites(trace).nodes.values():
        if site["type"] == "sample" and site["mask"] is not False and not site["infer"].get("_deterministic"):
            yield site


def _weights_kl(guided: poutine.Trace, modelled: poutine.Trace) -> Any:
    """Over the guide's sites outside the data: the weights, their priors' sites, and its auxiliary ones."""
    sites = [site for site in _counted(guided) if site["name"] != "program"]
    last = {site["name"].partition(".")[0]: site["name"] for site in sites}
    total: Any = 0.0
    for site in sites:
        prior = modelled.nodes.get(site["name"])
        if prior is None:
            total = total + _log_prob(site).sum()
            continue
        # A closed form averages over the site, which is right only if no later site depends on its value.
        if site["name"] in last.values() and not isinstance(site["fn"], Delta):
            with suppress(NotImplementedError):
                total = total + prior["scale"] * kl_divergence(site["fn"], prior["fn"]).sum()
                continue
        total = total + _log_prob(site).sum() - _log_prob(prior).sum()
    return total
