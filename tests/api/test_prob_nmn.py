import json
import shutil
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from PIL import Image
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO

import cbns
from cbns import InputError
from cbns.domains.data.batch import Batch
from cbns.domains.data.vocabulary import UNKNOWN
from cbns.inference.predictive import programs as parsing
from cbns.inference.stages import recipes
from cbns.runs.record import read_record

SHORT = {"programs": 6, "parser_steps": 3, "perception_steps": 3, "joint_steps": 3}
ANY_TOKENS = dist.Categorical(logits=torch.zeros(8, 12, requires_grad=True)).to_event(1)


@pytest.fixture(autouse=True)
def _brief_prior_stage(monkeypatch):
    for name in ("_GRID", "_FREE", "_PAPER_GRID", "_PAPER_FREE"):
        recipe = getattr(recipes, name)
        small = {
            stage: (schedule := getattr(recipe, stage))._replace(
                questions=min(schedule.questions, 4 * schedule.per_image), pairs=min(schedule.pairs, 4)
            )
            for stage in ("coding", "modules", "joint")
        }
        monkeypatch.setattr(recipes, name, replace(recipe, prior_fit=recipes.Schedule(2, 1e-2, 4), **small))


@pytest.fixture
def few(shapes):
    return shapes["train"][::16]


def said(result):
    return [prediction.to_dict() for prediction in result]


def only(program):
    return dist.Delta(cbns.SHAPES.encode([program])[0].float(), event_dim=1)


def test_a_short_fit_learns_shapes(prob_nmn, shapes):
    scores = prob_nmn.evaluate(shapes["val"])
    assert scores.accuracy.value > 0.95 and scores.coding.programs.value > 0.9
    assert scores.coding.reconstruction.value > 0.8
    assert scores.baselines["majority"].value == np.mean([q.answer == "no" for q in shapes["val"]])
    assert scores.baselines["question_only"].value < 0.85


def test_the_program_is_latent_unless_it_is_labelled(prob_nmn, shapes):
    val = shapes["val"][:3]
    mixed = replace(val, questions=[val[0], *(replace(q, read_program=None) for q in val[1:])])
    batch = prob_nmn.batch(mixed)
    sites, guided = (poutine.trace(f).get_trace(batch).nodes for f in (prob_nmn.model, prob_nmn.guide))
    assert not sites["program"]["is_observed"] and sites["program"]["value"].shape == (2, 8)
    assert sites["program"]["scale"] == guided["program"]["scale"] == 0.1
    observed = ("question", "answer", "labelled.program", "labelled.question", "labelled.answer")
    assert all(sites[name]["is_observed"] for name in observed)
    assert shapes.domain.decode(sites["labelled.program"]["value"][0]) == val[0].program


def test_stock_svi_trains_all_but_the_program_prior(few):
    model = cbns.ProbNMN(few.domain)
    batch = model.batch(few[:8], programs=False)
    before = {name: tensor.clone() for name, tensor in model._networks.state_dict().items()}
    SVI(model.model, model.guide, pyro.optim.Adam({"lr": 1e-2}), Trace_ELBO()).step(batch)
    after = model._networks.state_dict()
    moved = {".".join(name.split(".")[:2]) for name in before if not torch.equal(before[name], after[name])}
    assert moved == {
        "model.parser",
        "model.reconstructor",
        "model.perception",
        "guide.parser",
        "guide.perception",
    }
    assert not list(pyro.get_param_store().keys())
    assert "program" in pyro.render_model(model.model, model_args=(batch,)).source


@pytest.mark.parametrize("guide", [None, cbns.guides.MeanField(0.3)])
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.slow
def test_predict_is_the_mean_over_stock_predictive(few, guide, parallel):
    model, asked = cbns.ProbNMN(few.domain, guide=guide).fit(few, **SHORT), few[:3]
    count = 2000 if parallel else 100
    draws = Predictive(model.model, guide=model.guide, num_samples=count, parallel=parallel)
    yes = draws(model.batch(asked, observe=False))["result"].reshape(count, 3, 2)[..., 1]
    result = model.predict(asked, draws=1000)
    ours = np.array([prediction.probabilities["yes"] for prediction in result])
    assert (abs(ours - yes.mean(0).numpy()) < 5 * yes.std(0).numpy() / min(count, 1000) ** 0.5 + 1e-3).all()
    np.testing.assert_allclose([prediction.draws.mean() for prediction in result], ours, atol=0.05)


