import json
from dataclasses import replace

import arviz
import matplotlib
import numpy as np
import pytest
import torch
from pyro import poutine

import cbns
from cbns import InputError
from cbns.analysis import arviz_export
from cbns.analysis.diagnosis import convergence
from cbns.inference.predictive import marginals
from cbns.inference.predictive.prediction import answer_table


@pytest.fixture(scope="module")
def unsure(shapes_run, shapes):
    model = cbns.CBNS.load(shapes_run, device="cpu")
    return model.refit(shapes["train"], prior="normal:scale=0.5", guide="mean-field", steps=150, examples=512)


@pytest.fixture(scope="module")
def fitted_rows(unsure, shapes):
    return shapes["train"][unsure._state.fitted.has_answer(shapes["train"])][:48]


def test_arviz_reads_the_file_and_runs_its_own_tools(unsure, shapes_model, fitted_rows, tmp_path):
    hostile = replace(fitted_rows[0], text=f"={fitted_rows[0].text} $<>\0")
    split = replace(fitted_rows, questions=[hostile, *fitted_rows[1:]])
    unsure.predict(split).to_arviz(weights=True).to_netcdf(str(tmp_path / "draws.nc"))
    data = arviz.from_netcdf(str(tmp_path / "draws.nc"))
    assert data["posterior"]["parser_weight"].shape == (1, 100, 96, 320)
    weights, sizes = (data["posterior"][name].values[0] for name in ("parser_weight", "parser_weight_rms"))
    np.testing.assert_allclose(np.sqrt((weights**2).mean((1, 2))), sizes, rtol=1e-4)
    assert data["observed_data"]["text"].values[0] == f"={fitted_rows[0].text} $<> "
    assert data["prior_predictive"]["answer"].shape == data["log_likelihood"]["answer"].shape == (1, 100, 48)
    assert len(arviz.summary(data, var_names=["parser_weight_rms"], kind="stats")) == 1

    other = shapes_model.predict(split).to_arviz()
    assert "cannot be sampled" in other["posterior"].attrs["no_prior_predictive"]
    assert arviz.compare({"unsure": data, "default": other}).index[0] == "default"
    assert len(arviz.loo(data, pointwise=True).pareto_k) == 48
    matplotlib.use("agg")
    if arviz.__version__.startswith("0."):
        assert arviz.plot_ppc(data, num_pp_samples=5).lines
    else:
        assert arviz.plot_ppc_dist(data, num_samples=5).viz


def test_the_export_says_what_its_draws_are_and_holds_the_fit_and_the_latents(unsure, shapes, tmp_path):
    val = shapes["val"][::32]
    result = unsure.predict(val, draws=12)
    result.to_arviz(programs=True, scenes=True).to_netcdf(str(tmp_path / "draws.nc"))
    data = arviz.from_netcdf(str(tmp_path / "draws.nc"))
    drawn, fit = data["posterior_predictive"], data["constant_data"]
    assert data["posterior"].attrs["inference"] == "variational"
    right = drawn["answer"].values[0] == data["observed_data"]["answer"].values
    np.testing.assert_allclose(data["posterior"]["accuracy"].values[0], right.mean(1))
    assert set(data["posterior"]["accuracy_by_type"].type.values) <= {f"relations_{n}" for n in range(3)}
    assert (
        fit["elbo"].sel(stage="parser layer").values.tolist()
        == (-unsure._state.losses["parser layer"]).tolist()
    )
    assert fit["prior_scale"].values.tolist() == [0.5, 0.5] and (fit["noise_rms"] > 0).all()
    sites = poutine.trace(unsure.predict).get_trace(val, draws=12).nodes
    assert drawn["program"].values[0].tolist() == sites["program"]["value"].tolist()
    colours = torch.where(sites["scene.exists"]["value"] > 0, sites["scene.color"]["value"], -1)
    assert drawn["scene_color"].values[0].tolist() == colours.tolist()


def test_a_sure_parser_leaves_the_likelihood_smooth_and_one_that_overflows_is_named(shapes_model, shapes):
    fitted = shapes["train"][shapes_model._state.fitted.has_answer(shapes["train"])][::40]
    predictive = shapes_model._predictive()
    values = marginals.log_likelihood(predictive, fitted, False)
    assert (
        min(len(set(column)) for column in values.T) > 20
    )  # a count of 8 drawn programs would have 9 values
    with torch.no_grad():
        predictive.guide.posterior("perception").loc.mul_(1e38)
    with pytest.raises(InputError, match="is not a number"):
        marginals.log_likelihood(shapes_model._predictive(), fitted, False)


@pytest.mark.parametrize("name", ["unsure", "prob_nmn"])
def test_the_mean_likelihood_over_weights_is_the_predictive_probability(name, shapes, request):
    val = shapes["val"][::8]
    result = request.getfixturevalue(name).predict(val, draws=400)
    likelihood = result.to_arviz()["log_likelihood"]
    truth = [val.domain.answers.index(question.answer) for question in val]
    predicted = answer_table(val.domain, result)[np.arange(len(val)), truth]
    assert np.abs(np.exp(likelihood["answer"].values[0]).mean(0) - predicted).mean() < 0.04
    assert (
        likelihood["answer"].min() >= np.log(likelihood.attrs["floor"]) and "not_for_loo" in likelihood.attrs
    )


