from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from msgspec import structs
from PIL import Image

import cbns
from cbns import InputError

SHORT = {"programs": 12, "parser_steps": 4, "perception_steps": 4, "joint_steps": 2}


def said(result):
    return [prediction.to_dict() for prediction in result]


def test_a_short_fit_learns_shapes_from_answers(shapes_model, shapes):
    scores = shapes_model.evaluate(shapes["val"])
    assert scores.accuracy.value > 0.95
    assert scores.program_exact_match.value > 0.9


def test_a_short_fit_learns_to_find_objects(clevr_model, clevr):
    scores = clevr_model.evaluate(clevr["val"])
    assert scores.accuracy.value > 0.9
    assert scores.objects.found.value == scores.objects.attributes["color"].value == 1
    assert set(scores.accuracy_by_type) == {"count", "exist", "query_attribute"}


def test_a_domain_in_another_order_is_told_the_right_one(shapes_model, shapes):
    turned = structs.replace(shapes.domain, attributes=dict(reversed(shapes.domain.attributes.items())))
    with pytest.raises(InputError, match="in this order: color, shape, left"):
        shapes_model.predict(replace(shapes["val"], domain=turned))


@pytest.mark.slow
def test_real_clevr_questions_are_parsed_after_a_short_fit(real_data):
    data = cbns.load(real_data / "clevr")
    model = cbns.CBNS(data.domain, guide="variational-dropout").fit(
        data["train"][:2500], programs=630, parser_steps=450, perception_steps=1, joint_steps=5
    )
    assert model.evaluate(data["val"][::8], gold_scenes=True, draws=20).accuracy.value > 0.95


@pytest.mark.parametrize("prior", [cbns.priors.LogUniform(), cbns.priors.Normal(np.float64(0.2))])
@pytest.mark.parametrize("guide", [cbns.guides.VariationalDropout(), cbns.guides.MeanField(np.float32(0.01))])
@pytest.mark.slow
def test_a_reloaded_run_predicts_the_same(shapes, tmp_path, prior, guide):
    model = cbns.CBNS(shapes.domain, prior=prior, guide=guide).fit(shapes["train"][::16], **SHORT)
    model.save(tmp_path)
    reloaded = cbns.CBNS.load(tmp_path)
    assert repr(reloaded) == repr(model)
    assert said(reloaded.predict(shapes["val"][::16])) == said(model.predict(shapes["val"][::16]))


@pytest.mark.slow
def test_a_run_with_ones_own_prior_needs_it_again(shapes, tmp_path):
    def laplace(like):
        return dist.Laplace(torch.zeros_like(like), 0.1).to_event(2)

    model = cbns.CBNS(shapes.domain, prior=laplace).fit(shapes["train"][::16], **SHORT, out=tmp_path)
    with pytest.raises(InputError, match="made with the prior laplace"):
        cbns.CBNS.load(tmp_path)
    reloaded = cbns.CBNS.load(tmp_path, prior=laplace)
    assert said(reloaded.predict(shapes["val"][:4])) == said(model.predict(shapes["val"][:4]))


@pytest.mark.slow
def test_two_models_never_touch_each_other_or_global_state(shapes):
    questions, state = shapes["val"][::64], torch.get_rng_state()
    first = cbns.CBNS(shapes.domain, device="cpu").fit(shapes["train"][::16], **SHORT)
    before = said(first.predict(questions))
    second = cbns.CBNS(shapes.domain, device="cpu").fit(shapes["train"][::16], **SHORT, seed=1)
    again = cbns.CBNS(shapes.domain, device="cpu").fit(shapes["train"][::16], **SHORT)
    assert said(second.predict(questions)) != before
    assert said(first.predict(questions)) == said(again.predict(questions)) == before
    assert torch.equal(torch.get_rng_state(), state) and not list(pyro.get_param_store().keys())


def test_an_answer_does_not_depend_on_its_neighbours(shapes, monkeypatch):
    model, val = (
        cbns.CBNS(shapes.domain, guide="mixture:components=2").fit(shapes["train"][::8], **SHORT),
        shapes["val"][::64],
    )
    together = model.predict(val, draws=250)
    monkeypatch.setattr("cbns.inference.predictive.programs._RUNS_AT_ONCE", 600)
    apart = model.predict(val[::-1], draws=250)[::-1]
    np.testing.assert_allclose(apart.confidence, together.confidence, atol=0.005)
    assert len(together[0].draws) == 250


def test_case_spacing_and_punctuation_change_nothing(clevr_model, clevr_original):
    image = clevr_original / "images/val/CLEVR_val_000000.png"
    clean = clevr_model.ask(image, "How many red things are there?").to_dict()
    messy = clevr_model.ask(image, "  HOW many\u00a0red things, are there ").to_dict()
    assert messy | {"question": clean["question"]} == clean


