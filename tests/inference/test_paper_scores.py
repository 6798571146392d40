"""Eq. 9, 10 and 12 to 14, against values worked out from their definitions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cbns
from cbns.inference.predictive import paper_scores as scores
from cbns.inference.predictive.prediction import Step


def logs(*probabilities):
    return torch.tensor(probabilities, dtype=torch.float64).log()


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=8), st.floats(0.5, 4), st.floats(1e-4, 1))
def test_eq_9_and_10_match_their_formulas(probabilities, exponent, floor):
    mean, variance = np.mean(probabilities), np.var(probabilities)
    assert scores.log_calibrated_probability(logs(*probabilities), floor).exp() == pytest.approx(
        mean / (variance + floor)
    )
    assert scores.steadiness(logs(*probabilities), exponent) == pytest.approx(
        (1 - variance / mean) ** exponent
    )


def test_eq_9_with_no_floor_prefers_an_unlikely_program():
    unlikely, likely = logs(0.0005, 0.0015), logs(0.85, 0.95)
    literal = [scores.log_calibrated_probability(draws, 0).exp().item() for draws in (unlikely, likely)]
    assert literal == pytest.approx([4000, 360])
    assert scores.log_calibrated_probability(unlikely, 0.1) < scores.log_calibrated_probability(likely, 0.1)


def test_zero_variance_is_steady_and_ranks_by_the_mean():
    equal = logs([1.0, 0.3, 0.01]).expand(16, -1)
    ranks = scores.log_calibrated_probability(equal, 0)
    assert ranks.isfinite().all() and (ranks.diff() < 0).all()
    assert scores.steadiness(equal, 2).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "draws", [[-58.0, -57.0], [-2000.0, -3000.0], [-math.inf, -math.inf], [0.0, -math.inf]]
)
@pytest.mark.parametrize("floor", [0, 0.1])
def test_underflow_gives_finite_scores(draws, floor):
    assert scores.log_calibrated_probability(torch.tensor(draws), floor).isfinite()
    assert scores.steadiness(torch.tensor(draws), 2) == pytest.approx(0.25 if draws[0] == 0 else 1)


@pytest.mark.parametrize(("values", "expected"), [(2, 0.25), (8, 0.8125)])
def test_a_coin_flip_between_two_values_scores_by_how_many_there_are(values, expected):
    assert scores.concept_scores(torch.eye(values)[:2].log()).mean() == pytest.approx(expected)


OBJECTS = {
    0: {"size": 0.9, "color": 0.8, "material": 0.7, "shape": 0.6},
    3: {"size": 0.5, "color": 0.95, "material": 0.99, "shape": 0.85},
}


def step_scores(text, results, objects=OBJECTS):
    program = cbns.CLEVR.program(text)
    steps = [Step(token.text, result, 1.0) for token, result in zip(program, results, strict=True)]
    return scores.step_scores(cbns.CLEVR, program, steps, objects)


def test_a_step_scores_the_least_among_the_objects_that_it_looks_at():
    asked = "scene.filter_color[red].unique.query_shape"
    assert step_scores(asked, [(0, 3), (3,), 3, "cube"]) == [None, 0.8, None, 0.85]
    same = "scene.filter_shape[cube].unique.same_size.filter_material[metal].count"
    assert step_scores(same, [(0, 3), (0,), 0, (), (), "0"]) == [None, 0.6, None, 0.5, None, None]
    assert scores.image_scores(cbns.CLEVR, OBJECTS) == {
        "size": 0.5,
        "color": 0.8,
        "material": 0.7,
        "shape": 0.6,
    }


def test_an_empty_scene_and_a_program_without_attributes_leave_the_programs_score():
    for steps in (
        step_scores("scene.filter_color[red].count", [(), (), "0"], {}),
        step_scores("scene.count", [(0, 3), "2"]),
    ):
        assert set(steps) == {None}
        assert scores.answer_score(scores.perception_score(steps), 0.81, 0.5) == pytest.approx(0.9)
    assert set(scores.image_scores(cbns.CLEVR, {}).values()) == {1}


def test_eq_14_mixes_the_geometric_mean_with_the_programs_score():
    perception = scores.perception_score([0.99] * 9 + [None, 0.1])
    assert perception == pytest.approx((0.99**9 * 0.1) ** 0.1)
    assert scores.answer_score(perception, 0.5, 0.25) == pytest.approx(perception**0.25 * 0.5**0.75)


def test_the_share_goes_to_the_score_that_finds_the_errors():
    correct, telling = np.array([True, True, False, False]), np.array([0.9, 0.9, 0.8, 0.8])
    misleading = np.array([0.5, 0.5, 1, 1])
    assert scores.tuned_share(telling, misleading, correct) == 0.9
    assert scores.tuned_share(misleading, telling, correct) == 0.1
    assert scores.tuned_share(np.array([0.1, 0.1, 1, 1]), telling, correct) > 0
    assert scores.tuned_share(telling, misleading, np.ones(4, bool)) == 0.5