@pytest.mark.parametrize("kind", [cbns.ProbNMN, cbns.NMN])
@pytest.mark.parametrize("options", [{}, {"modules": "operation", "prior": cbns.priors.Normal()}])
@pytest.mark.parametrize("name", ["shapes", "clevr"])
@pytest.mark.slow
def test_a_reloaded_run_predicts_the_same(request, tmp_path, kind, options, name):
    data = request.getfixturevalue(name)
    model = kind(data.domain, **options).fit(data["train"][::5][:100], **SHORT, out=tmp_path)
    result = model.predict(data["val"][:5], draws=7)
    assert said(kind.load(tmp_path).predict(data["val"][:5], draws=7)) == said(result)
    assert isinstance(result, cbns.Result) and len(result.to_frame()) == 5
    assert (float(result.to_arviz()["posterior"]["parser_weight_rms"].std()) > 1e-6) == bool(options)
    assert len(read_record(tmp_path).training.random_layers) == 2 * bool(options)


def test_an_answer_does_not_depend_on_its_neighbours_or_on_global_state(few):
    state = torch.get_rng_state()
    model = cbns.ProbNMN(few.domain, device="cpu").fit(few, **SHORT)
    together, alone = model.predict(few[:9], draws=250), model.predict(few[4:5], draws=250)
    assert together[4].confidence == pytest.approx(alone[0].confidence, abs=1e-3)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_no_other_program_and_no_scene_is_learned_from(clevr, tmp_path):
    train = clevr["train"]
    rows = cbns.ProbNMN(clevr.domain).fit(train, **SHORT, out=tmp_path / "true").supervision.program_rows
    wrong = [
        q if row in rows else replace(q, read_program=train[0].read_program) for row, q in enumerate(train)
    ]
    blind = replace(train, questions=wrong, read_scenes=lambda: pytest.fail("scenes were read"))
    cbns.ProbNMN(clevr.domain).fit(blind, **SHORT, out=tmp_path / "wrong")
    assert read_record(tmp_path / "true").weights == read_record(tmp_path / "wrong").weights
    assert (
        rows
        == cbns.CBNS(clevr.domain, guide="variational-dropout")
        .fit(train, programs=6, parser_steps=1, perception_steps=1)
        .supervision.program_rows
    )


def test_the_empirical_prior_says_what_it_read(few, caplog):
    given = cbns.ProbNMN(few.domain, program_prior="empirical").fit(few, **SHORT).supervision
    assert given.unaligned_programs == len({question.words for question in few})
    assert "extra supervision" in caplog.text and "extra supervision" in repr(given)


@pytest.mark.parametrize("program_prior", [ANY_TOKENS, only("is(find[red], find[blue])")])
def test_ones_own_program_prior_trains_and_is_needed_again(few, tmp_path, program_prior):
    model = cbns.ProbNMN(few.domain, program_prior=program_prior).fit(few, **SHORT, out=tmp_path)
    with pytest.raises(InputError, match="pass it as program_prior="):
        cbns.ProbNMN.load(tmp_path)
    assert said(cbns.ProbNMN.load(tmp_path, program_prior=program_prior).predict(few[:2])) == said(
        model.predict(few[:2])
    )


def test_ill_typed_and_unended_programs_get_a_finite_reward(few):
    model = cbns.ProbNMN(few.domain, preset="paper").fit(few, **SHORT)
    batch = model.batch(few[:3], programs=False)
    programs = torch.tensor([[11] + [0] * 7, [1] * 8, [1, 2, 11] + [0] * 5])  # `is` alone; unended; sound
    guide = poutine.condition(model.guide, {"program": programs})
    trace = poutine.trace(poutine.condition(model.model, {"program": programs})).get_trace(batch)
    trace.compute_log_prob()
    assert trace.nodes["invalid_at"]["value"].tolist() == [1, 8, 0]
    rewards = trace.nodes["answer"]["unscaled_log_prob"]
    assert rewards[:2].tolist() == pytest.approx([-15.94] * 2, abs=0.01) and rewards[2] > -15
    assert trace.log_prob_sum().isfinite()
    assert poutine.trace(guide).get_trace(batch).log_prob_sum().isfinite()


def test_a_parser_that_finds_no_program_abstains(few):
    [prediction] = cbns.NMN(few.domain, preset="paper").fit(few, **SHORT).predict(few[:1])
    assert prediction.abstain and "no well-typed program" in prediction.reason
    assert prediction.confidence < 0.5 and prediction.steps[-1].result == "invalid"


