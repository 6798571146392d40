"""The mixture guide, against its own components and against Pyro's stock tools."""

import copy
import pickle

import numpy as np
import pyro
import pytest
import torch
from new_method import BagOfWords
from pyro import poutine
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO

import cbns
from cbns import InputError
from cbns.guides import Mixture, VariationalDropout
from cbns.inference.predictive.prediction import answer_table
from cbns.runs.record import read_record

STEPS = {"programs": 12, "parser_steps": 12, "perception_steps": 4, "joint_steps": 2}


@pytest.fixture(scope="module")
def few(shapes):
    return shapes["train"][::16]


@pytest.fixture(scope="module")
def mixture_run(few, made_once):
    return made_once("mixture", lambda out: cbns.CBNS(few.domain, device="cpu").fit(few, **STEPS, out=out))


@pytest.fixture
def mixture(mixture_run):
    return cbns.CBNS.load(mixture_run, device="cpu")


def only(component, function):
    return poutine.condition(function, {"component": torch.tensor(component)})


def test_the_default_has_four_parsers_and_two_perceptions_and_stores_each_once(mixture):
    guides = mixture._guides()
    assert [len({getattr(guide.model, name) for guide in guides}) for name in ("parser", "perception")] == [
        4,
        2,
    ]
    stored = [name for name in mixture._networks.state_dict() if name.endswith("perception.head.bias")]
    assert stored == ["model.perception.head.bias", "component_1.model.perception.head.bias"]
    assert guides[3].posterior("perception") is guides[1].posterior("perception")
    assert mixture.layers()["components"][["parser", "perception"]].tolist() == [4, 2]
    assert cbns.CBNS(cbns.SHAPES, guide=VariationalDropout()).config.guide == VariationalDropout()


def test_the_first_component_is_the_single_fit_and_the_second_is_another(few):
    steps = {"programs": 12, "parser_steps": 3, "perception_steps": 3}
    single, both = (cbns.MLE(few.domain, guide=guide).fit(few, **steps) for guide in (None, Mixture(2)))
    weights = both._networks.state_dict()
    assert all(torch.equal(tensor, weights[name]) for name, tensor in single._networks.state_dict().items())
    assert not torch.equal(weights["guide.parser.loc"], weights["component_1.guide.parser.loc"])
    assert only(0, both.predict)(few[:4]).confidence.tolist() == single.predict(few[:4]).confidence.tolist()


def test_a_mixture_of_points_predicts_the_mean_of_its_components(few):
    model = cbns.MAC(few.domain, guide="Mixture: components=3").fit(few, perception_steps=3)
    each = [answer_table(few.domain, only(number, model.predict)(few[:5], draws=30)) for number in range(3)]
    np.testing.assert_allclose(
        answer_table(few.domain, model.predict(few[:5], draws=30)), np.mean(each, 0), atol=1e-5
    )
    assert np.ptp(each, axis=0).max() > 1e-3


def test_a_parse_has_its_mean_probability_under_the_components(mixture, few):
    fixed, words = mixture.with_mean_weights(), few[0].words
    beams = [dict(fixed._predictive().only(number).parse([words], 200)[0]) for number in range(4)]
    for program, probability in fixed._predictive().parse([words], 3)[0]:
        assert probability == pytest.approx(np.mean([beam[program] for beam in beams]), rel=1e-3)


def test_the_stock_elbo_is_that_of_the_component_that_was_drawn(mixture, few):
    batch, elbo = mixture.batch(few[:4]), TraceMeanField_ELBO()
    for seed in range(4):
        torch.manual_seed(seed)
        ours = elbo.loss(mixture.model, mixture.guide, batch)
        torch.manual_seed(seed)
        guide = mixture._guides()[torch.distributions.Categorical(torch.ones(4)).sample()]
        assert ours == pytest.approx(elbo.loss(guide.model, guide, batch))


def test_stock_svi_trains_every_component(mixture, few):
    before = [guide.moments("parser")[0] for guide in mixture._guides()]
    svi = SVI(mixture.model, mixture.guide, pyro.optim.Adam({"lr": 0.01}), TraceMeanField_ELBO())
    for _ in range(12):
        svi.step(mixture.batch(few[:4]))
    assert not any(
        torch.equal(a, b.moments("parser")[0]) for a, b in zip(before, mixture._guides(), strict=True)
    )


@pytest.mark.parametrize("parallel", [False, True])
def test_in_stock_predictive_each_draw_runs_its_own_components_networks(mixture, few, parallel):
    with torch.no_grad():
        for guide, bias in zip(mixture._guides(), (1e3, -1e3), strict=False):
            guide.model.perception.head.output.bias[0] = (
                bias  # one sees an object everywhere, and one nowhere
            )
    asked = mixture.batch(few[:3], observe=False)
    draws = Predictive(mixture.model, guide=mixture.guide, num_samples=24, parallel=parallel)(asked)
    component = draws["component"].flatten()
    assert set(component.tolist()) == {0, 1, 2, 3}
    assert draws["scene.exists"].flatten(1).mean(1).tolist() == (1 - component % 2).tolist()


def test_a_handler_around_predict_meets_each_site_once_with_all_the_draws(mixture, few):
    trace = poutine.trace(mixture.predict).get_trace(few[:6], draws=10)
    sites, result = trace.nodes, trace.nodes["_RETURN"]["value"]
    assert sites["component"]["value"].flatten().tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 3, 3]
    assert sites["answer"]["value"].T.tolist() == [prediction.draws.tolist() for prediction in result]
    assert result.confidence.tolist() == mixture.predict(few[:6], draws=10).confidence.tolist()
    assert sites["parser.weight"]["value"].shape[:2] == (10, 1) and trace.log_prob_sum().isfinite()
    parameters = [site["value"] for site in sites.values() if site["type"] == "param"]
    assert sorted(map(id, parameters)) == sorted(map(id, mixture._networks.parameters()))


