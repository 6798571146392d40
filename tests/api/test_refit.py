import numpy as np
import pytest
import torch

import cbns
from cbns import InputError


def accuracy(model, split):
    return model.predict(split, draws=20).to_frame()["correct"].mean()


@pytest.mark.parametrize("name", ["shapes_model", "prob_nmn"])
def test_a_refit_keeps_the_features_and_learns_its_layers_from_the_start(name, shapes, request):
    model, val = request.getfixturevalue(name), shapes["val"][::2]
    before = {key: value.clone() for key, value in model._networks.state_dict().items()}
    options = {"prior": "normal:scale=1", "guide": "mean-field", "kl_weight": 0.01, "examples": 256}
    begun, new = (model.refit(shapes["train"], **options, steps=steps) for steps in (1, 60))
    assert accuracy(new, val) > accuracy(model, val) - 0.05 > 0.8
    assert (begun.layers()["noise_rms"] < 0.02).all() and (new.layers()["noise_rms"] > 0.05).all()
    kept = new._networks.state_dict()
    assert all(torch.equal(value, kept[key]) for key, value in before.items() if key.startswith("model."))
    assert all(torch.equal(before[key], value) for key, value in model._networks.state_dict().items())
    assert new.layers()["examples"].tolist() == [42, 256]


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
    shapes_model.refit(shapes["train"], prior="horseshoe", guide=nuts, examples=8).save(tmp_path)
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
        shapes["train"], guide="variational-dropout:max_noise_ratio=1e4", steps=80, examples=64
    )
    assert (sparse.layers()["sparsity"] > 0.5).all() and not shapes_model.layers()["sparsity"].any()


def test_a_refit_needs_a_fit_and_its_data(shapes_model, prob_nmn, shapes):
    with pytest.raises(InputError, match="kl_weight needs a prior"):
        prob_nmn.refit(shapes["train"], kl_weight=0.1)
    with pytest.raises(InputError, match="trained by fit"):
        cbns.CBNS(shapes.domain).refit(shapes["train"])
    with pytest.raises(InputError, match="fitted on other data"):
        shapes_model.refit(shapes["train"][:-1])
    with pytest.raises(InputError, match="steps must be a whole number above 0"):
        shapes_model.refit(shapes["train"], steps=0)


def test_a_refit_keeps_the_calibration_images_out_and_calibrates_again(shapes):
    train = shapes["train"][::16]
    model = cbns.CBNS(shapes.domain, device="cpu").fit(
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
    table = cbns.compare({"brief": brief, "longer": result("normal", 30)}).elbo()
    assert np.diff(table["elbo"]) > 0
    for other, reason in [
        (result("laplace", 2), r"has the prior Normal\(scale=0.1\), and 'other' has Laplace"),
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
