import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from cbns.inference.scoring import metrics

CORRECT = np.array([True, True, False, True, False, True])
CONFIDENCE = np.array([0.95, 0.95, 0.95, 0.55, 0.25, 0.55])
APART = np.arange(6)


@given(st.lists(st.booleans(), min_size=1, max_size=50))
def test_independent_rows_get_wilsons_interval(correct):
    estimate = metrics.proportion(np.array(correct), np.arange(len(correct)))
    exact = binomtest(sum(correct), len(correct)).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("correct", [CORRECT, np.ones(6, bool), np.zeros(6, bool)])
def test_copies_within_a_cluster_do_not_narrow_the_interval(correct):
    once, copied = metrics.proportion(correct, APART), metrics.proportion(correct.repeat(9), APART.repeat(9))
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


@pytest.mark.parametrize(
    ("metric", "by_hand"),
    [
        (metrics.brier, (2 * 0.05**2 + 0.95**2 + 2 * 0.45**2 + 0.25**2) / 6),
        (metrics.calibration_error, (3 * (0.95 - 2 / 3) + 2 * 0.45 + 0.25) / 6),
        (metrics.auroc, (4 + 2 * 0.5) / 8),
    ],
)
def test_scores_match_sums_done_by_hand(metric, by_hand):
    estimate = metric(CORRECT, CONFIDENCE, APART)
    assert estimate.value == pytest.approx(by_hand)
    assert estimate.low < estimate.value < estimate.high


def test_auroc_needs_an_error():
    assert metrics.auroc(np.ones(6, bool), CONFIDENCE, APART) is None
