import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide

import cbns
from cbns import InputError, guides, priors
from cbns.guides.families import AUTOGUIDES

PRIORS = ["log-uniform", "normal", "laplace", "student-t", "scale-mixture", "horseshoe"]
GUIDES = ["variational-dropout:per=layer", "mean-field", "low-rank", "point", "auto-normal", "auto-delta"]
REFUSED = {"log-uniform": "infinite mass at 0", "horseshoe": "no mode"}
BRIEFLY = {"parser_steps": 2, "perception_steps": 2}


@pytest.fixture(scope="module")
def few(shapes):
    return shapes["train"][::32]


@pytest.fixture(scope="module")
def barely_fitted(few):
    return cbns.CBNS(few.domain, guide="variational-dropout", device="cpu").fit(few, **BRIEFLY)


def fitted(method, few, **options):
    steps = BRIEFLY if method is cbns.CBNS else BRIEFLY | {"joint_steps": 2}
    return method(few.domain, device="cpu", **options).fit(few, **steps)


def confidences(model, few):
    return model.predict(few[:4], draws=5).confidence


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("guide", GUIDES)
def test_every_pair_trains_or_is_refused_with_the_reason(barely_fitted, few, prior, guide):
    if guide in ("point", "auto-delta") and prior in REFUSED:
        with pytest.raises(InputError, match=REFUSED[prior]):
            cbns.CBNS(few.domain, prior=prior, guide=guide)
        return
    model = barely_fitted.refit(few, prior=prior, guide=guide, steps=2, examples=8)
    assert np.isfinite(confidences(model, few)).all() and np.isfinite(model._state.refit.elbo)
    assert not pyro.get_param_store()


@pytest.mark.parametrize("name", AUTOGUIDES)
@pytest.mark.slow
def test_an_autoguide_learns_and_reopens_by_its_name(prob_nmn, shapes, name, tmp_path):
    refit = partial(prob_nmn.refit, shapes["train"], prior="normal", steps=2, examples=8)
    if name in ("AutoMultivariateNormal", "AutoIAFNormal"):
        with pytest.raises(InputError, match="each pair of a layer's 10,240 weights"):
            refit(guide=getattr(autoguide, name))
        return
    model, other = (refit(guide=getattr(autoguide, name), steps=steps) for steps in (2, 3))
    model.save(tmp_path)
    assert (model.layers()["mean_rms"] != other.layers()["mean_rms"])[:2].all()
    assert (
        confidences(cbns.ProbNMN.load(tmp_path, device="cpu"), shapes["val"])
        == confidences(model, shapes["val"])
    ).all()


@pytest.mark.parametrize("method", [cbns.CBNS, cbns.NMN])
def test_each_layer_has_its_own_and_pyros_tools_still_work(method, few, tmp_path):
    model = fitted(
        method,
        few,
        prior={"parser": priors.Horseshoe(), "perception": "Student T: df=5"},
        guide={"parser": guides.LowRank(2), "perception": autoguide.AutoNormal},
    )
    model.save(tmp_path)
    again = method.load(tmp_path, device="cpu")
    assert again.layers()["prior"][:2].tolist() == [
        "Horseshoe(scale=0.1, centred=False)",
        "StudentT(scale=None, df=5.0)",
    ]
    assert (confidences(again, few) == confidences(model, few)).all()

    asked = model.batch(few[:3], observe=False)
    draws = Predictive(model.model, guide=model.guide, num_samples=4, parallel=True)(asked)
    assert draws["answer"].squeeze().shape == (4, 3) and draws["parser.global_scale"].numel() == 4
    before, result = model.layers(), model.predict(few[:4], draws=5)
    SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO()).step(model.batch(few[:8]))
    assert (model.layers()["mean_rms"] != before["mean_rms"])[:2].all()
    assert result._origin.model().layers().equals(before)


def test_a_layer_that_is_not_named_keeps_the_methods_default(few):
    assert fitted(cbns.NMN, few, prior={"parser": "normal"}).layers()["prior"][:2].tolist() == [
        "Normal(scale=None)",
        "flat",
    ]
    assert "perception: LogUniform()" in repr(cbns.CBNS(few.domain, prior={"parser": "normal"}))


def test_an_interrupted_fit_under_a_hierarchical_prior_resumes_exactly(few, interrupt_at, tmp_path):
    options = {"prior": "horseshoe", "guide": {"parser": "auto-normal", "perception": "mean-field"}}
    cbns.CBNS(few.domain, device="cpu", **options).fit(few, **BRIEFLY, out=tmp_path / "whole")
    interrupt_at(3)
    with pytest.raises(KeyboardInterrupt):
        cbns.CBNS(few.domain, device="cpu", **options).fit(few, **BRIEFLY, out=tmp_path / "broken")
    cbns.CBNS(few.domain, device="cpu", **options).fit(few, **BRIEFLY, out=tmp_path / "broken", resume=True)
    whole, broken = ((tmp_path / name / "run.json").read_text() for name in ("whole", "broken"))
    assert whole == broken


