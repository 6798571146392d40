"""Guides and NUTS against a layer whose tempered posterior is known exactly."""

import math
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

import cbns
from cbns import guides, priors
from cbns.domains.data.batch import Batch
from cbns.guides.model_guides import RandomLayers
from cbns.inference.elbo import WeightELBO
from cbns.inference.refit import FrozenLayer, LayerData, fit_guide, run_chains
from cbns.models.bayesian import RandomHead

OBSERVED = torch.tensor([1.0, 2.0, 1.5, 3.5])
SCALE, KL_WEIGHT = 0.5, 0.25
PRECISION = 1 / SCALE**2 + len(OBSERVED) / KL_WEIGHT
MEAN = OBSERVED.sum().item() / KL_WEIGHT / PRECISION


class OneWeight(cbns.Model):
    def __init__(self, prior):
        super().__init__(None, None)
        self.parser, self.perception = (RandomHead(1, 1, 1) for _ in range(2))
        self.with_priors({"parser": prior})


negative_elbo = WeightELBO().differentiable_loss


class GaussianLayer(FrozenLayer):
    def _with_features(self, number):
        return Batch(programs=torch.arange(4).view(2, 2, 1)[number])

    def _log_likelihood(self, batch, weight):
        return dist.Normal(weight[0], 1.0).log_prob(OBSERVED[batch.programs]).sum()


def layer(prior=None):
    model = OneWeight(prior or priors.Normal(SCALE))
    return GaussianLayer(model, "parser", LayerData(4, [None, None], [2, 2]), KL_WEIGHT)


def users_guide(initial):
    scale = pyro.param("scale", torch.full_like(initial, 0.1), constraint=dist.constraints.positive)
    pyro.sample("weight", dist.Normal(pyro.param("loc", initial), scale).to_event(2))


@pytest.mark.parametrize("family", [guides.MeanField(), guides.LowRank(1), AutoNormal, users_guide])
def test_a_guide_finds_the_tempered_posterior(family):
    frozen = layer()
    guide = RandomLayers(frozen.model, family)
    fit_guide(frozen, guide, 500, seed=0)
    mean, variance = guide.moments("parser")
    assert mean.item() == pytest.approx(MEAN, abs=0.15)
    assert variance.sqrt().item() == pytest.approx(PRECISION**-0.5, rel=0.25)
    assert not pyro.get_param_store()


def test_nuts_aims_at_the_same_density():
    draws, divergences = run_chains(layer(), guides.NUTS(draws=200, warmup=50), seed=0)
    assert draws.shape == (2, 200, 1, 1) and divergences == 0 and not torch.equal(*draws)
    assert draws.mean().item() == pytest.approx(MEAN, abs=0.06)
    assert draws.std().item() == pytest.approx(PRECISION**-0.5, rel=0.15)


def test_the_elbo_at_the_exact_posterior_is_the_log_evidence():
    frozen = layer()
    exact = dist.Normal(torch.full((1, 1), MEAN), PRECISION**-0.5).to_event(2)
    grid = torch.linspace(-4, 6, 4001).double()
    joint = (
        dist.Normal(0, SCALE).log_prob(grid)
        + dist.Normal(grid[:, None], 1).log_prob(OBSERVED).sum(1) / KL_WEIGHT
    )
    batches = frozen.all_batches()
    losses = [
        negative_elbo(lambda: frozen(batches), lambda: pyro.sample("parser.weight", exact))
        for _ in range(600)
    ]
    assert -torch.stack(losses).mean().item() == pytest.approx(
        joint.logsumexp(0).item() + math.log(1 / 400), abs=0.15
    )


def hierarchical(like):
    scale = pyro.sample("scale", dist.LogNormal(like.new_zeros(()), 0.5))
    return dist.Normal(torch.zeros_like(like), scale[..., None, None]).to_event(2)


@pytest.mark.parametrize("family", [guides.MeanField(0.3), AutoNormal, AutoDiagonalNormal, users_guide])
def test_the_kl_of_a_hierarchical_prior_is_that_of_stock_trace_elbo(family):
    model = OneWeight(hierarchical)
    guide = RandomLayers(model, family)
    sites = SimpleNamespace(
        model=lambda: model.draw_weight("parser"), guide=lambda: guide.draw_weight("parser")
    )
    assert "parser.scale" in pyro.poutine.trace(sites.guide).get_trace()
    ours = torch.stack([negative_elbo(sites.model, sites.guide) for _ in range(250)])
    stock = pyro.infer.Trace_ELBO(250).loss(sites.model, sites.guide)
    assert ours.mean().item() == pytest.approx(stock, abs=0.25)
