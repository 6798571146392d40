"""`model.model` and `model.guide` are what `fit` and `predict` run, and stock Pyro works on them."""

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO

import cbns
from cbns.models.priors import LogUniformDistribution

WEIGHTS = ("parser.weight", "perception.weight")


@pytest.fixture(params=["shapes", "clevr"])
def fitted(request):
    """A model, and three questions for it."""
    return request.getfixturevalue(f"{request.param}_model"), request.getfixturevalue(request.param)["val"][
        :3
    ]


def sites(model, batch, given=None):
    pyro.set_rng_seed(0)
    drawn = model.guide(batch)
    trace = poutine.trace(poutine.condition(model.model, drawn | (given or {}))).get_trace(batch)
    return {name: site["value"] for name, site in trace.nodes.items() if site["type"] == "sample"}


def test_weight_sites_carry_the_log_uniform_prior(fitted):
    model, questions = fitted
    trace = poutine.trace(model.model).get_trace(model.batch(questions))
    for name in WEIGHTS:
        assert isinstance(trace.nodes[name]["fn"].base_dist, LogUniformDistribution)
        assert not trace.nodes[name]["is_observed"]


@pytest.mark.parametrize("elbo", [TraceMeanField_ELBO, Trace_ELBO])
def test_stock_svi_moves_the_variational_parameters(fitted, elbo):
    model, questions = fitted
    batch = model.batch(questions)
    nodes = poutine.trace(model.guide, param_only=True).get_trace(batch).nodes
    before = {name: site["value"].detach().clone() for name, site in nodes.items()}
    assert set(before) == {f"{site}.{parameter}" for site in WEIGHTS for parameter in ("loc", "raw_noise")}
    assert np.isfinite(SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.01}), elbo()).step(batch))
    assert not any(torch.equal(nodes[name]["value"], value) for name, value in before.items())
    assert not list(pyro.get_param_store().keys())


def test_stock_svi_fits_a_new_model(shapes):
    model = cbns.CBNS(shapes.domain, guide="variational-dropout", device="cpu", kl_weight=1e-3)
    batch = model.batch(shapes["train"][::128])
    svi = SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.005}), TraceMeanField_ELBO())
    losses = [svi.step(batch) for _ in range(40)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(("name", "parallel"), [("shapes", True), ("shapes", False), ("clevr", True)])
@pytest.mark.slow
def test_predict_matches_the_valid_draws_of_stock_predictive(request, name, parallel):
    data, draws = request.getfixturevalue(name), 1500 if parallel else 400
    # Half trained, so that the answers are spread and some draws are invalid.
    model = cbns.CBNS(data.domain, guide="variational-dropout", device="cpu").fit(
        data["train"], parser_steps=25, perception_steps=25
    )
    questions = data["val"][:3]
    predictive = Predictive(model.model, guide=model.guide, num_samples=draws, parallel=parallel)
    stock = predictive(model.batch(questions, observe=False))["answer"].reshape(draws, -1)
    result, answers = model.predict(questions, draws=2000), data.domain.answers
    assert result.confidence.min() < 0.9
    for column, prediction in zip(stock.T, result, strict=True):
        valid = column[column < len(answers)]
        assert prediction.p_valid == pytest.approx(len(valid) / draws, abs=2.5 / draws**0.5)
        ours = np.array([prediction.probabilities.get(answer, 0) for answer in answers])
        shares = valid.bincount(minlength=len(answers)).numpy() / len(valid)
        assert ours == pytest.approx(shares, abs=2.5 / len(valid) ** 0.5)


@pytest.mark.parametrize(("weight", "changed"), [(WEIGHTS[0], "program"), (WEIGHTS[1], "scene.color")])
def test_conditioning_on_a_weight_changes_the_answers(shapes_model, shapes, weight, changed):
    batch = shapes_model.batch(shapes["val"][::4], observe=False)
    plain = sites(shapes_model, batch)
    other = sites(shapes_model, batch, {weight: -plain[weight]})
    assert not torch.equal(plain[changed], other[changed])
    assert (plain["answer"] != other["answer"]).float().mean() > 0.2


@pytest.mark.parametrize("gold_scenes", [False, True])
def test_conditioning_on_the_program_or_the_scene_asks_what_if(clevr_model, clevr, gold_scenes):
    batch = clevr_model.batch(clevr["val"][:1], observe=False, gold_scenes=gold_scenes)
    slots = sites(clevr_model, batch)["scene.exists"].shape[-1]

    def answer(program, color):
        given = {
            "program": cbns.CLEVR.encode([program]),
            "scene.exists": (torch.arange(slots) < 2).float()[None],
            "scene.color": torch.full((1, slots), cbns.CLEVR.attributes["color"].index(color)),
        }
        return [*cbns.CLEVR.answers, "invalid"][sites(clevr_model, batch, given)["answer"]]

    assert answer("scene.filter_color[cyan].count", "cyan") == "2"
    assert answer("scene.filter_color[cyan].count", "red") == "0"
    assert answer("scene.filter_color[cyan].exist", "red") == "no"
    assert answer("scene.unique.query_color", "red") == "invalid"


def test_render_model_draws_it(fitted):
    model, questions = fitted
    source = pyro.render_model(model.model, model_args=(model.batch(questions, observe=False),)).source
    assert '"parser.weight" -> program' in source
    assert '"perception.weight" -> "scene.color"' in source
    assert "-> answer" in source