@pytest.mark.slow
def test_a_users_own_code_reopens_in_a_fresh_process_and_is_never_replaced(few, shapes_folder, tmp_path):
    model = fitted(cbns.CBNS, few, prior={"parser": own_code.learned_scale}, guide=own_code.shared_noise)
    model.save(tmp_path)
    with pytest.raises(InputError, match="made with the prior learned_scale; pass it as prior="):
        cbns.CBNS.load(tmp_path, guide=own_code.shared_noise)
    with pytest.raises(InputError, match="made with the guide shared_noise"):
        cbns.CBNS.load(tmp_path, prior=own_code.learned_scale)
    with pytest.raises(InputError, match="it was made with guide=shared_noise"):
        cbns.CBNS.load(tmp_path, prior=own_code.learned_scale, guide="mean-field")
    script = (
        "import sys, cbns, own_code\n"
        "code = {'prior': own_code.learned_scale, 'guide': own_code.shared_noise}\n"
        "model = cbns.CBNS.load(sys.argv[1], **code, device='cpu')\n"
        "print(model.predict(cbns.load(sys.argv[2])['train'][::32][:4], draws=5).confidence.tolist())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path, shapes_folder], cwd=Path(own_code.__file__).parent
    )
    assert json.loads(printed) == pytest.approx(confidences(model, few))


def test_a_bare_distribution_is_remembered_with_its_parameters(few, tmp_path):
    fitted(cbns.CBNS, few, prior=dist.Cauchy(0.0, 0.1), guide="mean-field").save(tmp_path)
    assert "Cauchy(loc=0, scale=0.1)" in repr(cbns.CBNS.load(tmp_path, prior=dist.Cauchy(0.0, 0.1)))
    with pytest.raises(
        InputError, match=r"made with prior=Cauchy\(loc=0, scale=0.1\), not Cauchy\(loc=0, scale=1\)"
    ):
        cbns.CBNS.load(tmp_path, prior=dist.Cauchy(0.0, 1.0))


def test_a_bounded_prior_needs_a_guide_that_keeps_within_it(barely_fitted, few):
    refit = partial(barely_fitted.refit, few, prior=dist.Uniform(-0.5, 0.5), steps=2)
    with pytest.raises(InputError, match="rules out some weights"):
        refit(guide="mean-field")
    model = refit(guide=partial(autoguide.AutoNormal, init_scale=3.0))
    assert 0.4 < model._predictive().guide.sample("parser", 2).abs().max() < 0.5


@pytest.mark.parametrize("prior", ["log-uniform", "horseshoe", "student-t:df=1"])
def test_messenger_guides_under_priors_without_a_mean(barely_fitted, few, prior):
    refit = partial(barely_fitted.refit, few, prior=prior, steps=2, examples=8)
    assert np.isfinite(refit(guide="auto-normal-messenger")._state.refit.elbo)
    with pytest.raises(InputError, match="finite mean"):
        refit(guide="auto-hierarchical-normal-messenger")


def torch_normal(like, scale):
    return torch.distributions.Independent(torch.distributions.Normal(like, scale), 2)


def test_two_priors_of_one_name_are_told_apart(barely_fitted, few, tmp_path):
    narrow, wide = (partial(torch_normal, scale=torch.tensor(scale)) for scale in (0.1, 10.0))
    first = barely_fitted.refit(few, prior=narrow, guide="auto-normal", steps=2)
    second = barely_fitted.refit(
        few, prior=wide, guide=lambda initial: torch_normal(pyro.param("loc", initial), 0.1), steps=2
    )
    first.save(tmp_path)
    assert cbns.CBNS.load(tmp_path, prior=narrow, device="cpu").layers().equals(first.layers())
    with pytest.raises(InputError, match="another prior of the name partial"):
        cbns.CBNS.load(tmp_path, prior=wide)
    comparison = cbns.compare({"first": first.predict(few[:4]), "second": second.predict(few[:4])})
    assert comparison.conditions().loc["the parser prior's fingerprint"].nunique() == 2
    assert comparison.elbo()["elbo"].nunique() == 2


def test_a_point_guide_of_ones_own_is_recorded_as_one(barely_fitted, few):
    model = barely_fitted.refit(
        few, prior=priors.Normal(torch.tensor(0.5)), guide=partial(autoguide.AutoDelta), steps=2
    )
    with pytest.raises(InputError, match="point estimate"):
        model.predict(few[:2]).loo()


def test_a_prior_with_only_a_density_has_no_prior_predictive(barely_fitted, few):
    prior = dist.ImproperUniform(dist.constraints.real, (), ())
    model = barely_fitted.refit(few, prior=prior, guide="mean-field", steps=2)
    with pytest.raises(InputError, match=r"cannot be sampled.*These can: normal"):
        model.prior_check(few)
    assert "cannot be sampled" in model.predict(few[:2]).to_arviz()["posterior"].attrs["no_prior_predictive"]


