import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import TraceMeanField_ELBO
from scipy import integrate, stats
from torch.distributions import kl_divergence

import cbns
from cbns import InputError, priors
from cbns.models.priors import FixedPrior


def kl(theta, log_alpha):
    theta = torch.tensor([[theta]], dtype=torch.double)
    guide = dist.Normal(theta, math.exp(log_alpha / 2) * theta.abs()).to_event(2)
    return kl_divergence(guide, priors.LogUniform()(theta)).item()


@pytest.mark.parametrize(("log_alpha", "exact"), [(-4, 2.6258), (-2, 1.5442), (0, 0.4267), (2, 0.0662)])
def test_the_kl_has_its_known_values(log_alpha, exact):
    assert kl(0.3, log_alpha) == pytest.approx(exact, abs=0.01)


@given(st.floats(1e-3, 100), st.sampled_from([-1, 1]), st.floats(-6, 6))
def test_the_kl_matches_quadrature_at_any_weight(size, sign, log_alpha):
    # KL = E log|z + 1/sd| - E log|z| for a standard Normal z, with the constant that makes it 0 at infinity.
    shift = math.exp(-log_alpha / 2)
    halves = ((-12 - shift, -shift), (-shift, 12))
    mean_log = sum(
        integrate.quad(lambda z: stats.norm._pdf(z) * math.log(abs(z + shift)), *ends)[0] for ends in halves
    )
    assert kl(sign * size, log_alpha) == pytest.approx(mean_log + (0.5772157 + math.log(2)) / 2, abs=0.01)


def test_the_elbo_takes_the_analytic_path_under_a_plate():
    loc = torch.full((2, 3), 0.5)

    def model():
        pyro.sample("weight", priors.LogUniform()(loc))

    def guide():
        pyro.sample("weight", dist.Normal(loc, 0.5).to_event(2))

    elbo = TraceMeanField_ELBO(num_particles=4, vectorize_particles=True, max_plate_nesting=0)
    assert elbo.loss(model, guide) == pytest.approx(6 * kl(0.5, 0), rel=1e-5)


def test_the_density_is_one_over_the_size():
    weight = torch.tensor([[0.5, -4.0]])
    assert priors.LogUniform()(weight).log_prob(weight).item() == pytest.approx(-math.log(2))


def test_a_normal_prior_needs_a_positive_scale():
    with pytest.raises(InputError, match="above 0"):
        priors.Normal(0)


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (cbns.priors.Laplace(0.2), stats.laplace(0, 0.2).pdf),
        (cbns.priors.StudentT(0.2, df=4), stats.t(4, 0, 0.2).pdf),
        (
            cbns.priors.ScaleMixture(0.5, 0.05, 0.3),
            lambda w: 0.3 * stats.norm(0, 0.5).pdf(w) + 0.7 * stats.norm(0, 0.05).pdf(w),
        ),
        (FixedPrior(torch.distributions.Cauchy(0.0, 0.3)), stats.cauchy(0, 0.3).pdf),
    ],
)
def test_a_prior_has_the_density_of_its_name(prior, density):
    weight = torch.tensor([[0.01, -0.4, 1.5], [0.0, 0.2, -0.07]])
    assert prior(weight).log_prob(weight).item() == pytest.approx(
        np.log(density(weight.numpy())).sum(), rel=1e-4
    )


def test_the_horseshoe_is_a_gaussian_times_two_half_cauchys():
    with pyro.plate("draws", 40_000):
        draws = cbns.priors.Horseshoe(0.5)(torch.zeros(1, 1)).sample().flatten().abs().log()
    # log |Z| has the mean -(gamma + log 2) / 2 and the variance pi² / 8; a log half-Cauchy, 0 and pi² / 4.
    assert draws.mean().item() == pytest.approx(np.log(0.5) - (np.euler_gamma + np.log(2)) / 2, abs=0.05)
    assert draws.var().item() == pytest.approx(np.pi**2 * (1 / 8 + 2 / 4), rel=0.05)


def test_a_bare_distribution_follows_the_weight_to_its_device():
    prior = FixedPrior(pyro.distributions.StudentT(3.0, torch.zeros(3), 0.1, validate_args=False))
    assert prior(torch.zeros(2, 3, device="meta")).base_dist.loc.device.type == "meta"