def test_loo_matches_the_closed_form_for_a_gaussian_mean():
    rng = np.random.default_rng(0)
    y = rng.normal(size=30)
    draws = rng.normal(y.mean(), 30**-0.5, (4000, 1))
    others, variance = (y.sum() - y) / 29, 1 + 1 / 29
    exact = (-0.5 * (y - others) ** 2 / variance - 0.5 * np.log(2 * np.pi * variance)).sum()
    with_a_constant = np.c_[-0.5 * (y - draws) ** 2 - 0.5 * np.log(2 * np.pi), np.full(4000, -1.0)]
    found = arviz_export.loo(with_a_constant, floor=1e-12)
    assert found.elpd == pytest.approx(exact - 1, abs=0.1) and found.pareto_k.max() < 0.7
    assert arviz_export.loo(with_a_constant[:100, -1:], floor=np.exp(-1)).pareto_k.tolist() == [np.inf]


def test_k_is_high_for_a_heavy_tail_only_if_it_is_large_enough_to_matter():
    ratios = np.random.default_rng(0).pareto(1, (2000, 1))  # whose true k is 1
    found = arviz_export.loo(-np.log1p(ratios * [1, 1e-6]), floor=1e-12)
    assert found.pareto_k[0] > 0.7 > found.pareto_k[1]


def test_loo_is_only_for_fitted_answers_under_random_weights(
    unsure, fitted_rows, shapes, prob_nmn, clevr_model, clevr
):
    result = unsure.predict(fitted_rows)
    assert result.loo().elpd < 48 * result.log_score().value
    for refused, reason in [
        (unsure.predict(shapes["val"][:4]), "4 of the 4 answers were not fitted; use log_score"),
        (prob_nmn.predict(fitted_rows[:4]), "point estimate"),
        (clevr_model.predict(clevr["train"][:2]), "not what perception was fitted on"),
    ]:
        with pytest.raises(InputError, match=reason):
            refused.loo()


def test_the_split_of_variance_matches_enumeration():
    rng, draws, programs = np.random.default_rng(0), 20_000, 4
    p_program = np.array([[0.9, 0.1], [0.3, 0.7]])  # by the parser's weights
    p_yes = np.array([[0.1, 0.4], [0.95, 0.6]])  # by program and perception's weights
    w, v = rng.integers(2, size=(2, draws))
    z = (rng.random((programs, draws)) < p_program[w, 1]).astype(int)
    first, second = (
        torch.tensor(np.stack([p_yes[z, drawn], 1 - p_yes[z, drawn]], -1)[:, :, None])
        for drawn in (v, np.roll(v, 1))
    )
    by_program, p_z = p_yes.mean(1), p_program.mean(0)
    by_parser = p_program @ by_program
    exact = [
        by_parser.var(),
        (p_program @ by_program**2 - by_parser**2).mean(),
        p_z @ p_yes.var(1),
        p_z @ (p_yes * (1 - p_yes)).mean(1),
    ]
    np.testing.assert_allclose(marginals.split_variance(first, second)[0], 2 * np.array(exact), atol=0.004)


def test_uncertainty_adds_up_and_point_weights_have_none_of_their_own(unsure, shapes):
    val = shapes["val"][::8]
    result = unsure.predict(val, draws=200)
    table, fixed = result.uncertainty(), unsure.with_mean_weights().predict(val).uncertainty()
    disagreement = 1 - (answer_table(val.domain, result) ** 2).sum(-1)
    assert table["total"].mean() == pytest.approx(disagreement.mean(), abs=0.03)
    assert table["parser_epistemic"].mean() > 0.02 and not fixed["parser_epistemic"].any()
    assert fixed["perception_epistemic"].max() < 1e-6


def test_convergence_tells_a_falling_loss_from_a_noisy_one():
    noise = np.random.default_rng(0).normal(size=400)
    assert convergence("", 3 + noise).verdict == "fine"
    assert "still falling" in convergence("", np.linspace(100, 10, 400) + noise).text
    assert convergence("", noise[:20]).verdict == "not judged"


def test_diagnose_speaks_plainly_and_shows_no_r_hat(unsure, fitted_rows, shapes):
    found = cbns.diagnose(unsure.predict(fitted_rows))
    drowned = {"guide": "mean-field:initial_scale=1", "steps": 20, "examples": 8}
    seeds = [unsure.refit(shapes["train"], **drowned, seed=seed) for seed in (0, 1)]
    few = cbns.diagnose([model.predict(fitted_rows, draws=4) for model in seeds])
    verdicts = {finding.topic: finding for finding in (*found.findings, *few.findings)}
    assert (
        verdicts["agreement between seeds"].verdict
        == verdicts["run 2, Monte Carlo error"].verdict
        == "doubtful"
    )
    assert "of 48 fitted answers" in verdicts["Pareto k"].text and "ELBO of parser layer" in verdicts
    assert "r-hat" not in repr(found) + found._repr_html_() and found.plot().png()
    with pytest.raises(InputError, match="different questions"):
        cbns.diagnose([unsure.predict(fitted_rows[:2]), unsure.predict(fitted_rows[2:4])])


def test_the_diagnose_command(cli, shapes_run, shapes_folder):
    printed = cli("diagnose", shapes_run, "--data", shapes_folder, "--split", "val", "--json")
    verdicts = {finding["topic"]: finding["verdict"] for finding in json.loads(printed)["findings"]}
    assert verdicts["ELBO of parser"] == "fine"
    assert verdicts["Pareto k"] == verdicts["agreement between seeds"] == "not judged"
