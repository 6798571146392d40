"""Pyro does the work: `fit` steps through `SVI`, and handlers see and change what `predict` draws."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import ELBO, SVI, TraceMeanField_ELBO
from pyro.poutine.messenger import Messenger

import cbns
from cbns.inference.elbo import WeightELBO

METHODS = ["shapes_model", "prob_nmn"]
PROGRAM = "is(find[red], find[circle])"


@pytest.fixture
def val(shapes):
    return shapes["val"][::8]


@pytest.fixture
def svi_steps(monkeypatch):
    """The loss of each call of `SVI.step`."""
    losses, step = [], SVI.step
    monkeypatch.setattr(SVI, "step", lambda svi, batch: losses.append(svi.loss.__self__) or step(svi, batch))
    return losses


def said(result):
    return [prediction.to_dict() for prediction in result]


def site_values(trace):
    return {name: site["value"] for name, site in trace.nodes.items() if "value" in site}


@pytest.mark.parametrize(
    ("method", "steps"),
    [("CBNS", 4 * (2 + 4) + 2 * 3), ("NSVQA", 9), ("NSCL", 10), ("ProbNMN", 109), ("NMN", 9), ("MACEDL", 3)],
)
def test_every_stage_steps_through_svi(shapes, svi_steps, method, steps):
    more = {} if "MAC" in method else {"programs": 6, "parser_steps": 2, "joint_steps": 4}
    getattr(cbns, method)(shapes.domain, device="cpu").fit(shapes["train"][::32], perception_steps=3, **more)
    assert len(svi_steps) == steps and all(isinstance(loss, ELBO) for loss in svi_steps)
    assert TraceMeanField_ELBO in map(type, svi_steps)
    assert method != "CBNS" or set(map(type, svi_steps)) == {TraceMeanField_ELBO}


@pytest.mark.parametrize(
    "choices",
    [
        {"guide": "variational-dropout"},
        {"prior": "normal", "guide": "mean-field"},
        {"prior": "laplace", "guide": "point"},
    ],
)
def test_the_elbo_that_a_gpu_uses_is_pyros_own(shapes, choices):
    model = cbns.CBNS(shapes.domain, **choices, device="cpu")
    batch, found = model.batch(shapes["train"][::256]), []
    for elbo in (TraceMeanField_ELBO(), WeightELBO()):
        torch.manual_seed(0)
        loss = elbo.differentiable_loss(model.model, model.guide, batch)
        found.append((loss, torch.autograd.grad(loss, list(model._networks["guide"].parameters()))))
    torch.testing.assert_close(*found)


def test_a_refit_steps_through_svi(shapes_model, shapes, svi_steps):
    shapes_model.refit(shapes["train"], steps=3, examples=8)
    assert list(map(type, svi_steps)) == [TraceMeanField_ELBO] * 6


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("draws", [7, 250])
def test_a_trace_of_predict_holds_the_draws_that_it_counted(request, shapes, name, draws):
    model, val = request.getfixturevalue(name), shapes["val"]  # more than one batch, without a handler
    trace = poutine.trace(model.predict).get_trace(val, draws=draws)
    sites, result = site_values(trace), trace.nodes["_RETURN"]["value"]
    assert {"parser.weight", "perception.weight", "parser.head.bias", "parser.weight.loc"} <= sites.keys()
    assert ("scene.color" in sites) == (name == "shapes_model")
    assert sites["program"].shape == (draws, len(val), val.domain.max_steps)
    assert sites["answer"].T.tolist() == [prediction.draws.tolist() for prediction in result]
    if draws == 7:
        alone = model.predict(val, draws=draws)
        assert result.answer == alone.answer
        np.testing.assert_allclose(result.confidence, alone.confidence, atol=1e-5)


def test_the_weights_in_the_trace_are_the_guides(shapes_model, val):
    site = poutine.trace(shapes_model.predict).get_trace(val, draws=400).nodes["parser.weight"]
    standard = ((site["value"] - site["fn"].mean) / site["fn"].stddev).detach()
    assert abs(standard.mean()) < 0.01 and standard.std() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", METHODS)
def test_conditioning_predict_on_programs_runs_those_programs(request, name, val):
    model, programs = request.getfixturevalue(name), [question.program for question in val][::-1]
    result = poutine.condition(model.predict, {"program": val.domain.encode(programs)})(val, draws=9)
    assert result.program == list(map(str, programs)) != model.predict(val, draws=9).program
    same = poutine.condition(model.predict, {"program": val.domain.encode([PROGRAM])[0]})(val, draws=9)
    assert set(same.program) == {PROGRAM}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    ("site", "value", "expected"),
    [("answer", 1, "yes"), ("answer", 0, "no"), ("result", [0.0, 1.0], "yes"), ("invalid_at", 2, None)],
)
def test_conditioning_predict_on_its_last_sites_decides_the_answer(request, val, name, site, value, expected):
    result = poutine.condition(request.getfixturevalue(name).predict, {site: torch.tensor(value)})(
        val, draws=9
    )
    assert set(result.answer) == {expected} if expected else set(result.p_valid) == {0}


@pytest.mark.parametrize("voting", [True, False])
@pytest.mark.parametrize("gold_scenes", [False, True])
def test_conditioning_predict_on_the_scene_asks_what_if(clevr_model, clevr, gold_scenes, voting):
    asked = clevr["val"][:1]
    clevr_model._predictive().model.parts = clevr_model.parts.changed({"voting": voting})
    predict = poutine.trace(clevr_model.predict)
    slots = predict.get_trace(asked, gold_scenes=gold_scenes).nodes["scene.exists"]["value"].shape[-1]
    given = {
        "program": cbns.CLEVR.encode(["scene.filter_color[cyan].count"]),
        "scene.exists": (torch.arange(slots) < 2).float(),
        "scene.color": torch.full((slots,), cbns.CLEVR.attributes["color"].index("cyan")),
    }
    [prediction] = poutine.condition(clevr_model.predict, given)(asked, gold_scenes=gold_scenes)
    assert prediction.answer == "2" and {thing.attributes["color"] for thing in prediction.objects} == {
        "cyan"
    }


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("layer", ["parser", "perception"])
def test_conditioning_predict_on_the_mean_weights_is_the_model_of_the_means(request, val, name, layer):
    model = request.getfixturevalue(name)
    sites = site_values(poutine.trace(model.predict).get_trace(val, draws=2))
    means = {f"{part}.weight": sites[f"{part}.weight.loc"] for part in ("parser", "perception")}
    ours = poutine.condition(model.predict, means)(val, draws=20)
    np.testing.assert_allclose(
        ours.confidence, model.with_mean_weights().predict(val, draws=20).confidence, atol=1e-5
    )
    flipped = poutine.condition(model.predict, {f"{layer}.weight": -means[f"{layer}.weight"]})(val, draws=20)
    assert flipped.distance_from(ours) > 0.1


def parameters(model, batch):
    with poutine.trace(param_only=True) as seen:
        model.guide(batch), model.model(batch)
    return site_values(seen.trace)


def log_density(model, batch, handler):
    """Of the guide's draw, under the guide and under the model. Both are computed after the handler ends."""
    torch.manual_seed(0)
    guided = poutine.trace(handler(model.guide)).get_trace(batch)
    modelled = poutine.trace(poutine.replay(handler(model.model), guided)).get_trace(batch)
    return [trace.log_prob_sum() for trace in (guided, modelled)]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("CBNS", {"parts": {"reconstructor": True}, "guide": "variational-dropout"}),
        ("CBNS", {"prior": "horseshoe", "guide": {"parser": "auto-normal", "perception": "low-rank"}}),
        ("ProbNMN", {"guide": "mean-field"}),
        ("MAC", {}),
    ],
)
def test_substituting_every_parameter_is_the_same_as_changing_it(shapes, method, options):
    model = getattr(cbns, method)(shapes.domain, device="cpu", **options)
    batch, few = model.batch(shapes["val"][::64]), shapes["val"][::64]
    sites = parameters(model, batch)
    assert {id(tensor) for tensor in sites.values()} == set(map(id, model._networks.parameters()))
    moved = {name: tensor.detach() + 0.05 * torch.randn_like(tensor) for name, tensor in sites.items()}

    def substitute(function):
        return poutine.substitute(function, data=moved)

    before = log_density(model, batch, Messenger()), said(model.predict(few, draws=5))
    with pyro.validation_enabled(False):  # or Pyro warns that the guide lacks the model's parameters
        substituted = log_density(model, batch, substitute), said(substitute(model.predict)(few, draws=5))
    assert (log_density(model, batch, Messenger()), said(model.predict(few, draws=5))) == before
    with torch.no_grad():
        for name, tensor in sites.items():
            tensor.copy_(moved[name])
        changed = log_density(model, batch, Messenger()), said(model.predict(few, draws=5))
    torch.testing.assert_close(substituted[0], changed[0])
    assert substituted[1] == changed[1] and changed[0] != before[0] and changed[1] != before[1]


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("site", ["parser.embed_word.weight", "parser.weight.loc", "perception.head.bias"])
def test_a_lifted_parameter_is_drawn_and_used(request, val, name, site):
    model = request.getfixturevalue(name)
    prior = dist.Normal(0.0, 30.0).expand(parameters(model, model.batch(val[:1]))[site].shape).to_event()
    trace = poutine.trace(poutine.lift(model.predict, {site: prior})).get_trace(val, draws=9)
    drawn, lifted = trace.nodes[site], trace.nodes["_RETURN"]["value"]
    assert drawn["type"] == "sample" and lifted.distance_from(model.predict(val, draws=9)) > 0.05
    assert said(lifted) == said(poutine.substitute(model.predict, data={site: drawn["value"]})(val, draws=9))


