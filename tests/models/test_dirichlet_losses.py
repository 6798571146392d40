"""With two answers a Dirichlet is a Beta, whose expectations quadrature gives to many digits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from cbns.models import dirichlet_losses as losses

FIRST = torch.tensor([0])
concentrations = st.tuples(st.floats(1, 30), st.floats(1, 30))


def row(values):
    return torch.tensor([values], dtype=torch.float64)


def kl(first, second):
    return beta(*first).expect(lambda p: beta.logpdf(p, *first) - beta.logpdf(p, *second))


@pytest.mark.parametrize("concentration", [(1.0, 1.0), (2.5, 7.0), (30.0, 1.5)])
def test_each_loss_is_the_expectation_that_defines_it(concentration):
    expected = {
        losses.expected_squared_error: beta(*concentration).expect(lambda p: 2 * (1 - p) ** 2),
        losses.expected_cross_entropy: beta(*concentration).expect(lambda p: -math.log(p)),
        losses.misleading_evidence: kl((1, concentration[1]), (1, 1)),
    }
    for loss, value in expected.items():
        assert loss(row(concentration), FIRST).item() == pytest.approx(value, abs=1e-6)
    for familiar, target in ((True, (99, 1)), (False, (1, 1))):
        found = losses.prior_network_loss(row(concentration), FIRST, torch.tensor([familiar]))
        assert found.item() == pytest.approx(kl(target, concentration), rel=1e-4, abs=1e-5)
        found = losses.prior_network_loss(row(concentration), FIRST, torch.tensor([familiar]), reverse=True)
        assert found.item() == pytest.approx(kl(concentration, target), rel=1e-4, abs=1e-5)


@given(st.integers(2, 300))
def test_with_no_evidence_the_losses_have_closed_forms(answers):
    flat = row([1.0] * answers)
    assert losses.expected_squared_error(flat, FIRST).item() == pytest.approx(
        1 - 2 / answers + 2 / (answers + 1)
    )
    assert losses.expected_cross_entropy(flat, FIRST).item() == pytest.approx(
        sum(1 / n for n in range(1, answers))
    )
    assert losses.misleading_evidence(flat, FIRST).item() == pytest.approx(0, abs=1e-9)
    assert losses.prior_network_loss(flat, FIRST, torch.tensor([True])).isfinite()


@given(concentrations)
def test_evidence_for_the_true_answer_is_never_penalised(concentration):
    assert losses.misleading_evidence(row(concentration), FIRST).item() == pytest.approx(
        math.log(concentration[1]) - 1 + 1 / concentration[1], abs=1e-9
    )