@pytest.mark.slow
def test_the_paper_preset_runs_tbd_modules_on_a_frozen_backbone(clevr, tmp_path):
    from safetensors.torch import save_file
    from torchvision.models.resnet import Bottleneck, ResNet

    save_file(
        source := ResNet(Bottleneck, [1, 1, 2, 1]).state_dict(), path := tmp_path / "resnet.safetensors"
    )
    assert cbns.ProbNMN(clevr.domain, preset="paper").config.backbone == "timm/resnet101.tv_in1k"
    steps = dict.fromkeys(SHORT, 1)
    model = cbns.ProbNMN(clevr.domain, preset="paper", backbone=path).fit(clevr["train"][:6], **steps)
    model.save(tmp_path / "run")
    path.unlink()
    again = cbns.ProbNMN.load(tmp_path / "run")
    features = again._networks["model"].perception.features
    assert features.resnet(torch.zeros(1, 3, *features.seen)).shape == (1, 1024, 14, 14)
    assert all(
        torch.equal(tensor.cpu(), source[name]) for name, tensor in features.resnet.state_dict().items()
    )
    assert said(again.predict(clevr["val"][:1], draws=2)) == said(model.predict(clevr["val"][:1], draws=2))


def test_sampled_programs_truly_give_their_answer(prob_nmn, shapes):
    val = shapes["val"]
    image = val.picture(val[0].image).pixels
    found = prob_nmn.sensitivity(image, ["Yes", False], top=4)
    assert list(found) == ["yes", "no"] and found["yes"].matches + found["no"].matches == 2000
    for answer, coherence in found.items():
        assert len(coherence.programs) == 4
        for row in coherence.programs:
            prediction = prob_nmn.ask(image, row.question)
            assert (prediction.program, prediction.answer) == (row.program, answer)
    assert prob_nmn.coherence(image, "yes", top=4) == found["yes"]


def test_the_posterior_over_programs_is_bayes_rule(few):
    logits = torch.full((8, 12), -torch.inf)
    logits[0, 1:3], logits[1, 1], logits[2, 11], logits[3:, 0] = torch.tensor([0.2, 0.8]).log(), 0, 0, 0
    model = cbns.ProbNMN(few.domain, program_prior=dist.Categorical(logits=logits).to_event(1)).fit(
        few, **SHORT
    )
    image = few.picture(few[0].image).pixels
    programs = ["is(find[red], find[red])", "is(find[green], find[red])"]
    batch = Batch(programs=few.domain.encode(programs), images=image[None], image_of=torch.zeros(2).long())
    weights = poutine.trace(model.guide).get_trace(batch)
    yes = poutine.trace(poutine.replay(model.model, weights)).get_trace(batch).nodes["result"]["value"][:, 1]
    exact = (joint := yes * torch.tensor([0.2, 0.8])) / joint.sum()
    ours = {row.program: row.probability for row in model.coherence(image, "yes").programs}
    assert ours == pytest.approx(dict(zip(programs, exact.tolist(), strict=True)), abs=0.03)


def test_a_prior_with_tokens_after_the_end_still_gives_probabilities(few):
    model = cbns.ProbNMN(few.domain, program_prior=ANY_TOKENS).fit(few, **SHORT)
    found = model.coherence(few.picture(few[0].image).pixels, "no", draws=8000, top=1000)
    assert 0.3 < sum(row.probability for row in found.programs) <= 1.0001


def test_a_later_stage_in_python_takes_the_options_of_the_first(few, tmp_path):
    cbns.ProbNMN(few.domain, device="cpu").fit(few, **SHORT, seed=2, out=tmp_path / "whole")
    model = cbns.ProbNMN(few.domain, device="cpu").fit(few, **SHORT, seed=2, stage=1)
    assert repr(model.supervision) == "The parser learned from 6 programs, and perception from nothing."
    model.fit(few, stage=2).save(run := tmp_path / "apart")
    cbns.ProbNMN.load(run, device="cpu").fit(few, stage="joint training", out=run)
    assert read_record(run) == read_record(tmp_path / "whole")
    with pytest.raises(InputError, match="cannot be undone"):
        cbns.ProbNMN.load(run).fit(few, stage=3, out=run, force=True)


@pytest.mark.slow
def test_question_coding_is_trained_and_scored_without_images(cli, refusal, clevr_folder, tmp_path):
    shutil.rmtree(clevr_folder / "images")
    cli("train", "prob-nmn", clevr_folder, "--out", tmp_path / "run", "--parser-steps", 150)
    evaluate = ("evaluate", clevr_folder, "--split", "val", "--model", tmp_path / "run")
    assert "--coding" in refusal(*evaluate)
    assert json.loads(cli(*evaluate, "--coding", "--json"))["programs"]["value"] > 0.9
    assert "needs questions with an image" in refusal(
        "train", "prob-nmn", clevr_folder, "--out", tmp_path / "run", "--stage", 2
    )


