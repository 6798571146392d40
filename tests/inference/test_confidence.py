import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbns.inference.predictive.prediction import answer_probabilities, confidence
from cbns.models.parts import LOW_P_VALID


def test_answer_probabilities_are_the_mean_of_a_dirichlet_posterior():
    assert answer_probabilities(np.array([3, 1])) == pytest.approx([3.25 / 4.5, 1.25 / 4.5])


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=40))
def test_answer_probabilities_are_a_distribution_without_certainty(counts):
    probabilities = answer_probabilities(np.array(counts))
    assert probabilities.sum() == pytest.approx(1)
    assert 0 < probabilities.min() <= probabilities.max() < 1


def test_a_misfit_is_discounted_by_bayes_rule():
    assert confidence(0.9, 0.01, unresolved=False) == pytest.approx(0.9 * 19 / (19 + 99))


@given(st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_confidence_is_the_probability_unless_the_model_abstains(probability, p_valid, unresolved):
    stated = confidence(probability, p_valid, unresolved)
    assert 0 <= stated <= probability / 2 if unresolved or p_valid < LOW_P_VALID else stated == probability
