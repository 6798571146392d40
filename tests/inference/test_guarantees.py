import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from cbns import InputError
from cbns.inference.predictive.guarantees import (
    FAILURE_CHANCE,
    THRESHOLDS,
    conformal_threshold,
    selective_threshold,
)


@given(st.integers(9, 200))
def test_one_question_an_image_gives_the_split_conformal_quantile(count):
    scores = np.random.default_rng(count).permutation(count).astype(float)
    rank = -(-9 * (count + 1) // 10)
    assert conformal_threshold(scores, np.arange(count), 0.9) == rank - 1


def test_an_image_weighs_the_same_however_many_questions_it_has():
    scores, copies = np.linspace(0, 1, 19), np.arange(19, 0, -1) ** 2
    assert conformal_threshold(scores.repeat(copies), np.arange(19).repeat(copies), 0.9) == scores[17]


def test_sets_cover_new_images_where_pooling_the_questions_does_not():
    rng = np.random.default_rng(0)
    ours, pooled = [], []
    for _ in range(2000):
        # A threshold covers that share of these uniform scores. Easy images have the most questions.
        hardness = rng.random(12)
        images = np.arange(12).repeat(np.ceil(20 * (1 - hardness)).astype(int))
        ours.append(conformal_threshold(hardness[images], images, 0.9))
        pooled.append(conformal_threshold(hardness[images], np.arange(len(images)), 0.9))
    assert np.mean(ours) == pytest.approx(12 / 13, abs=0.005)
    assert np.mean(pooled) < 0.8


@pytest.mark.parametrize(("coverage", "needed"), [(0.9, 9), (0.95, 19), (0.99, 99), (0.85, 6)])
def test_too_few_images_for_a_coverage_are_counted(coverage, needed):
    images = np.arange(needed).repeat(5)
    assert conformal_threshold(images / 100, images, coverage) == (needed - 1) / 100
    with pytest.raises(InputError, match=f"at least {needed} calibration images, .* has {needed - 1}"):
        conformal_threshold(images[5:] / 100, images[5:], coverage)


@pytest.mark.parametrize("wrong", range(7, 13))
def test_the_bound_is_the_exact_binomial_test(wrong):
    shown = binom.cdf(wrong, 2000, 0.01) <= FAILURE_CHANCE / len(THRESHOLDS)
    found = selective_threshold(np.full(2000, 0.995), np.arange(2000) >= wrong, np.arange(2000), 0.01)
    assert found == (0 if shown else math.inf)


def test_more_questions_are_no_substitute_for_images():
    images = np.arange(459).repeat(3)
    assert selective_threshold(np.ones(len(images)), images >= 0, images, 0.01) == 0
    with pytest.raises(InputError, match="under 1% needs at least 459 calibration images"):
        selective_threshold(np.ones(len(images))[3:], images[3:] >= 0, images[3:], 0.01)


def test_the_error_rate_is_seldom_above_its_bound_though_errors_come_by_the_image():
    rng, levels = np.random.default_rng(0), np.array([0.5, 0.8, 0.95, 0.98, 0.995])
    error_rates = np.array([0.3, 0.19, 0.02, 0.005, 0.0])  # from 0.8 up they average 5.4%
    images, chosen = np.arange(600).repeat(10), []
    for _ in range(300):
        level = rng.integers(5, size=600)
        correct = rng.random(600) >= error_rates[level]
        chosen.append(selective_threshold(levels[level][images], correct[images], images, 0.05))
    true_rates = np.array([error_rates[levels >= least].mean() for least in chosen if least < math.inf])
    assert len(true_rates) > 270
    assert (true_rates > 0.05).sum() <= FAILURE_CHANCE * 300


@pytest.mark.parametrize("share", [0, 1, 90, math.nan, "0.9"])
def test_what_is_no_share_is_refused(share):
    rows = np.arange(1000)
    with pytest.raises(InputError, match="coverage must be above 0 and below 1"):
        conformal_threshold(rows / 1000, rows, share)
    with pytest.raises(InputError, match="max_error must be above 0 and below 1"):
        selective_threshold(rows / 1000, rows >= 0, rows, share)