def test_handlers_change_what_every_component_does(mixture, few):
    program, asked = "is(find[red], find[circle])", few[:4]
    given = {"program": few.domain.encode([program])[0], "scene.exists": torch.zeros(9)}
    result = poutine.condition(mixture.predict, given)(asked, draws=8)
    assert set(result.program) == {program} and {a for one in result for a in one.draws} == {0}
    by_draw = torch.arange(8)[:, None].expand(-1, 4) % 2
    assert (
        poutine.condition(mixture.predict, {"answer": by_draw})(asked, draws=8)[0].draws.tolist()
        == [0, 1] * 4
    )

    blind = {"component_1.perception.head.output.bias": torch.tensor([-1e3, *[0.0] * 6])}
    trace = poutine.trace(poutine.substitute(mixture.predict, data=blind)).get_trace(asked, draws=8)
    assert trace.nodes["scene.exists"]["value"].flatten(1).any(1).tolist() == [True, True, False, False] * 2
    with pytest.raises(InputError, match="from 0 to 3"):
        only(4, mixture.predict)(asked)


def test_mean_weights_are_each_components_own(mixture):
    fixed = mixture.with_mean_weights()
    for ours, theirs in zip(fixed._guides(), mixture._guides(), strict=True):
        for layer in ("parser", "perception"):
            assert torch.equal(ours.sample(layer, 1)[0], theirs.moments(layer)[0])
        assert torch.equal(ours.model.parser.embed_word.weight, theirs.model.parser.embed_word.weight)


def test_a_refit_keeps_the_components_unless_its_guide_is_a_single_one(mixture, few):
    def components(**choices):
        refit = mixture.refit(few, prior="normal", steps=1, examples=4, **choices)
        return refit.layers()["components"][["parser", "perception"]].tolist()

    assert components(guide="mean-field") == [1, 1] and components(guide={"parser": "low-rank"}) == [1, 2]
    assert components() == components(guide="mixture:guide=mean-field") == [4, 2]
    with pytest.raises(InputError, match="perception has 2 components, and a refit cannot make 4"):
        components(guide=Mixture(4))


def test_a_copy_predicts_alike(mixture, few):
    for twin in (copy.deepcopy(mixture), pickle.loads(pickle.dumps(mixture))):
        assert (
            twin.predict(few[:3], draws=8).confidence.tolist()
            == mixture.predict(few[:3], draws=8).confidence.tolist()
        )


@pytest.mark.slow
@pytest.mark.parametrize("update", [14, 54, 59])  # in the second parser, perception and stage of answers
def test_an_interrupted_mixture_resumes_exactly(mixture_run, few, interrupt_at, tmp_path, update):
    interrupt_at(update)
    with pytest.raises(KeyboardInterrupt):
        cbns.CBNS(few.domain, device="cpu").fit(few, **STEPS, out=tmp_path)
    cbns.CBNS(few.domain, device="cpu").fit(few, out=tmp_path, resume=True)
    assert read_record(tmp_path).weights == read_record(mixture_run).weights


@pytest.mark.slow
def test_prob_nmn_trains_a_mixture_stage_by_stage(few, tmp_path):
    guide = {"parser": Mixture(2, "variational-dropout")}
    options = {"programs": 6, "parser_steps": 2, "perception_steps": 2, "joint_steps": 2, "out": tmp_path}
    model = cbns.ProbNMN(few.domain, guide=guide).fit(few, stage=1, **options)
    assert model.predict(few[:2]).abstain.all()
    model.fit(few, resume=True, **options)
    assert model._state.stages["module-training of component 1"].steps == 0
    first, second = (guide.model for guide in cbns.ProbNMN.load(tmp_path)._guides())
    assert first.program_prior is second.program_prior and first.reconstructor is not second.reconstructor
    asked = model.batch(few[:3], observe=False)
    assert Predictive(model.model, guide=model.guide, num_samples=6, parallel=True)(asked)[
        "answer"
    ].shape == (6, 3)
    assert model.predict(few[:3]).uncertainty()["parser_epistemic"].max() > 0
    assert model.coherence(few.picture(few[0].image).pixels, "no", draws=20).draws == 20


def test_a_method_of_ones_own_takes_a_mixture_and_a_random_embedding(few, tmp_path):
    guide = {"classifier": "mixture:components=2", "embed": "mean-field"}
    model = BagOfWords(few.domain, prior={"embed": "normal"}, guide=guide).fit(
        few, perception_steps=5, out=tmp_path
    )
    layers = BagOfWords.load(tmp_path).layers()
    assert layers.equals(model.layers()) and layers["random"].tolist() == [True, True, False]
    assert (
        layers.loc["embed.weight", "prior_scale"] != pytest.approx(0.1) and len(model.predict(few[:2])) == 2
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: cbns.CBNS(cbns.SHAPES, guide={"parser": Mixture(3)}), "3 in parser and 2 in perception"),
        (lambda: cbns.CBNS(cbns.SHAPES, guide="mixture:components=65"), "at most 64"),
        (lambda: cbns.CBNS(cbns.SHAPES, guide="mixture:guide=mixture"), "cannot be mixtures"),
        (lambda: cbns.MAC(cbns.SHAPES, guide="mean-field"), "a mixture of points"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(make, reason):
    with pytest.raises(InputError, match=reason):
        make()
