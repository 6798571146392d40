"""Guides and NUTS against a layer whose tempered posterior is known exactly."""

import math
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

import cbns
from cbns import guides, priors
from cbns.domains.data.batch import Batch
from cbns.guides.model_guides import RandomLayers
from cbns.inference.chains import coloured, run_chains, whitened
from cbns.inference.elbo import WeightELBO
from cbns.inference.refit import FrozenNetwork, LayerData, fit_guide, is_flat
from cbns.models.bayesian import RandomHead

OBSERVED = torch.tensor([1.0, 2.0, 1.5, 3.5])
SCALE, KL_WEIGHT = 0.5, 0.25
PRECISION = 1 / SCALE**2 + len(OBSERVED) / KL_WEIGHT
MEAN = OBSERVED.sum().item() / KL_WEIGHT / PRECISION


class OneWeight(cbns.Model):
    def __init__(self, prior):
        super().__init__(None, None)
        self.parser, self.perception = (RandomHead(1, 1, 1) for _ in range(2))
        self.with_priors({"parser": prior}, KL_WEIGHT)


negative_elbo = WeightELBO().differentiable_loss


class GaussianLayer(FrozenNetwork):
    def _prepared(self, number):
        return Batch(programs=torch.arange(4).view(2, 2, 1)[number])

    def log_likelihood(self, batches, weights):
        observed = torch.cat([OBSERVED[batch.programs] for batch in batches])
        return dist.Normal(weights["parser"][0], 1.0).log_prob(observed).mean()


def layer(prior=None, family=None):
    guide = RandomLayers(OneWeight(prior or priors.Normal(SCALE)), family or guides.MeanField())
    return GaussianLayer(guide, "parser", ["parser"], LayerData(4, [None, None], [2, 2]))


def fit(frozen, steps):
    with torch.no_grad():
        start = frozen.guide.moments("parser")[0]
    return fit_guide(frozen, "layer", {"parser": start}, steps, seed=0)


def on_a_grid(log_prior):
    """The tempered posterior's mean and standard deviation."""
    grid = torch.linspace(-4, 6, 4001).double()
    mass = (log_prior(grid) + dist.Normal(grid[:, None], 1).log_prob(OBSERVED).sum(1) / KL_WEIGHT).softmax(0)
    return (mass @ grid).item(), (mass @ (grid - mass @ grid).square()).sqrt().item()


def users_guide(initial):
    scale = pyro.param("scale", torch.full_like(initial, 0.1), constraint=dist.constraints.positive)
    pyro.sample("weight", dist.Normal(pyro.param("loc", initial), scale).to_event(2))


@pytest.mark.parametrize("family", [guides.MeanField(), guides.LowRank(1), AutoNormal, users_guide])
def test_a_guide_finds_the_tempered_posterior(family):
    frozen = layer(family=family)
    frozen.guide = RandomLayers(frozen.model, family, {"parser": torch.full((1, 1), MEAN - 0.3)})
    fit(frozen, 900)
    mean, variance = frozen.guide.moments("parser")
    assert mean.item() == pytest.approx(MEAN, abs=0.15)
    assert variance.sqrt().item() == pytest.approx(PRECISION**-0.5, rel=0.25)
    assert not pyro.get_param_store()


def test_nuts_aims_at_the_same_density():
    draws, divergences = run_chains(layer(), guides.NUTS(draws=200, warmup=50), seed=0)
    assert draws.shape == (2, 200, 1, 1) and divergences == 0 and not torch.equal(*draws)
    assert draws.mean().item() == pytest.approx(MEAN, abs=0.06)
    assert draws.std().item() == pytest.approx(PRECISION**-0.5, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [priors.Laplace(0.2), priors.StudentT(0.2), priors.ScaleMixture(0.5)])
def test_nuts_finds_the_posterior_under_priors_that_are_not_gaussian(prior):
    draws = run_chains(layer(prior), guides.NUTS(draws=300, warmup=60), seed=0)[0]
    mean, deviation = on_a_grid(lambda grid: prior(torch.zeros(1, 1)).log_prob(grid.float().view(-1, 1, 1)))
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((mean, deviation), abs=0.06)


@pytest.mark.parametrize("prior", [dist.Normal(1.0, 2.0), dist.Laplace(1.0, 0.3), dist.HalfCauchy(2.0)])
def test_whitening_keeps_each_quantile(prior):
    white = torch.linspace(-3, 3, 13)
    value, density = coloured(prior, white)
    torch.testing.assert_close(prior.cdf(value), torch.special.ndtr(white))
    torch.testing.assert_close(whitened(prior, value), white, atol=1e-3, rtol=0)
    assert density == -white.square().sum() / 2


def with_parameter(like):
    scale = pyro.param("scale", torch.tensor(1.5), constraint=dist.constraints.positive)
    return dist.Normal(torch.zeros_like(like), scale).to_event(2)


@pytest.mark.parametrize("prior", [priors.Normal(), with_parameter])
def test_a_learned_scale_is_the_one_with_the_most_evidence(prior):
    """The tempered data's mean is N(0, scale² + 1/16), and likeliest when that variance is its square."""
    frozen = layer(prior)
    frozen.guide = RandomLayers(frozen.model, guides.MeanField(0.2), {"parser": torch.full((1, 1), 1.9)})
    fit(frozen, 600)
    assert frozen.guide.prior_scale("parser") == pytest.approx(math.sqrt(2**2 - 1 / 16), rel=0.1)
    assert not pyro.get_param_store()


@pytest.mark.parametrize("family", [guides.MeanField(0.5), guides.LowRank(1, 0.5)])
def test_under_the_horseshoe_a_weight_shrinks_with_its_scales(family):
    guide = RandomLayers(OneWeight(priors.Horseshoe()), family)
    draws, (mean, variance) = guide.sample("parser", 1500), guide.moments("parser")
    assert (draws.mean().item(), draws.var().item()) == pytest.approx(
        (mean.item(), variance.item()), rel=0.12
    )

    def weight(scale):
        torch.manual_seed(0)
        return pyro.poutine.condition(guide.draw_weight, {"parser.global_scale": torch.tensor(scale)})(
            "parser"
        )

    torch.testing.assert_close(weight(0.25), weight(1.0) / 4)


def test_a_loss_is_flat_only_once_it_has_stopped_falling():
    noise, steps = np.random.default_rng(0).normal(0, 0.1, 600), np.arange(600)
    assert is_flat(noise[:50]) is None and is_flat(5 + noise)
    assert not is_flat(50 * np.exp(-steps / 500) + noise)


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