def test_a_very_unlikely_parse_is_still_a_parse(few, monkeypatch):
    model, search = cbns.NMN(few.domain).fit(few, **SHORT), parsing.beam_search
    monkeypatch.setattr(parsing, "beam_search", lambda *a: (search(*a)[0], search(*a)[1] - 200))
    assert len(model.parse(few[0].text)) == 3


def test_every_kind_of_answer_gets_programs_of_its_kind_in_known_words(clevr):
    model = cbns.ProbNMN(clevr.domain).fit(clevr["train"][:12], **SHORT)
    model._guides()[0].model.reconstructor.head.output.bias.data[UNKNOWN] = 50
    image = clevr["val"].picture(clevr["val"][0].image).pixels
    for kind, answers in {"boolean": ["yes", "no"], "size": ["small", "large"]}.items():
        found = model.sensitivity(image, answers, draws=16).values()
        assert sum(one.matches for one in found) == 16
        rows = [row for one in found for row in one.programs]
        assert {clevr.domain.program(row.program)[-1].output for row in rows} == {kind}
        assert not any("…" in row.question for row in rows)
    assert {row.program.split(".")[-1] for row in model.coherence(image, 0, draws=16).programs} == {"count"}


def test_a_prediction_is_the_mean_over_the_views_of_its_image(clevr):
    model, asked = cbns.NMN(clevr.domain).fit(clevr["train"][:12], **SHORT), clevr["val"][:1]
    program, guide = clevr.domain.encode(["scene.count"]), model._guides()[0]
    [prediction] = poutine.condition(model.predict, {"program": program})(asked, draws=16)
    network, images = guide.model.perception, asked.picture(asked[0].image).pixels[None]
    given = program, images, torch.zeros(1).long(), guide.moments("perception")[0]
    each = torch.cat([network(*given, network.features(images, view)).result for view in range(8)]).detach()
    column = clevr.domain.answers.index(prediction.answer)
    expected = (16 * each[:, column].mean() + 0.5 / each.shape[1]) / 16.5
    assert prediction.probabilities[prediction.answer] == pytest.approx(expected.item(), rel=1e-4)
    assert len(each[:, column].unique()) == 8


def test_the_grammar_and_the_augmentation_can_be_switched_off(few, tmp_path):
    cbns.ProbNMN(few.domain, grammar=False, augmentation=False).fit(few, **SHORT, out=tmp_path)
    model = cbns.ProbNMN.load(tmp_path)
    assert model.predict(few[:4]).p_valid.max() < 0.5
    data, pairs = model._training_data(few, model._state.training.options), recipes.Schedule(1, 1, 0, 6)
    programs = data.pair_batch(np.random.default_rng(0), pairs, 0).programs
    assert set(map(few.domain.decode, programs)) == {pair.program for pair in data.pairs}


def test_an_answer_that_no_program_gives_is_reported(clevr):
    exists = dist.Delta(clevr.domain.encode(["scene.exist"])[0].float(), event_dim=1)
    model = cbns.ProbNMN(clevr.domain, program_prior=exists).fit(clevr["train"][:12], **SHORT)
    image = clevr["val"].picture(clevr["val"][0].image).pixels
    found = model.coherence(image, "red", draws=50)
    assert (found.matches, found.programs) == (0, ()) and "none of 50 sampled programs" in repr(found)
    with pytest.raises(InputError, match="unknown answer 'mauve'"):
        model.coherence(image, "mauve")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"beta": -0.1}, "beta must be 0 or more"),
        ({"beta": float("nan")}, "beta must be 0 or more"),
        ({"answer_weight": 0}, "answer_weight must be above 0"),
        ({"samples": 1}, "leave-one-out baseline, samples must be"),
        ({"preset": "huge"}, "unknown preset"),
        ({"modules": "big"}, "unknown kind of module"),
        ({"program_prior": "flat"}, "unknown program prior"),
        ({"program_prior": dist.Normal(0.0, 1.0)}, "event shape"),
        ({"program_prior": dist.Categorical(torch.ones(8, 11)).to_event(1)}, "ids from 0"),
        ({"kl_weight": 0.5}, "needs a prior or a guide"),
        ({"program_prior": len}, "or a distribution"),
        ({"backbone": "timm/resnet18.a1_in1k"}, "take no backbone"),
    ],
)
def test_a_mistaken_option_is_refused_at_once(options, cause):
    with pytest.raises(InputError, match=cause):
        cbns.ProbNMN(cbns.SHAPES, **options)


