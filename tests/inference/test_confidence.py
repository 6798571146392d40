import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from cbns.inference.predictive.correctness import CORRECTNESS, Correctness, Signals
from cbns.inference.predictive.earlier_confidence import EarlierRule
from cbns.inference.predictive.prediction import answer_probabilities
from cbns.models.parts import LOW_P_VALID

share = st.floats(0, 1)
signals = st.builds(Signals, share, share, share, st.booleans(), share, share, st.booleans(), *[share] * 8)


def test_answer_probabilities_are_the_mean_of_a_dirichlet_posterior():
    assert answer_probabilities(np.array([3, 1])) == pytest.approx([3.25 / 4.5, 1.25 / 4.5])


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=40))
def test_answer_probabilities_are_a_distribution_without_certainty(counts):
    probabilities = answer_probabilities(np.array(counts))
    assert probabilities.sum() == pytest.approx(1)
    assert 0 < probabilities.min() <= probabilities.max() < 1


@given(share, signals)
def test_no_doubt_raises_a_confidence(probability, doubts):
    best = max(probability, doubts.guessed)
    assert 0 <= CORRECTNESS(probability, doubts) <= CORRECTNESS(best, Signals()) <= best


def test_one_more_valid_draw_never_makes_a_leap_and_a_false_premise_stays_low():
    stated = [CORRECTNESS(answer_probabilities(np.eye(28)[0] * n)[0], Signals(n / 100)) for n in range(101)]
    assert 0 < np.diff(stated).min() <= np.diff(stated[1:]).max() < 0.2 and stated[5] - stated[4] < 0.05
    assert stated[0] < 0.03 and stated[1] < 0.5 and stated[100] > 0.97


def test_failed_draws_guesses_count_only_where_the_scene_is_in_doubt():
    def stated(**signals):
        return CORRECTNESS(1 / 28, Signals(p_valid=0, **signals))

    assert stated(guessed=0.9, scene_spread=0.1) < 0.05 and stated(guessed=0.1, scene_spread=0.6) < 0.1
    assert 0.4 < stated(guessed=0.9, scene_spread=0.6) < 0.9
    rule = Correctness(50, *[0] * 8, vote_trust=0, blamed_spread=0.3)
    assert rule(0.6, Signals(scene_spread=0.3, guessed=0.8)) == pytest.approx(0.6 / 2 + 0.8 / 4)


@pytest.mark.parametrize("doubt", [Signals(unexpressed=1), Signals(unfamiliar=True)])
def test_agreeing_draws_are_not_trusted_past_the_operations_or_on_a_strange_image(doubt):
    assert CORRECTNESS(0.99, doubt) < 0.3


def test_the_weights_that_made_the_data_are_found():
    rng, true = np.random.default_rng(0), Correctness(3, 1, 0.5, 0.4, 0.3, 2, 1.5, 1, 0.5)
    columns = rng.random((20_000, 7)) * (rng.random((20_000, 7)) < 0.3)
    rows = [Signals(1 - a, b, c, bool(d), e, f, bool(g)) for a, b, c, d, e, f, g in columns.tolist()]
    probability = rng.uniform(0.6, 0.99, len(rows))
    correct = rng.random(len(rows)) < list(map(true, probability, rows))
    found = Correctness.fit(probability, rows, correct)
    assert astuple(found)[3:9] == pytest.approx(astuple(true)[3:9], abs=0.4)
    assert (
        np.mean([abs(found(*row) - true(*row)) for row in zip(probability[:500], rows, strict=False)]) < 0.01
    )
    assert true(0.8, Signals(unfamiliar=True)) == pytest.approx(0.8 / (1 + math.exp(-1)))


def test_a_guess_that_is_not_believed_is_right_by_luck():
    rule = Correctness(0, *[0] * 8, unexplained=1, luck=0.8)
    believed, doubts = 1 / (1 + math.e**2), Signals(unexplained=math.sqrt(math.e**2 - 1), chance=0.5)
    assert rule(1, doubts) == pytest.approx(believed + (1 - believed) ** 2 * 0.4)


def test_earlier_runs_discount_a_misfit_by_bayes_rule():
    assert EarlierRule(LOW_P_VALID)(0.9, Signals(0.01)) == pytest.approx(0.9 * 19 / (19 + 99))


@given(share, share, st.booleans())
def test_earlier_runs_state_the_probability_unless_they_abstain(probability, p_valid, unresolved):
    stated = EarlierRule(LOW_P_VALID)(probability, Signals(p_valid, 0.1 * unresolved))
    assert 0 <= stated <= probability / 2 if unresolved or p_valid < LOW_P_VALID else stated == probability
