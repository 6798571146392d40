from functools import partial

import numpy as np
import pytest
import torch
from pyro import poutine

import cbns
from cbns import InputError


def accuracy(model, split):
    return model.predict(split, draws=20).to_frame()["correct"].mean()


@pytest.mark.parametrize("name", ["shapes_model", "prob_nmn"])
def test_a_refit_keeps_the_features_and_frees_what_follows_its_layers(name, shapes, request):
    model, val = request.getfixturevalue(name), shapes["val"][::2]
    before = {key: value.clone() for key, value in model._networks.state_dict().items()}
    options = {"prior": "normal:scale=1", "guide": "mean-field", "kl_weight": 0.01, "examples": 256}
    begun, new = (model.refit(shapes["train"], **options, steps=steps) for steps in (1, 60))
    assert min(accuracy(begun, val), accuracy(new, val)) > accuracy(model, val) - 0.05 > 0.8
    assert (begun.layers()["noise_rms"] < 0.02).all() and (new.layers()["noise_rms"][:2] > 0.05).all()
    kept = new._networks.state_dict()
    moved = {
        key for key, value in before.items() if key.startswith("model.") and not torch.equal(value, kept[key])
    }
    ends = ("bias", "output.weight", "output.bias")
    assert moved == {f"model.{network}.head.{end}" for network in ("parser", "perception") for end in ends}
    assert all(torch.equal(before[key], value) for key, value in model._networks.state_dict().items())
    programs, answers = new.layers()["examples"][:2]
    assert answers == 256 and (programs > 42 if name == "shapes_model" else programs == 42)


@pytest.mark.slow
def test_a_refit_runs_until_it_has_settled_and_says_when_it_has_not(shapes_model, shapes, caplog):
    refit = partial(shapes_model.refit, shapes["train"], layers="parser", prior="normal", guide="auto-normal")
    settled = refit()
    assert "still rising" not in caplog.text and accuracy(settled, shapes["val"]) > 0.95
    brief = refit(steps=160)
    assert (
        "The ELBO of parser was still rising" in caplog.text
        and brief._state.refit.elbo < settled._state.refit.elbo
    )
    verdicts = [
        cbns.diagnose(model.predict(shapes["val"][:4])).findings[0].verdict for model in (settled, brief)
    ]
    assert verdicts == ["fine", "doubtful"] and "overwhelmed" not in caplog.text


def test_a_refit_says_when_the_prior_has_overwhelmed_the_data(shapes_model, shapes, caplog):
    new = shapes_model.refit(
        shapes["train"], prior="laplace:scale=1e-4", guide="mean-field", steps=120, examples=64
    )
    assert "The prior has overwhelmed the data in perception" in caplog.text
    assert (
        "overwhelmed" in str(cbns.diagnose(new.predict(shapes["val"][:4])))
        and accuracy(new, shapes["val"]) < 0.8
    )


def test_on_new_data_the_posterior_so_far_is_the_prior(shapes_model, shapes, tmp_path):
    shapes_model.refit(shapes["test"][::2], steps=20).save(tmp_path)
    new = cbns.CBNS.load(tmp_path, device="cpu")
    prior = poutine.trace(new.model).get_trace(new.batch(shapes["val"][:2])).nodes["perception.weight"]["fn"]
    torch.testing.assert_close((prior.mean, prior.variance), shapes_model._guides()[0].moments("perception"))
    assert accuracy(new, shapes["val"]) > accuracy(shapes_model, shapes["val"]) - 0.03
    assert (
        new._state.fitted.has_image(shapes["test"][::2]).all()
        and new._state.fitted.has_image(shapes["train"]).all()
    )
    assert (
        "new data"
        in cbns.compare({"new": new.predict(shapes["val"][:2])}).conditions().loc["refitted", "new"]
    )


def test_no_data_counts_twice_and_none_is_forgotten(shapes_model, shapes):
    new, quickly = shapes["test"][::4], {"steps": 2, "examples": 8}
    adapted = shapes_model.refit(new, **quickly)
    again = adapted.refit(new, guide="mean-field", **quickly)
    priors = (model._guides()[0].model.learned_priors.state_dict() for model in (adapted, again))
    torch.testing.assert_close(*priors)
    swapped = shapes_model.refit(new, prior="laplace", **quickly).refit(new, **quickly)
    assert swapped.config.prior == cbns.priors.Laplace()
    with pytest.raises(InputError, match="holds this data already"):
        adapted.refit(shapes["train"])
    with pytest.raises(InputError, match="the model from before that refit"):
        adapted.rank(new, priors=["normal", "laplace"], folds=2)
    assert adapted.refit(shapes["train"], prior="normal", **quickly)._state.fitted.has_image(new).all()


def test_a_network_that_new_data_cannot_teach_stays_as_it_is(shapes_model, shapes, caplog):
    new = shapes_model.refit(shapes["test"].with_programs([]), prior="normal", steps=2)
    assert (
        new.layers().loc["parser"].equals(shapes_model.layers().loc["parser"])
        and "teaches the layer parser nothing" in caplog.text
    )
    assert new.layers().loc["perception", "prior"] == "Normal(scale=None)"


@pytest.mark.slow
def test_the_shipped_model_adapts_to_new_images():
    data, shipped = cbns.generate("clevr", images=16, seed=9), cbns.CBNS.pretrained(device="cpu")
    adapted = shipped.refit(data["train"].with_programs([]), steps=30)
    assert adapted.layers()["prior"][:2].tolist() == ["LogUniform()", "Posterior()"]
    assert accuracy(adapted, data["val"]) > 0.9