def test_every_command_works_on_it(cli, refusal, prob_nmn_run, shapes_folder, shapes, tmp_path):
    on_val = (shapes_folder, "--split", "val", "--model", prob_nmn_run)
    line = json.loads(cli("predict", *on_val, "--out", "-").splitlines()[0])
    Image.fromarray(shapes["val"].picture("0").pixels.permute(1, 2, 0).numpy()).save(
        image := tmp_path / "a.png"
    )
    asked = json.loads(cli("ask", image, line["question"], "--model", prob_nmn_run, "--json"))
    assert (asked["answer"], asked["steps"]) == (line["answer"], line["steps"])
    assert "question-only baseline" in cli("evaluate", *on_val)
    assert "no symbolic scene" in refusal("evaluate", *on_val, "--gold-scenes")
    found = json.loads(cli("coherence", image, "no", "--model", prob_nmn_run, "--json", "--top", 2))
    assert len(found["no"]["programs"]) == 2
    with pytest.raises(InputError, match="of the method prob-nmn, not cbns"):
        cbns.CBNS.load(prob_nmn_run)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("prob-nmn", "--beta", -1), "beta must be 0 or more"),
        (("prob-nmn", "--programs", 10_000), "10,000 programs were asked for"),
        (("prob-nmn", "--stage", 2), "module-training needs question-coding"),
        (("nmn", "--stage", "Joint_Training"), "joint-training needs question-coding"),
        (("nmn", "--stage", 4), "unknown stage"),
        (("nmn", "--beta", 1), "--beta is not an option of the method nmn"),
        (("cbns", "--stage", 1), "--stage is not an option of the method cbns"),
    ],
)
def test_train_refuses_before_it_starts(refusal, shapes_folder, tmp_path, arguments, cause):
    assert cause in refusal("train", arguments[0], shapes_folder, "--out", tmp_path / "run", *arguments[1:])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["prob-nmn", "nmn"])
def test_stages_one_by_one_end_as_a_whole_run(cli, refusal, shapes_folder, tmp_path, method):
    train, apart = ("train", method, shapes_folder, "--seed", 3, "--out"), tmp_path / "apart"
    first = ("--programs", 6, "--parser-steps", 3, "--baseline", "moving-average")
    second, third = ("--perception-steps", 3), ("--joint-steps", 3, "--answer-weight", 5)
    cli(*train, tmp_path / "whole", *first, *second, *third)
    cli(*train, apart, "--stage", "question-coding", *first)
    line = json.loads(
        cli("predict", shapes_folder, "--split", "val", "--model", apart, "--out", "-").splitlines()[0]
    )
    assert line["abstain"] and "modules have not been trained" in line["reason"] and line["program"]
    assert "needs module-training" in refusal(*train, apart, "--stage", 3)
    assert "programs=6, not 7" in refusal(*train, apart, "--stage", 2, "--programs", 7)
    cli(*train, apart, "--stage", 2, *second)
    cli(*train, apart, "--stage", 3, *third)
    assert (apart / "run.json").read_text() == (tmp_path / "whole/run.json").read_text()


@pytest.mark.parametrize("update", [1, 4, 5, 7, 10])  # of 2 for the prior and 3 for each stage
def test_each_stage_resumes(few, interrupt_at, tmp_path, update):
    def fit(name, **more):
        model = cbns.ProbNMN(few.domain, baseline="moving-average", device="cpu")
        model.fit(few, **SHORT, out=tmp_path / name, **more)
        return read_record(tmp_path / name)

    whole = fit("whole")
    interrupt_at(update)
    with pytest.raises(KeyboardInterrupt):
        fit("broken")
    assert sum(s.steps_done for s in read_record(tmp_path / "broken").training.stages.values()) == update
    assert fit("broken", resume=True) == whole


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["shapes", "clevr"])
def test_a_gpu_trains_and_agrees_with_the_cpu(request, tmp_path, name):
    data = request.getfixturevalue(name)
    model = cbns.ProbNMN(data.domain, device="cuda").fit(data["train"], **SHORT, out=tmp_path)
    on_gpu, on_cpu = (m.predict(data["val"][:4]) for m in (model, cbns.ProbNMN.load(tmp_path, device="cpu")))
    np.testing.assert_allclose(on_gpu.confidence, on_cpu.confidence, atol=0.05)