@pytest.mark.parametrize("name", METHODS)
def test_a_lifted_parameter_gets_the_gradient_of_the_likelihood(request, val, name):
    model, site = request.getfixturevalue(name), "parser.head.output.bias"
    batch = model.batch(val[:4])
    loc = parameters(model, batch)[site].detach().clone().requires_grad_()
    lifted = poutine.lift(model.model, {site: dist.Normal(loc, 1.0).to_event(1)})
    trace = poutine.trace(lifted).get_trace(batch)
    assert torch.autograd.grad(trace.log_prob_sum(lambda name, _: name != site), loc)[0].any()


def test_handlers_reach_every_batch_of_a_split_too_long_for_one(shapes_model, shapes):
    long = shapes["val"][list(range(256)) * 2]
    given = {"program": long.domain.encode([PROGRAM])[0]}
    assert set(poutine.condition(shapes_model.predict, given)(long, draws=400, jobs=2).program) == {PROGRAM}


def test_a_trace_of_more_than_one_batch_says_what_to_do(shapes_model, val):
    with pytest.raises(RuntimeError, match="Multiple sample sites") as raised:
        poutine.trace(shapes_model.predict).get_trace(val[:1], draws=2001)
    assert "fewer questions or draws" in raised.value.__cause__.__notes__[0]


def test_a_handler_around_stream_acts_before_it_is_gone(shapes_model, val):
    given = {"program": val.domain.encode([PROGRAM])[0]}
    assert {one.program for one in poutine.condition(shapes_model.stream, given)(val, draws=3)} == {PROGRAM}


def test_a_condition_that_prediction_cannot_meet_is_not_passed_over(shapes_model, val):
    with pytest.warns(UserWarning, match="prediction has no site 'step.1'"):
        poutine.condition(shapes_model.predict, {"step.1": torch.zeros(9)})(val, draws=3)
