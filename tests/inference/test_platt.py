import numpy as np
import pytest
from scipy.special import expit

from cbns.inference.predictive.calibration import apply_platt, fit_platt


def test_the_line_that_made_the_data_is_found():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(2, 2, 50_000)
    correct = rng.random(50_000) < expit(0.5 * log_odds - 0.3)
    assert fit_platt(expit(log_odds), correct) == pytest.approx((0.5, -0.3), abs=0.03)


@pytest.mark.parametrize("correct", [[True] * 3, [False] * 3, [True, False, False]])
def test_answers_keep_their_order_and_some_doubt_whatever_the_data(correct):
    line = fit_platt(np.tile([0.6, 0.9, 0.99], 50), np.tile(correct, 50))
    assert 0 < apply_platt(0.6, *line) < apply_platt(0.9, *line) < apply_platt(0.99, *line) < 1


def test_no_data_changes_nothing():
    assert apply_platt(0.7, *fit_platt(np.empty(0), np.empty(0, bool))) == pytest.approx(0.7)
