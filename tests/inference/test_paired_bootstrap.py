import numpy as np
import pytest

from cbns.inference.scoring import weighted_scores
from cbns.inference.scoring.paired_bootstrap import Resampled
from cbns.inference.scoring.weighted_scores import auroc, mean

APART = np.arange(400)


def width(resampled):
    return resampled.estimate().high - resampled.estimate().low


@pytest.mark.parametrize("score", [weighted_scores.brier, weighted_scores.calibration_error, auroc])
def test_a_weighted_score_is_scikit_learns_of_the_repeated_rows(score):
    rng = np.random.default_rng(0)
    confidence, counts = rng.integers(21, size=200) / 20, rng.integers(4, size=200)
    correct = rng.random(200) < confidence
    repeated = score(correct.repeat(counts), confidence.repeat(counts))
    assert score(correct, confidence).weighted(counts) == pytest.approx(repeated.value)


def test_a_difference_has_the_width_of_a_paired_test_and_copies_do_not_narrow_it():
    rng = np.random.default_rng(0)
    hardness, gain = rng.normal(0, 10, 400), rng.normal(0.5, 1, 400)
    for rows in (APART, APART.repeat(5)):
        a, b = (Resampled.of([mean(values[rows])], [0], rows) for values in (hardness + gain, hardness))
        assert (a - b).value == pytest.approx(gain.mean())
        assert width(a - b) == pytest.approx(2 * 1.96 * gain.std() / 20, rel=0.15)


def test_seeds_are_resampled_and_are_paired_only_if_they_are_the_same():
    def method(values, seeds):
        return Resampled.of([mean(np.full(400, float(value))) for value in values], seeds, APART)

    first = method([0, 1, 2], [0, 1, 2])
    assert width(first) > 1
    assert width(method([3, 1, 2], [2, 0, 1]) - first) == pytest.approx(0)
    assert width(method([1, 2, 3], [3, 4, 5]) - first) > 1


def test_a_run_without_errors_is_left_out_of_the_auroc():
    perfect, erring = auroc(APART >= 0, APART / 400), auroc(APART >= 100, APART / 400)
    assert Resampled.of([perfect, erring], [0, 1], APART).estimate().value == 1
    assert Resampled.of([perfect], [0], APART).estimate() is None