def test_a_refit_learns_from_scene_labels_if_the_fit_did(clevr_model, clevr):
    new = clevr_model.refit(clevr["train"], steps=80)
    assert new.layers()["examples"]["perception"] == 24
    assert accuracy(new, clevr["val"]) > accuracy(clevr_model, clevr["val"]) - 0.15


def test_one_seed_gives_one_refit_whatever_the_guide_was_before(shapes_model, shapes):
    options = {"prior": "normal", "guide": "low-rank", "steps": 3, "examples": 8}
    first, again, other = (
        shapes_model.refit(shapes["train"], **options, seed=seed).layers() for seed in (1, 1, 2)
    )
    assert first.equals(again) and not first.equals(other)
    assert (
        shapes_model.with_mean_weights()
        .refit(shapes["train"], **options, seed=1)
        .layers()
        .loc["parser"]
        .equals(first.loc["parser"])
    )


def test_nuts_is_kept_in_place_of_a_guide(shapes_model, shapes, tmp_path):
    nuts = cbns.guides.NUTS(draws=4, warmup=4, max_tree_depth=2)
    shapes_model.refit(shapes["train"], prior="horseshoe", guide=nuts, steps=2, examples=8).save(tmp_path)
    result = cbns.CBNS.load(tmp_path, device="cpu").predict(shapes["val"][:4])
    assert 1 <= len(set(result._weight_sizes["parser.weight"])) <= 8
    [parser] = (finding for finding in cbns.diagnose(result).findings if finding.topic == "NUTS on parser")
    assert parser.verdict == "doubtful" and "Across 2 chains" in parser.text


def test_mean_weights_leave_no_epistemic_doubt(shapes_model, shapes, tmp_path):
    shapes_model.with_mean_weights().save(tmp_path)
    fixed = cbns.CBNS.load(tmp_path, device="cpu").layers()
    assert fixed["mean_rms"].equals(shapes_model.layers()["mean_rms"]) and not fixed["noise_rms"].any()


def test_dropout_without_a_cap_makes_a_layer_sparse(shapes_model, shapes):
    sparse = shapes_model.refit(
        shapes["train"], guide="variational-dropout:max_noise_ratio=1e4", steps=250, examples=64
    )
    assert (sparse.layers()["sparsity"][:2] > 0.5).all() and not shapes_model.layers()["sparsity"].any()


def test_a_refit_needs_a_fit_and_its_data(shapes_model, prob_nmn, shapes):
    with pytest.raises(InputError, match="kl_weight needs a prior"):
        prob_nmn.refit(shapes["train"], kl_weight=0.1)
    with pytest.raises(InputError, match="trained by fit"):
        cbns.CBNS(shapes.domain).refit(shapes["train"])
    with pytest.raises(InputError, match="has no posterior to start from"):
        prob_nmn.refit(shapes["test"], prior="posterior")
    with pytest.raises(InputError, match="only refit takes it"):
        cbns.CBNS(shapes.domain, prior="posterior").fit(shapes["train"])
    with pytest.raises(InputError, match="NUTS samples one layer of a network"):
        shapes_model.refit(shapes["train"], layers="parser.to_*", prior="normal", guide="nuts")
    with pytest.raises(InputError, match="steps must be a whole number above 0"):
        shapes_model.refit(shapes["train"], steps=0)


def test_a_refit_keeps_the_calibration_images_out_and_calibrates_again(shapes):
    train = shapes["train"][::16]
    model = cbns.CBNS(shapes.domain, guide="variational-dropout", device="cpu").fit(
        train, parser_steps=2, perception_steps=2, calibration_images=20
    )
    new = model.refit(train, steps=2)
    assert new.calibration.images == 20 and new._state.fitted.has_image(train).sum() == len(train) - 20
    assert model.with_mean_weights().calibration is None


@pytest.mark.slow
def test_elbos_are_compared_only_as_bounds_on_one_evidence(shapes_model, shapes):
    def result(prior, steps, guide="mean-field", seed=0):
        model = shapes_model.refit(
            shapes["train"], prior=prior, guide=guide, steps=steps, examples=8, seed=seed
        )
        return model.predict(shapes["val"][:8], draws=2)

    brief = result("normal", 2)
    table = cbns.compare({"brief": brief, "longer": result("laplace", 30)}).elbo()
    assert np.diff(table["elbo"]) > 0
    for other, reason in [
        (result("log-uniform", 2), "that of 'other' is improper"),
        (result("normal", 2, "point"), "'other' has none"),
        (result("normal", 2, seed=1), "one seed and data"),
    ]:
        with pytest.raises(InputError, match=reason):
            cbns.compare({"brief": brief, "other": other}).elbo()


@pytest.mark.gpu
@pytest.mark.parametrize("guide", ["low-rank", "auto-normal", "nuts:draws=4,warmup=4,max_tree_depth=2"])
def test_a_refit_and_its_checks_run_on_a_gpu(shapes_run, shapes, guide):
    model = cbns.CBNS.load(shapes_run, device="cuda")
    new = model.refit(shapes["train"], prior="horseshoe", guide=guide, steps=5, examples=8)
    val = shapes["val"][:8]
    assert new.predict(val).uncertainty().notna().all(axis=None) and "agreement" in new.prior_check(val)
