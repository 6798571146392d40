"""Layers other than the heads, made random by their names."""

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, TraceMeanField_ELBO
from torch.distributions import kl_divergence

import cbns
from cbns import InputError
from cbns.inference.elbo import WeightELBO

EMBEDDING, LSTM = "parser.embed_word.weight", "parser.read_forward.weight_hh_l0"
KERNEL = "perception.slots.glimpses.trunk.fine.0.0.weight"
STEPS = {"programs": 12, "parser_steps": 3, "perception_steps": 3, "joint_steps": 2}
CHOICES = {
    "prior": {"parser.embed_word": "laplace", "*.fine.0.*": "normal:scale=0.3"},
    "guide": {
        "parser": "variational-dropout",
        "perception": "point",
        "*.fine.0.*": "mean-field",
        LSTM: "low-rank",
    },
}


@pytest.fixture(scope="module")
def few(shapes):
    return shapes["train"][::32]


@pytest.fixture(scope="module")
def run(few, made_once):
    return made_once("layers", lambda out: cbns.CBNS(few.domain, **CHOICES).fit(few, **STEPS, out=out))


@pytest.fixture
def model(run):
    return cbns.CBNS.load(run, device="cpu")


def test_layers_lists_them_all_even_before_a_fit(model, few):
    layers = model.layers()
    assert list(layers.index) == list(cbns.CBNS(few.domain, **CHOICES).layers().index)
    assert set(layers.index[layers["random"]]) == {"parser", EMBEDDING, LSTM, KERNEL}
    assert layers.loc[KERNEL, ["weights", "examples", "guide"]].tolist() == [
        576,
        12,
        "MeanField(initial_scale=0.01)",
    ]
    matrices = sum(
        one.numel()
        for one in cbns.MLE(few.domain)._build(model._guides()[0].model.vocabulary, 0)._networks.parameters()
        if one.dim() > 1
    )
    assert layers["weights"].sum() == matrices


def test_the_elbo_holds_each_layers_kl_once_in_closed_form(model, few):
    batch = model.batch(few[:4])
    torch.manual_seed(0)
    guided = poutine.trace(model.guide).get_trace(batch)
    modelled = poutine.trace(poutine.replay(model.model, guided)).get_trace(batch)
    kl = sum(
        kl_divergence(guided.nodes[n]["fn"], modelled.nodes[n]["fn"])
        for n in ("parser.weight", EMBEDDING, LSTM, KERNEL)
    )
    expected = kl - modelled.log_prob_sum(lambda name, site: site["is_observed"])
    for elbo in (TraceMeanField_ELBO(), WeightELBO()):
        torch.manual_seed(0)
        assert elbo.loss(model.model, model.guide, batch) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(("layer", "site"), [(EMBEDDING, "program"), (LSTM, "program"), (KERNEL, "answer")])
def test_the_data_reaches_each_layers_draw(model, few, layer, site):
    guided = poutine.trace(model.guide).get_trace(batch := model.batch(few[:4]))
    modelled = poutine.trace(poutine.replay(model.model, guided)).get_trace(batch)
    likelihood = modelled.log_prob_sum(lambda name, _: name == site)
    assert torch.autograd.grad(likelihood, guided.nodes[layer]["value"])[0].any()


def test_one_draw_holds_across_a_programs_tokens_and_an_images_objects(model, few):
    """So a pass is that of a network with those weights as its points."""
    sites = poutine.trace(model.predict).get_trace(few[:3], draws=10).nodes
    drawn = {layer: sites[layer]["value"][7, 0] for layer in (EMBEDDING, LSTM, KERNEL)}
    assert len(sites[KERNEL]["value"].unique(dim=0)) == 2
    fixed = copy_with_points(model, drawn)
    given = {name: sites[name]["value"] for name in ("parser.weight", "program", "scene.exists")}
    again = poutine.trace(poutine.condition(fixed.predict, given)).get_trace(few[:3], draws=10).nodes
    for name in ("program", "scene.exists"):
        ours, theirs = (some[name]["fn"].log_prob(given[name]) for some in (sites, again))
        torch.testing.assert_close(ours[5:], theirs[5:])
        assert not torch.allclose(ours[:5], theirs[:5])


def copy_with_points(model, weights):
    fixed = model.with_mean_weights()
    with torch.no_grad():
        for layer, weight in weights.items():
            fixed._guides()[0].posterior(layer).loc.copy_(weight)
    return fixed


@pytest.mark.parametrize("layer", [EMBEDDING, KERNEL])
def test_conditioning_predict_on_a_layer_takes_effect(model, few, layer):
    strange = 5 * torch.randn_like(model._guides()[0].moments(layer)[0])
    changed = poutine.condition(model.predict, {layer: strange})(few[:8], draws=10)
    assert changed.distance_from(model.predict(few[:8], draws=10)) > 0.01


def test_stock_predictive_takes_one_draw_at_a_time(model, few):
    asked = model.batch(few[:2], observe=False)
    assert Predictive(model.model, guide=model.guide, num_samples=3)(asked)[LSTM].std(0).min() > 0
    with pytest.raises(ValueError, match="parallel=False"):
        Predictive(model.model, guide=model.guide, num_samples=3, parallel=True)(asked)


def test_a_refit_makes_a_layer_random_and_leaves_the_others_as_they_are(model, few):
    new = model.refit(few, layers="*.head.output", prior="normal", guide="mean-field", steps=2, examples=8)
    before, after = model.layers(), new.layers()
    changed = [name for name in before.index if not before.loc[name].equals(after.loc[name])]
    assert changed == ["parser.head.output.weight", "perception.head.output.weight"]
    assert (model.refit(few, steps=2).layers()["mean_rms"] != before["mean_rms"])[[LSTM, KERNEL]].all()
    exported = new.predict(few[:2], draws=10).to_arviz(weights=True)["posterior"]
    assert exported["perception_head_output_weight"].shape == (1, 10, 7, 96)


@pytest.mark.slow
@pytest.mark.parametrize("method", [cbns.ProbNMN, cbns.NSVQA])
def test_guides_that_draw_programs_use_their_own_draw_of_each_layer(few, method):
    model = method(
        few.domain, guide={"parser.embed_word": "mean-field"}, prior={"parser.embed_word": "normal"}
    )
    start = model.layers().loc[EMBEDDING, "noise_rms"]
    assert model.fit(few, **STEPS).layers().loc[EMBEDDING, "noise_rms"] != start
    assert len(model.predict(few[:2], draws=10)) == 2 and not pyro.get_param_store()


def test_a_name_that_matches_nothing_lists_the_layers(refusal, shapes_folder, tmp_path):
    with pytest.raises(
        InputError, match=rf"unknown layer 'parser.lstm\*' \(known: parser, perception, {EMBEDDING}"
    ):
        cbns.CBNS(cbns.SHAPES, prior={"parser.lstm*": "normal"})
    train = ("train", "cbns", shapes_folder, "--out", tmp_path)
    assert KERNEL in refusal(*train, "--layer-prior", "conv=normal")
    assert "LAYER=NAME" in refusal(*train, "--layer-guide", "mean-field")
    assert cbns.CBNS(cbns.SHAPES, prior={" Parser.Embed_Word ": "normal"}).layers().loc[EMBEDDING, "random"]


def test_a_choice_that_would_not_fit_in_memory_is_refused_with_its_size(few):
    with pytest.raises(InputError, match=r"numbers, which take [\d,]+ GB in training, and the limit is 8 GB"):
        cbns.CBNS(few.domain, guide={"*": "mixture:components=64,guide=low-rank:rank=100"}).fit(few)