def test_a_larger_image_gives_the_same_answer_and_its_own_pixels(clevr_model, clevr_original):
    image = Image.open(clevr_original / "images/val/CLEVR_val_000000.png")
    small, large = (
        clevr_model.ask(i, "Are there any red things?") for i in (image, image.resize((960, 640)))
    )
    assert small.answer == large.answer
    np.testing.assert_allclose(
        sorted(thing.centre for thing in large.objects),
        2 * np.array(sorted(t.centre for t in small.objects)),
        atol=4,
    )


def test_it_abstains_on_an_absent_object_but_not_on_a_true_no(clevr_model, clevr):
    val = clevr["val"]
    present = {cbns.CLEVR.attributes["color"][i] for i in val.scenes[val[0].image].attributes[:, 1]}
    [absent] = {"red", "green", "blue"} - present
    texts = (
        f"What shape is the {absent} thing?",
        f"Are there any {absent} things?",
        "Are there any furry things?",
    )
    asked = replace(val, questions=[replace(val[0], text=text) for text in texts])
    presupposed, plain, strange = clevr_model.predict(asked, gold_scenes=True)
    assert presupposed.abstain and presupposed.p_valid < 0.05 and presupposed.confidence < 0.5
    assert f"invalid at step 3: no object matches scene.filter_color[{absent}]" in presupposed.reason
    assert presupposed.answer in cbns.CLEVR.attributes["shape"]
    assert (plain.answer, plain.abstain) == ("no", False) and plain.confidence > 0.8
    assert strange.abstain and "'furry'" in strange.reason and strange.confidence < 0.5


def test_steps_show_the_objects_behind_an_answer(clevr_model, clevr):
    prediction = clevr_model.predict(clevr["val"][2:3], gold_scenes=True)[0]
    everything, matching, one, shape = (step.result for step in prediction.steps)
    assert (everything, matching, shape) == ((0, 1), (one,), clevr["val"][2].answer)
    assert prediction.objects[one].attributes["color"] in prediction.question


def test_a_mask_picks_its_own_rows(clevr_model, clevr):
    val, mask = clevr["val"][:4], [False, False, True, True]
    for rows in (mask, np.array(mask), [2, -1]):
        assert [question.index for question in val[rows]] == [2, 3]
    result = clevr_model.predict(val, gold_scenes=True)
    assert result[np.array(mask)].to_frame().equals(result[2:].to_frame())


def test_a_stream_reads_no_further_ahead_than_one_batch(shapes_model, shapes, monkeypatch):
    val, read = shapes["val"], []
    original = val.images.read
    monkeypatch.setattr(val.images, "read", lambda *picture: read.append(picture) or original(*picture))
    next(shapes_model.stream(val[list(range(len(val))) * 20]))
    assert 0 < len(read) <= 200 < len(val)


def test_one_draw_is_enough(clevr_model, clevr):
    assert (clevr_model.predict(clevr["val"], draws=1).confidence < 0.7).all()


def test_the_frame_and_arviz_hold_the_draws(shapes_model, shapes, tmp_path):
    import arviz

    val = shapes["val"][:7]
    result = shapes_model.predict(val, draws=30)
    assert result.to_frame()["correct"].tolist() == [
        p.answer == q.answer for p, q in zip(result, val, strict=True)
    ]
    result.to_arviz().to_netcdf(str(tmp_path / "draws.nc"))
    data = arviz.from_netcdf(str(tmp_path / "draws.nc"))
    drawn = data["posterior_predictive"]["answer"]
    assert dict(drawn.sizes) == {"chain": 1, "draw": 30, "question": 7}
    assert drawn.values[0].T.tolist() == [prediction.draws.tolist() for prediction in result]
    assert [drawn.attrs["labels"][i] for i in data["observed_data"]["answer"].values] == [
        q.answer for q in val
    ]
    assert data["posterior"]["parser_weight_rms"].std() > 0


def test_a_backbone_starts_both_trunks(clevr, tmp_path):
    from safetensors.torch import load_file, save_file
    from torchvision.models import resnet18

    save_file(source := resnet18().state_dict(), tmp_path / "resnet.safetensors")
    model = cbns.CBNS(clevr.domain, backbone=tmp_path / "resnet.safetensors")
    model.batch(clevr["val"])
    model.save(tmp_path / "run")
    [stored] = map(load_file, (tmp_path / "run").glob("*.safetensors"))
    assert sum(torch.equal(tensor, source["layer2.1.conv2.weight"]) for tensor in stored.values()) == 2 * 2
    (tmp_path / "resnet.safetensors").unlink()
    assert len(cbns.CBNS.load(tmp_path / "run").predict(clevr["val"][:1], draws=2)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["shapes", "clevr"])
def test_a_gpu_trains_and_agrees_with_the_cpu(request, tmp_path, name):
    data = request.getfixturevalue(name)
    model = cbns.CBNS(data.domain, device="cuda").fit(data["train"], out=tmp_path)
    on_gpu, on_cpu = (
        m.predict(data["val"][:12], draws=400) for m in (model, cbns.CBNS.load(tmp_path, device="cpu"))
    )
    np.testing.assert_allclose(on_gpu.confidence, on_cpu.confidence, atol=0.1)
    assert on_gpu.to_frame()["correct"].mean() > 0.8
