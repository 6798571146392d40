from dataclasses import replace

import numpy as np
import pytest
import torch

import cbns
from cbns import InputError
from cbns.analysis.checks import Check, statistics
from cbns.inference.predictive.replicates import Replicates, replicate


def with_answers(split, answers):
    return replace(
        split, questions=[replace(q, answer=answer) for q, answer in zip(split, answers, strict=True)]
    )


@pytest.fixture
def seen(shapes):
    return shapes["train"][::16]


def test_tail_probabilities_count_ties_and_the_data_itself():
    replicated = np.arange(199.0)
    tails = [Check("", "", observed, replicated).tail_probability for observed in (-1, 0, 99, 189, 500)]
    assert tails == pytest.approx([0.01, 0.02, 1, 0.11, 0.01])


def test_data_from_the_model_itself_seldom_fails(clevr):
    split, rng, tails = clevr["train"], np.random.default_rng(0), []
    answers = split.domain.answers
    lengths = np.tile([len(question.program) for question in split], (200, 1))
    for _ in range(30):
        drawn = rng.integers(4, size=len(split)) + rng.binomial(
            3, rng.beta(2, 2, (201, 1)), (201, len(split))
        )
        real = with_answers(split, [answers[answer] for answer in drawn[0]])
        checks = statistics(real, Replicates(drawn[1:], lengths, None), False)
        tails += [
            check.tail_probability for check in checks if check.name.startswith(("answers", "agreement"))
        ]
    assert np.mean(np.less(tails, 0.05)) < 0.12 and 0.35 < np.mean(tails) < 0.7


@pytest.mark.parametrize("name", ["shapes_model", "prob_nmn"])
def test_a_good_model_passes_and_shuffled_answers_fail(name, seen, request):
    model = request.getfixturevalue(name)
    checks = model.posterior_check(seen)
    assert not checks.failed and {"agreement", "program length", "invalid programs"} < set(checks)
    assert set(checks.skipped) == {"counts", "objects per scene"}
    assert checks.plot().png().startswith(b"\x89PNG") and "None fails" in checks._repr_html_()
    shuffled = with_answers(seen, np.random.default_rng(0).permutation([q.answer for q in seen]).tolist())
    assert "agreement" in model.posterior_check(shuffled).failed


def test_a_gap_within_the_tolerance_does_not_fail_however_sure_it_is():
    replicated = np.linspace(0.001, 0.003, 400)
    small, large = (Check("", "", 0.0, times * replicated, None, 0.03) for times in (1, 100))
    assert (small.fails, small.verdict) == (False, "small but real: gap -0.002")
    assert (large.fails, large.verdict) == (True, "fails: gap -0.200")


def test_a_model_that_is_no_better_than_the_baselines_is_told_so(shapes_model, shapes):
    assert not shapes_model.posterior_check(shapes["val"])["baselines"].fails
    with torch.no_grad():
        shapes_model._predictive().model.perception.head.output.weight.zero_()
    checks = shapes_model.posterior_check(shapes["val"])
    assert (
        "baselines" in checks.failed
        and "no better than a baseline that sees no image" in checks._repr_html_()
    )


def test_ones_own_statistics_see_answers_programs_and_scenes(clevr_model, clevr):
    val, name = clevr["val"], "<b>$x^$"
    own = {
        name: lambda made: made.answers.count("yes"),
        "steps": lambda made: np.mean([len(val.domain.program(one)) for one in made.programs]),
        "objects": lambda made: np.mean([len(scene) for scene in made.scenes]),
        "red": lambda made: sum(thing["color"] == "red" for scene in made.scenes for thing in scene),
    }
    checks, gold = (
        clevr_model.posterior_check(val, statistics=own, gold_scenes=given) for given in (False, True)
    )
    assert checks[name].observed == [question.answer for question in val].count("yes")
    for ours, built_in in (("steps", "program length"), ("objects", "objects per scene")):
        np.testing.assert_allclose(checks[ours].replicated, checks[built_in].replicated)
    assert set(gold["red"].replicated) == {gold["red"].observed} and gold["red"].observed > 0
    assert "<b>" not in checks._repr_html_()


def test_a_statistic_that_gives_no_number_is_refused(shapes_model, seen):
    for own, reason in [
        ({"list": lambda made: made.answers}, "the statistic 'list' failed"),
        ({"nan": lambda made: np.nan}, "not a finite number for the real data"),
        ({"agreement": lambda made: 0}, "another name"),
        ([len], "a dictionary from names to functions"),
    ]:
        with pytest.raises(InputError, match=reason):
            shapes_model.posterior_check(seen[:4], statistics=own)


def test_a_model_that_sees_too_few_objects_fails(clevr_model, clevr):
    good = clevr_model.posterior_check(clevr["val"])["objects per scene"]
    with torch.no_grad():
        clevr_model._predictive().model.perception.head.output.bias[0] -= 30
    wrong = clevr_model.posterior_check(clevr["val"])
    assert good.observed == np.mean([len(scene.attributes) for scene in clevr["val"].scenes.values()])
    assert not good.fails and {"objects per scene", "counts"} <= set(wrong.failed)


@pytest.mark.parametrize("name", ["shapes_model", "prob_nmn"])
def test_replicates_are_not_copies_of_the_observations(name, seen, request):
    predictive = request.getfixturevalue(name)._predictive(draws=20)
    flipped = with_answers(seen, ["no" if q.answer == "yes" else "yes" for q in seen])
    made, blind = (replicate(predictive, split, False, from_prior=False) for split in (seen, flipped))
    assert (made.answers == blind.answers).all()
    assert (blind.answers == [seen.domain.answers.index(q.answer) for q in flipped]).mean() < 0.1


@pytest.mark.slow
def test_a_prior_check_needs_no_fit_and_leaves_none(seen):
    model = cbns.CBNS(seen.domain, prior="normal", device="cpu")
    checks = model.prior_check(seen)
    assert "agreement" in checks.failed and checks["program length"].replicated.std() > 0
    with pytest.raises(InputError, match="no weights yet"):
        model.predict(seen)


def test_prob_nmns_prior_check_draws_from_its_program_prior(prob_nmn, seen):
    assert "agreement" in prob_nmn.prior_check(seen).failed


def test_prob_nmn_counts_objects_with_its_modules(clevr):
    checks = cbns.ProbNMN(clevr.domain, device="cpu").prior_check(clevr["val"][:2])
    assert 0 < checks["objects per scene"].replicated.mean() <= clevr.domain.layout.slots


def test_what_cannot_be_checked_says_why(shapes_model, seen):
    with pytest.raises(InputError, match=r"log-uniform, which cannot be sampled.*normal, laplace, student-t"):
        shapes_model.prior_check(seen)
    with pytest.raises(InputError, match="flat, which cannot be sampled"):
        cbns.NMN(seen.domain).prior_check(seen)
    with pytest.raises(InputError, match="200 draws to be able to fail"):
        shapes_model.posterior_check(seen, draws=50)
