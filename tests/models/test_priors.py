import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import TraceMeanField_ELBO
from scipy import integrate, stats
from torch.distributions import kl_divergence

from cbns import InputError, priors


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
