import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cbns
from cbns.inference.predictive.boxes import count_interval
from cbns.inference.predictive.speaker import Heard, Reading, Speaker

DOMAIN = cbns.Domain("pets", {"class": ["cat", "dog"]}, layout=cbns.Boxes(slots=12))


def tally(reading, shares, subject=0):
    found = torch.zeros(1, len(Reading), len(DOMAIN.answers))
    for answer, share in shares.items():
        found[0, reading, DOMAIN.answers.index(answer)] = share
    return Heard(found, torch.tensor([subject]))


def fitted(*cases):
    rows = [(one, answer) for one, said in cases for answer, times in said.items() for _ in range(times)]
    return Speaker.fit(
        DOMAIN,
        [one for one, _ in rows],
        [answer for _, answer in rows],
    )


def chance(speaker, heard, answer):
    return speaker.answers(DOMAIN, heard)[0, DOMAIN.answers.index(answer)]


def test_it_recovers_how_often_each_reading_is_followed():
    plain, partial = tally(Reading.PLAIN, {"3": 1}), tally(Reading.PARTIAL, {"3": 1})
    speaker = fitted((plain, {"3": 800, "2": 100, "4": 100}), (partial, {"3": 400, "2": 300, "1": 300}))
    assert chance(speaker, plain, "3") == pytest.approx(0.8, abs=0.03)
    assert chance(speaker, partial, "3") == pytest.approx(0.4, abs=0.06)


def test_it_learns_that_people_ask_about_what_is_there():
    """With odds of 4 for asking about what is there, Bayes' rule turns 20% into 50%."""
    cases = [
        (tally(Reading.PLAIN, {"yes": v, "no": 1 - v}), round(1000 * 4 * v / (1 + 3 * v)))
        for v in (0, 0.5, 1)
    ]
    speaker = fitted(*((heard, {"yes": yes, "no": 1000 - yes}) for heard, yes in cases))
    assert chance(speaker, tally(Reading.PLAIN, {"yes": 0.2, "no": 0.8}), "yes") == pytest.approx(
        0.5, abs=0.02
    )


def test_a_class_that_is_nearly_always_alone_is_surely_counted_so_and_no_other_is():
    cat, dog = (tally(Reading.PLAIN, {"1": 0.7, "2": 0.3}, subject) for subject in (1, 2))
    speaker = fitted((cat, {"1": 198, "2": 2}), (dog, {"1": 140, "2": 60}))
    assert chance(speaker, cat, "1") > 0.96 and chance(speaker, dog, "1") == pytest.approx(0.7, abs=0.03)


def test_answers_that_the_domain_lacks_keep_their_share():
    foreign = tally(Reading.FOREIGN, {"cat": 1})
    said = fitted((foreign, {"tennis": 900, "dog": 100})).answers(DOMAIN, foreign)
    assert said.sum() == pytest.approx(0.1, abs=0.01) and DOMAIN.answers[said.argmax()] == "dog"


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9).filter(any))
def test_an_interval_is_the_shortest_that_holds_nine_tenths_and_the_likeliest_count(weights):
    weights = np.array(weights) + 1e-3 * np.arange(len(weights))  # so that none holds nine tenths exactly
    low, high = count_interval(weights)
    spans = [(a, b) for a in range(weights.argmax() + 1) for b in range(weights.argmax(), len(weights))]
    enough = [(a, b) for a, b in spans if weights[a : b + 1].sum() >= 0.9 * weights.sum()]
    assert (low, high) in enough and high - low == min(b - a for a, b in enough)
