import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceMeanField_ELBO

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