def test_a_comparison_shows_that_one_run_had_fewer_answers(barely_fitted, few):
    fewer = replace(few, questions=[*few[:40], *(replace(question, answer=None) for question in few[40:])])
    results = {
        "all": barely_fitted.predict(few[:4]),
        "fewer": fitted(cbns.CBNS, fewer, guide="variational-dropout").predict(few[:4]),
    }
    assert cbns.compare(results).conditions().loc["answers given"].tolist() == ["64", "40"]
    assert "more than their seed" in cbns.diagnose(list(results.values())).findings[-1].text


def with_parameter(like):
    return dist.Normal(torch.zeros_like(like), pyro.param("scale", torch.ones(()))).to_event(2)


def test_each_layer_learns_its_own_value_of_a_priors_parameter_and_a_run_keeps_it(few, tmp_path):
    model = fitted(cbns.CBNS, few, prior=with_parameter, guide="mixture:components=2,guide=mean-field")
    model.save(tmp_path)
    scales = cbns.CBNS.load(tmp_path, prior=with_parameter).layers()["prior_scale"][:2]
    assert scales.equals(model.layers()["prior_scale"][:2]) and (scales < 1).all() and scales.nunique() == 2
    assert not pyro.get_param_store()


def test_under_a_point_guide_a_scale_stays_where_it_starts(few):
    scales = fitted(cbns.CBNS, few, prior="normal", guide="point").layers()["prior_scale"][:2]
    assert scales.tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prior": "gauss"}, r"unknown prior 'gauss' \(known: log-uniform, normal, laplace"),
        (
            {"guide": "dropout"},
            "known: variational-dropout, mean-field, low-rank, point, nuts, mixture, auto",
        ),
        ({"prior": "normal:sd=1"}, r"unknown setting of normal 'sd' \(known: scale\)"),
        ({"prior": "normal:scale=big"}, "must be a number"),
        ({"prior": "normal:scale=0"}, "must be above 0"),
        ({"guide": "low-rank:rank=1.5"}, "whole number"),
        ({"prior": {"scene": "normal"}}, "unknown layer 'scene'"),
        ({"prior": guides.MeanField()}, "must be one of cbns.priors"),
        ({"prior": autoguide.AutoNormal}, "must be one of cbns.priors"),
        ({"guide": dist.Normal(0.0, 1.0)}, "must be one of cbns.guides"),
        ({"prior": priors.Normal}, "must be an instance"),
        ({"prior": dist.Bernoulli(0.5)}, "discrete"),
        ({"prior": dist.Normal(torch.zeros(7), 1.0)}, "does not fit weights of the shape"),
        ({"prior": lambda like: dist.Normal(like, 1.0)}, "to_event"),
        ({"guide": lambda initial: None}, "must give a distribution"),
        ({"guide": lambda: None}, "a function of the initial weight, or of the layer's model"),
        ({"prior": lambda: None}, "a function of one argument"),
        (
            {"guide": lambda initial: dist.VonMises(pyro.param("a", initial), 9.0).to_event(2)},
            "without rsample",
        ),
        ({"guide": lambda model: autoguide.AutoDelta(model)}, "infinite mass at 0"),
        ({"guide": own_code.shared_noise, "prior": dist.Uniform(-0.01, 0.01)}, "rules out some weights"),
        ({"guide": "nuts"}, "NUTS sticks"),
        ({"guide": "nuts", "prior": "normal"}, "and then refit"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(few, options, reason):
    with pytest.raises(InputError, match=reason):
        fitted(cbns.CBNS, few, **options)
    assert not pyro.get_param_store()


def test_the_command_line_takes_them_by_name_and_by_layer(cli, refusal, shapes_folder, tmp_path):
    steps = ("--parser-steps", 2, "--perception-steps", 2)
    train = ("train", "cbns", shapes_folder, "--out", tmp_path / "run", *steps)
    assert "known: log-uniform, normal" in refusal(*train, "--parser-prior", "spike")
    cli(*train, "--prior", "Laplace:scale=0.2", "--perception-prior", "normal", "--parser-guide", "low-rank")
    options = json.loads((tmp_path / "run" / "run.json").read_text())["options"]
    assert options["prior"]["layers"]["parser"] == {"name": "laplace", "scale": 0.2}
    assert [options["guide"]["layers"][part]["name"] for part in ("parser", "perception")] == [
        "low-rank",
        "mixture",
    ]
    cli(*train, "--parser-guide", "low-rank", "--resume")

    refit = ("refit", tmp_path / "run", shapes_folder, "--steps", 2, "--examples", 8, "--out")
    assert "already holds a run" in refusal(*refit, tmp_path / "run")
    assert "sparsity" in cli(*refit, tmp_path / "new", "--perception-guide", "point")
    assert cbns.CBNS.load(tmp_path / "new").layers()["guide"][:2].str[:5].tolist() == ["LowRa", "Point"]
