import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceMeanField_ELBO
from torch.distributions import kl_divergence

from cbns import guides, priors


def test_variational_dropout_has_noise_in_proportion_to_the_weight():
    weight = torch.tensor([[0.5, -2.0, 0.0]])
    posterior = guides.VariationalDropout(max_noise_ratio=0.25)(weight)
    with torch.no_grad():
        posterior.raw_noise.fill_(50)
    torch.testing.assert_close(posterior().mean, weight)
    torch.testing.assert_close(posterior().stddev, 0.5 * weight.abs())
    assert posterior().log_prob(weight).isfinite()


def test_mean_field_finds_a_conjugate_posterior():
    observed, posterior = torch.tensor([1.0, 2.0, 1.5, 3.5]), guides.MeanField(0.1)(torch.zeros(1, 1))

    def model():
        weight = pyro.sample("weight", priors.Normal(0.5)(torch.zeros(1, 1)))
        pyro.sample(
            "data", dist.Normal(weight[..., 0], 1.0).expand([*weight.shape[:-2], 4]).to_event(1), obs=observed
        )

    def guide():
        pyro.sample("weight", posterior())

    elbo = TraceMeanField_ELBO(num_particles=2000, vectorize_particles=True, max_plate_nesting=0)
    optimizer = torch.optim.Adam(posterior.parameters(), 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        elbo.differentiable_loss(model, guide).backward()
        optimizer.step()
    precision = 1 / 0.5**2 + 4
    assert posterior().mean.item() == pytest.approx(8 / precision, abs=0.02)
    assert posterior().stddev.item() == pytest.approx(precision**-0.5, abs=0.02)


def test_noise_per_layer_is_one_number():
    posterior = guides.VariationalDropout(per="layer")(torch.tensor([[0.5, -2.0, 1.0]]))
    ratio = posterior().variance / posterior().mean ** 2
    assert posterior.raw_noise.numel() == 1 and ratio.std() < 1e-6


def low_rank():
    posterior = guides.LowRank(rank=2, initial_scale=0.3)(torch.randn(2, 3))
    with torch.no_grad():
        posterior.directions.normal_()
    return posterior()


def test_the_low_rank_kl_is_that_of_a_dense_gaussian():
    q = low_rank()
    dense = dist.MultivariateNormal(q.flat.mean, q.flat.covariance_matrix)
    exact = kl_divergence(dense, dist.MultivariateNormal(torch.zeros(6), 0.25 * torch.eye(6)))
    torch.testing.assert_close(kl_divergence(q, priors.Normal(0.5)(q.mean)), exact, atol=1e-3, rtol=1e-4)


def test_the_low_rank_kl_to_a_laplace_is_the_mean_log_ratio():
    q, p = low_rank(), priors.Laplace(0.5)(torch.zeros(2, 3))
    draws = q.expand((100_000,)).sample()
    assert kl_divergence(q, p).item() == pytest.approx(
        (q.log_prob(draws) - p.log_prob(draws)).mean().item(), abs=0.05
    )
